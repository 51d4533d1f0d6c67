"""Asks NVIDIA's driver about a card. It numbers cards as TensorFlow does, in containers too.

Reading the free memory takes a CUDA context, so this runs in a worker.
"""

import ctypes
import sys
from typing import Any

_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
_OUT_OF_MEMORY = 2


def describe(index: int, with_free: bool) -> tuple[str, int, int, int | None] | None:
    """Name, bytes, major compute capability, and the bytes that are free beside a new context."""
    try:
        cuda: Any = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, major, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    name, total, free = ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_size_t()
    if (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), index)
        or cuda.cuDeviceGetName(name, len(name), device)
        or cuda.cuDeviceTotalMem_v2(ctypes.byref(total), device)
        or cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    ):
        return None
    facts = (name.value.decode(), total.value, major.value)
    if not with_free:
        return *facts, None
    error = (
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    )
    return (*facts, free.value) if error in (0, _OUT_OF_MEMORY) else None
