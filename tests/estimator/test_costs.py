import dataclasses

import pytest
import tensorflow as tf

from shrink.errors import InputError
from shrink.estimator.allocators import heap_gaps, pad_as_bfc
from shrink.estimator.costs.ops import node_seconds, op_scratch
from shrink.estimator.profiles import default_reserve, profile_for
from shrink.estimator.program.nodes import Value
from shrink.estimator.program.reader import read_op
from shrink.estimator.simulate import simulate
from shrink.estimator.trace import Buffer, MemoryTrace

CPU = dataclasses.replace(profile_for("cpu", jit_compile=False), onednn=False)
GPU = profile_for("gpu", jit_compile=True)


def only(op_type, function, *shapes):
    traced = tf.function(function, autograph=False)
    graph = traced.get_concrete_function(*map(tf.TensorSpec, shapes)).graph
    (op,) = [op for op in graph.get_operations() if op.type.endswith(op_type)]
    return op


def op_seconds(op, profile):
    return sum(node_seconds(node, profile) for node in read_op(op))


def test_a_product_takes_time_by_its_arithmetic_however_it_is_spelled():
    small = only("MatMul", tf.matmul, (1000, 2000), (2000, 3000))
    large = only("MatMul", tf.matmul, (1000, 8000), (8000, 3000))
    einsum = only("Einsum", lambda a, b: tf.einsum("...j,jk", a, b), (10, 100, 2000), (2000, 3000))
    assert op_seconds(large, CPU) == pytest.approx(4 * op_seconds(small, CPU), rel=0.05)
    assert op_seconds(einsum, CPU) == op_seconds(small, CPU) > op_seconds(small, GPU)


def test_a_loop_takes_the_time_of_all_its_trips():
    def loop(x):
        return tf.while_loop(lambda i, _: i < 60, lambda i, y: (i + 2, y @ y), (0, x))

    once = op_seconds(only("MatMul", lambda x: x @ x, (2000, 2000)), CPU)
    assert op_seconds(only("While", loop, (2000, 2000)), CPU) == pytest.approx(30 * once, rel=0.01)


def test_only_the_cpus_own_gradient_kernels_unfold_the_image():
    def gradient(incoming, kernel):
        return tf.nn.conv2d_transpose(incoming, kernel, (4, 512, 512, 16), 1, "SAME")

    op = only("Conv2DBackpropInput", gradient, (4, 512, 512, 8), (3, 3, 16, 8))
    assert op_scratch(op, CPU) == (512 * 512 * 9 * 16 * 4,) * 2  # one image, at any batch size
    assert op_scratch(op, dataclasses.replace(CPU, onednn=True)) == (0, 0)
    assert op_scratch(op, GPU) == (0, 0)


def test_an_einsum_copies_the_operands_that_it_must_transpose():
    def scores(a, b):
        return tf.einsum("bthd,bshd->bhts", a, b)

    scratch = op_scratch(only("Einsum", scores, (8, 100, 4, 16), (8, 100, 4, 16)), CPU)
    assert scratch.per_sample_bytes == 2 * 100 * 4 * 16 * 4 < scratch.cap_bytes / 8


def test_cudnn_keeps_the_gates_of_every_step():
    def lstm(x, h, weights):
        return tf.raw_ops.CudnnRNN(input=x, input_h=h, input_c=h, params=weights)

    specs = map(tf.TensorSpec, [(100, 64, 8), (1, 64, 256), (272_384,)])
    step = tf.function(lstm).get_concrete_function(*specs)
    peak = simulate(step, profile_for("gpu", jit_compile=False)).peak_bytes
    assert 5 < peak / (100 * 64 * 256 * 4) < 13


def trace_of(*spans):
    value = Value((), "uint8", 1)
    buffers = [Buffer(size, value, start=start, end=end) for size, start, end in spans]
    return MemoryTrace(buffers, now=20)


def test_bfc_hands_out_a_whole_hole_unless_it_is_twice_the_request():
    trace = trace_of((4096, 1, 3), (256, 2, 20), (3072, 4, 5), (2048, 6, 7))
    pad_as_bfc(trace)
    assert [buffer.padding for buffer in trace.buffers] == [0, 0, 1024, 0]


def test_xlas_heap_has_gaps_only_where_lifetimes_interlock():
    assert heap_gaps(trace_of((100, 1, 3), (60, 3, 5), (40, 3, 5))) == 0
    assert heap_gaps(trace_of((100, 1, 3), (70, 2, 5), (80, 4, 7), (60, 4, 7))) == 20


def test_the_reserve_covers_the_cuda_context_and_grows_with_the_budget():
    assert 600e6 < default_reserve("gpu", 10**9) < default_reserve("gpu", 10**10) < 3e9
    # TensorFlow keeps 1,536 MiB of an 8 GiB Ampere card from its allocator.
    assert 8e9 - default_reserve("gpu", 8 * 10**9) < (8192 - 1536 - 600) * 2**20
    assert 0 < default_reserve("cpu", 10**8) < 10**8 / 2


def test_an_unknown_device_is_refused():
    with pytest.raises(InputError, match="'cpu' or 'gpu'"):
        profile_for("tpu", jit_compile=True)
