"""A dry GPU: a stand-in for NVIDIA's driver, whose kernels do nothing.

TensorFlow and onnxruntime take it for a card. So placement, the allocator and its errors, copies
between host and card, and TensorFlow's XLA compiler are the real code. Computed values, times and
the libraries' workspaces mean nothing. Copies below 8 MiB are real. Each process counts only its
own memory. It needs Linux on x86-64, gcc and nm.
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

_HERE = Path(__file__).parent
_SITE = Path(sysconfig.get_path("purelib"))
_LIBRARIES = """
    cuda.so.1 cudart.so.12 cublas.so.12 cublasLt.so.12 cudnn.so.9 cufft.so.11 curand.so.10
    cusolver.so.11 cusparse.so.12 nvrtc.so.12 nvidia-ml.so.1
"""
_SYMBOL = re.compile(r"\b(?:__cuda|cu|cuda|cublas|cudnn|cufft|curand|cusolver|cusparse)[A-Z]\w*")
_UNDECLARED = """
    __cudaRegisterFunction __cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaRegisterVar
    __cudaPushCallConfiguration
"""


class Counters(NamedTuple):
    launches: int
    copies_to_card: int
    bytes_to_card: int
    copies_to_host: int
    bytes_to_host: int

    def __sub__(self, earlier):
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))


def counters():
    """What this process has asked of the card so far."""
    array = ctypes.c_long * len(Counters._fields)
    return Counters(*array.in_dll(ctypes.CDLL("libcuda.so.1"), "dry_counters"))


def keep_loops_on_the_host():
    """Without XLA, `maximum_iterations` moves a loop's condition to the card, which computes none.

    Keras's recurrent layers use it.
    """
    import tensorflow as tf

    loop = tf.while_loop

    def on_the_host(*args, **options):
        is_compiled = tf.__internal__.get_enclosing_xla_context() is not None
        return loop(*args, **options | ({} if is_compiled else {"maximum_iterations": None}))

    tf.while_loop = on_the_host


def environment(mib=15095, capability=75, taken_mib=0, count=1):
    """The variables that give a new process the card. By default it is a T4."""
    home, compiler = _build(), _SITE / "nvidia" / "cuda_nvcc"
    flags = "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="
    # No kernel runs, so none need be optimised. Buffers are assigned before that.
    flags += " --xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"
    return {
        "LD_LIBRARY_PATH": str(home),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        "CUDA_DIR": str(compiler),
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={compiler} {flags}",
        "TF_CUDNN_USE_AUTOTUNE": "0",
        "TF_DISABLE_RZ_CHECK": "1",
        "TF_JIT_CACHE_DIR": str(home / "jit"),
        "TF_CPU_ALLOCATOR_USE_BFC": "false",
        "DRY_GPU_MIB": str(mib),
        "DRY_GPU_CC": str(capability),
        "DRY_GPU_TAKEN_MIB": str(taken_mib),
    }


def _output(*command, **options):
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options)
    return done.stdout


@functools.cache
def _build():
    sources = sorted(_HERE.glob("*.[ch]"))
    versions = sorted(f"{each.name}{each.version}" for each in importlib.metadata.distributions())
    key = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + str(versions).encode())
    home = Path(tempfile.gettempdir(), f"dry-gpu-{key.hexdigest()[:12]}")
    home.mkdir(exist_ok=True)
    with FileLock(home / "lock"):
        if not (home / "dry.so").exists():
            _compile([source for source in sources if source.suffix == ".c"], home)
    return home


def _compile(sources, home):
    headers = _SITE / "tensorflow/include/third_party/gpus"
    _output("gcc", "-O1", "-fPIC", "-c", f"-I{headers}/cuda/include", *sources, cwd=home)
    objects = sorted(home.glob("*.o"))
    # Every other function that is declared or linked to succeeds, and does nothing.
    declared = ("cuda.h", "cuda_runtime_api.h", "cublas*.h", "cudnn*.h")
    text = [file.read_text("latin-1") for name in declared for file in headers.rglob(name)]
    users = [*_SITE.glob("tensorflow/libtensorflow_*.so.2"), *_SITE.glob("onnxruntime/*/*_cuda.so")]
    wanted = set(_SYMBOL.findall(" ".join([*text, _UNDECLARED, _output("nm", "-D", *users)])))
    wanted -= set(_output("nm", "-g", "--defined-only", *objects).split())
    (home / "rest.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in wanted))
    _output("gcc", "-shared", "-fPIC", *objects, "rest.c", "-o", "new.so", "-lpthread", cwd=home)
    for name in _LIBRARIES.split():
        (home / f"lib{name}").unlink(missing_ok=True)
        (home / f"lib{name}").symlink_to("dry.so")
    (home / "new.so").rename(home / "dry.so")
