"""A convolution's gradients without the scratch memory of TensorFlow's own CPU kernels.

Those kernels unfold their input, which copies it once for every tap, and take up to 30 MB however
small it is. Here, the input's gradient is a convolution with the mirrored kernel, and the kernel's
gradient is one matrix product for each tap. oneDNN, cuDNN and XLA keep their own, better kernels.
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import tf_api
from shrink.runtime.tiling.windows import Size, size_of

_LAYERS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
MOST_TAPS = 64
_FEWEST_CHANNELS = 8  # a convolution that makes fewer wastes most of each vector instruction
_POSITIONS_PER_FILTER = 4  # with fewer, mirroring the kernel costs more than it saves
# The stock gradient kernels unfold as many images at once as fill this.
WORKING_SET = 30 * 2**20
# Products by taps are slower on wide layers, so they must take this many times less memory.
LEAST_SAVING = 3

_unfolds: contextvars.ContextVar[bool | None] = contextvars.ContextVar("unfolds", default=None)


@contextlib.contextmanager
def for_kernels_that_unfold(unfolds: bool) -> Iterator[None]:
    """Trace for another device than this process would use."""
    token = _unfolds.set(unfolds)
    try:
        yield
    finally:
        _unfolds.reset(token)


def kernels_unfold() -> bool:
    """Whether what is being traced will run on TensorFlow's own CPU kernels."""
    if tf.executing_eagerly() or tf_api.tracing_for_xla():
        return False
    if (unfolds := _unfolds.get()) is not None:
        return unfolds
    return not (tf_api.uses_onednn() or tf.config.get_visible_devices("GPU"))


def has_own_gradients(layer: Any) -> bool:
    return is_covered(layer) and kernels_unfold()


def is_covered(layer: Any) -> bool:
    return (
        type(layer) in _LAYERS
        and {layer.compute_dtype, layer.variable_dtype} == {"float32"}
        and {*layer.strides, layer.groups} == {1}
        and layer.data_format == "channels_last"
        and layer.padding in ("same", "valid")
        and math.prod(layer.kernel_size) <= MOST_TAPS
    )


def convolve(layer: Any, x: tf.Tensor, *, own_gradients: bool) -> tf.Tensor:
    """The linear part of a stock convolution."""
    with tf.name_scope(layer.name) as scope:
        x = tf.cast(x, layer.compute_dtype)
        if not (own_gradients and has_own_gradients(layer)):
            return layer.convolution_op(x, layer.kernel)
        kernel = tf.convert_to_tensor(layer.kernel)
        wanted = [tf_api.is_watched(source) for source in (x, kernel)]
        with tf_api.unrecorded():
            y = layer.convolution_op(x, kernel)

    def backward(dy: Any) -> list[tf.Tensor | None]:
        with tf.name_scope(f"gradient_tape/{scope}"):
            dy = tf.ensure_shape(tf.convert_to_tensor(dy), y.shape)
            functions = (_input_gradient, _kernel_gradient)
            return [
                function(layer, x, kernel, dy) if needed else None
                for function, needed in zip(functions, wanted, strict=True)
            ]

    tf_api.record_gradient([y], [x, kernel], backward)
    return y


def finish(layer: Any, linear: tf.Tensor) -> tf.Tensor:
    """The rest of the layer."""
    with tf.name_scope(layer.name):
        return layer.activation(tf.nn.bias_add(linear, layer.bias) if layer.use_bias else linear)


def is_dilated(layer: Any) -> bool:
    """The stock kernels cannot dilate. They are given copies, and so never take less memory."""
    return bool(max(layer.dilation_rate) > 1)


def mirrors_kernel(layer: Any, shape: Sequence[int | None]) -> bool:
    """Whether the gradient of an input of this shape needs no scratch."""
    if math.prod(layer.kernel_size) == 1 or is_dilated(layer):
        return True
    positions = math.prod(math.inf if size is None else size for size in shape[1:-1])
    channels = shape[-1] or 0
    return channels >= _FEWEST_CHANNELS and positions >= _POSITIONS_PER_FILTER * layer.filters


def padded_bytes(layer: Any, sizes: Sequence[Size], channels: int) -> Size:
    """What the kernel's gradient copies of one sample with these spatial sizes."""
    if math.prod(layer.kernel_size) == 1:
        return 0
    grid = math.prod(size + sum(pad) for size, pad in zip(sizes, _padding(layer), strict=True))
    return 4 * grid * (channels + layer.filters)


def least_scratch(layer: Any, channels: int) -> float:
    """The part of its working set that the stock kernel fills with inputs rather than outputs."""
    columns = math.prod(layer.kernel_size) * channels
    return float(WORKING_SET * columns / (columns + layer.filters))


def _extents(layer: Any) -> list[int]:
    """From the first tap to the last, on each axis."""
    return [(n - 1) * rate for n, rate in zip(layer.kernel_size, layer.dilation_rate, strict=True)]


def _padding(layer: Any) -> list[tuple[int, int]]:
    is_same = layer.padding == "same"
    return [(reach // 2, reach - reach // 2) if is_same else (0, 0) for reach in _extents(layer)]


def _input_gradient(layer: Any, x: tf.Tensor, kernel: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    if not mirrors_kernel(layer, x.shape):
        return _stock_gradient(layer, x, kernel, dy, of_kernel=False)
    if math.prod(layer.kernel_size) == 1:
        flat = tf.matmul(_by_position(dy), _by_position(kernel), transpose_b=True)
        return tf.reshape(flat, [*(size_of(dy, a) for a in range(layer.rank + 1)), x.shape[-1]])
    axes = list(range(layer.rank))
    with tf.control_dependencies([dy]):  # or every layer's copy would be made at the start
        mirrored = tf.transpose(tf.reverse(kernel, axes), [*axes, layer.rank + 1, layer.rank])
    pads = [
        (reach - before, reach - after)
        for reach, (before, after) in zip(_extents(layer), _padding(layer), strict=True)
    ]
    rates = list(layer.dilation_rate)
    if pads == _padding(layer):
        return tf.nn.convolution(dy, mirrored, padding=layer.padding.upper(), dilations=rates)
    if layer.rank == 3 or is_dilated(layer):  # only the plain 2D kernel pads without a copy
        return tf.nn.convolution(tf.pad(dy, [(0, 0), *pads, (0, 0)]), mirrored, dilations=rates)
    if layer.rank == 2:
        return tf.nn.conv2d(dy, mirrored, 1, [(0, 0), *pads, (0, 0)])
    explicit = [(0, 0), (0, 0), *pads, (0, 0)]
    return tf.squeeze(
        tf.nn.conv2d(tf.expand_dims(dy, 1), tf.expand_dims(mirrored, 0), 1, explicit), 1
    )


def _kernel_gradient(layer: Any, x: tf.Tensor, kernel: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    if math.prod(layer.kernel_size) == 1:
        flat = tf.matmul(_by_position(x), _by_position(dy), transpose_a=True)
        return tf.reshape(flat, kernel.shape)
    own = _by_convolution if x.shape[-1] < _FEWEST_CHANNELS and layer.rank < 3 else _by_taps

    def with_copies() -> tf.Tensor:
        return own(layer, _padded(layer, x, after=dy), dy)

    def otherwise() -> tf.Tensor:
        if is_dilated(layer):  # there are no rows
            return tf.zeros_like(kernel)
        return _stock_gradient(layer, x, kernel, dy, of_kernel=True)

    pays = _copying_pays(layer, x)
    if isinstance(pays, bool):
        return with_copies() if pays else otherwise()
    return tf.cond(pays, with_copies, otherwise)


def _copying_pays(layer: Any, x: tf.Tensor) -> bool | tf.Tensor:
    # In floating point, since bytes would overflow TensorFlow's 32-bit sizes.
    rows, *sizes = (
        size if isinstance(size, int) else tf.cast(size, tf.float32)
        for size in (size_of(x, axis) for axis in range(layer.rank + 1))
    )
    has_rows, channels = rows > 0, x.shape[-1]  # a replica may get none
    if is_dilated(layer):
        return has_rows
    unfolded = 4 * math.prod(sizes) * math.prod(layer.kernel_size) * channels
    needed = LEAST_SAVING * rows * padded_bytes(layer, sizes, channels)
    return ((needed <= least_scratch(layer, channels)) | (needed <= unfolded)) & has_rows


def _padded(layer: Any, x: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([after]):
        if layer.padding == "valid":
            return tf.identity(x)
        return tf.pad(x, [(0, 0), *_padding(layer), (0, 0)])


def _by_convolution(layer: Any, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    """Each channel of `x` is an image, whose channels are the rows, and `dy` is the kernel."""
    axes, last = range(1, layer.rank + 1), layer.rank + 1
    images, kernel = tf.transpose(x, [last, *axes, 0]), tf.transpose(dy, [*axes, 0, last])
    gradient = tf.transpose(
        tf.nn.convolution(images, kernel, list(layer.dilation_rate)), [*axes, 0, last]
    )
    return tf.ensure_shape(gradient, [*layer.kernel_size, x.shape[-1], layer.filters])


def _by_taps(layer: Any, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    """With both padded to one grid and flattened, each tap pairs positions at a fixed distance."""
    dy = tf.pad(dy, [(0, 0), *((0, reach) for reach in _extents(layer)), (0, 0)])
    rows, *grid = (size_of(x, axis) for axis in range(layer.rank + 1))
    distances = [
        sum(n * layer.dilation_rate[a] * math.prod(grid[a + 1 :]) for a, n in enumerate(tap))
        for tap in itertools.product(*map(range, layer.kernel_size))
    ]
    count = rows * math.prod(grid) - distances[-1]

    def run_of(tensor: tf.Tensor, start: Size) -> tf.Tensor:
        # Narrow rows would be copied one by one.
        width = tensor.shape[-1]
        flat = tf.slice(tf.reshape(tensor, [-1]), [start * width], [count * width])
        return tf.reshape(flat, [-1, width])

    dy, products = run_of(dy, 0), list[tf.Tensor]()
    for distance in distances:
        # A slice is a copy unless it is aligned, so only one may exist at a time.
        with tf.control_dependencies(products[-1:] or [dy]):
            shifted = run_of(x, distance)
        products.append(tf.matmul(shifted, dy, transpose_a=True))
    return tf.reshape(tf.stack(products), [*layer.kernel_size, x.shape[-1], layer.filters])


def _by_position(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])


def _stock_gradient(
    layer: Any, x: tf.Tensor, kernel: tf.Tensor, dy: tf.Tensor, *, of_kernel: bool
) -> tf.Tensor:
    like = kernel if of_kernel else x
    if layer.rank == 1:
        x, kernel, dy = tf.expand_dims(x, 1), tf.expand_dims(kernel, 0), tf.expand_dims(dy, 1)
    raw, is_3d = tf.raw_ops, layer.rank == 3
    common = {"out_backprop": dy, "strides": [1] * x.shape.rank, "padding": layer.padding.upper()}
    if of_kernel:
        op = raw.Conv3DBackpropFilterV2 if is_3d else raw.Conv2DBackpropFilter
        gradient = op(input=x, filter_sizes=kernel.shape, **common)
    else:
        op = raw.Conv3DBackpropInputV2 if is_3d else raw.Conv2DBackpropInput
        gradient = op(input_sizes=tf.shape(x), filter=kernel, **common)
    return tf.ensure_shape(tf.reshape(gradient, tf.shape(like)), like.shape)
