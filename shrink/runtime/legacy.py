"""Layers for the two things in Keras 2 graphs that no stock Keras 3 layer can express."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

# A file chooses these names, so they are confined to functions of their arguments alone.
_NAMESPACES = ("math", "linalg", "nn", "image", "signal", "bitwise", "quantization", "strings")
_IMPURE = re.compile("random|dropout|sampl|fractional|decode|encode|nce_loss")
_FUNCTIONS = re.compile(
    r"""__operators__\.(add|eq|ne|getitem)|random\.(normal|uniform)|argsort|batch_to_space(_nd)?
    |boolean_mask|broadcast_to|cast|clip_by_(norm|value)|complex|concat|convert_to_tensor|einsum
    |ensure_shape|expand_dims|eye|fill|gather(_nd)?|identity|linspace|meshgrid|norm|one_hot
    |(ones|zeros)(_like)?|pad|range|rank|realdiv|repeat|reshape|reverse(_sequence)?|roll|scatter_nd
    |shape|size|slice|sort|space_to_batch(_nd)?|split|squeeze|stack|stop_gradient|strided_slice
    |tensor_scatter_nd_(add|update)|tensordot|tile|transpose|unstack|where|div""",
    re.VERBOSE,
)
_RAW_OPS = re.compile(
    r"""(Abs|Add|AddN|All|Any|Arg(Max|Min)|Atan2?|(Avg|Max)Pool(3D)?|(Batch)?MatMul|BatchToSpaceND
    |BiasAdd|BroadcastTo|Cast|Ceil|ClipByValue|Concat|Conv[23]D|Cosh?|Cumsum|DepthToSpace
    |DepthwiseConv2dNative|Div(NoNan)?|Einsum|Elu|(Not)?Equal|Erf|Exp|ExpandDims
    |ExtractImagePatches|Fill|Floor(Div|Mod)?|Gather(Nd)?|(Greater|Less)(Equal)?|Identity|LRN
    |LeakyRelu|Log(1p|Softmax)?|Logical(And|Not|Or)|Max(imum)?|Mean|Min(imum)?|(Mirror)?Pad|Mul|Neg
    |OneHot|(Ones|Zeros)Like|Pack|Pow|Prod|Random(StandardNormal|Uniform)|Range|RealDiv|Reciprocal
    |Relu6?|Reshape|Resize(Bicubic|Bilinear|NearestNeighbor)|Reverse|Round|Rsqrt|Select|Selu|Shape
    |Sigmoid|Sign|Sinh?|Size|(Strided)?Slice|Soft(max|plus|sign)|SpaceTo(BatchND|Depth)|SplitV?
    |Sqrt|Square(dDifference)?|Squeeze|StopGradient|Sub|Sum|Tanh?|Tile|TopK|Transpose|Unpack
    )(V[23])?""",
    re.VERBOSE,
)


def tensorflow_function(name: str) -> Callable[..., Any] | None:
    """The function `tf.<name>`, if it is plain arithmetic."""
    short = name.removeprefix("compat.v1.")
    namespace, _, last = short.partition(".")
    if namespace == "raw_ops":
        is_allowed = bool(_RAW_OPS.fullmatch(last))
    elif namespace in _NAMESPACES:
        is_allowed = bool(re.fullmatch(r"[a-z][a-z0-9_]*", last)) and not _IMPURE.search(last)
    else:
        is_allowed = bool(_FUNCTIONS.fullmatch(short))
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), tf)
    return found if is_allowed and callable(found) else None


def evaluate(expression: Any, inputs: Sequence[Any], seeds: Any = None) -> Any:
    """Compute an expression: lists and scalars stand for themselves, and a dict for its key."""
    if isinstance(expression, list):
        return [evaluate(item, inputs, seeds) for item in expression]
    if not isinstance(expression, dict):
        return expression
    if "input" in expression:
        return inputs[expression["input"]]
    if "ellipsis" in expression:
        return Ellipsis
    if "slice" in expression:
        return slice(*evaluate(expression["slice"], inputs, seeds))
    if "tuple" in expression:
        return tuple(evaluate(expression["tuple"], inputs, seeds))
    name, function = expression["function"], tensorflow_function(expression["function"])
    if function is None:
        raise ValueError(f"tf.{name} is not among the functions that a model file may call.")
    kwargs = {key: evaluate(value, inputs, seeds) for key, value in expression["kwargs"].items()}
    if "random" in name.lower():
        # Noise must come from the layer's state, or a recomputed block would draw it anew.
        is_normal = "normal" in name.lower()
        function = tf.random.stateless_normal if is_normal else tf.random.stateless_uniform
        kwargs.pop("seed2", None)
        kwargs["seed"] = tf.cast(seeds.next(), tf.int32)
    return function(**kwargs)


@keras.saving.register_keras_serializable(package="shrink")
class TensorFlowOp(keras.Layer):
    """Calls TensorFlow functions, written as JSON for `evaluate`, on a tensor or a list."""

    def __init__(self, expression: str, keeps_mask: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.expression = expression
        self.supports_masking = keeps_mask
        self.seeds = keras.random.SeedGenerator() if "random" in expression.lower() else None

    def call(self, inputs: Any) -> Any:
        result = evaluate(json.loads(self.expression), keras.tree.flatten(inputs), self.seeds)
        return list(result) if isinstance(result, tuple) else result

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return keras.tree.flatten(previous_mask)[0] if self.supports_masking else None

    def compute_output_shape(self, input_shape: Any) -> Any:
        inputs = keras.tree.map_shape_structure(keras.KerasTensor, input_shape)
        return keras.tree.map_structure(lambda out: out.shape, self.compute_output_spec(inputs))

    def compute_output_spec(self, inputs: Any) -> Any:
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in keras.tree.flatten(inputs)]
        traced = tf.function(self.call, autograph=False).get_concrete_function(specs)
        return keras.tree.map_structure(
            lambda out: keras.KerasTensor(tuple(out.shape), out.dtype.name),
            traced.structured_outputs,
        )

    def get_config(self) -> dict[str, Any]:
        own = {"expression": self.expression, "keeps_mask": self.supports_masking}
        return {**super().get_config(), **own}


@keras.saving.register_keras_serializable(package="shrink")
class AddLoss(keras.Layer):
    """Returns its first input, and adds the others as auxiliary losses, as `model.add_loss` did."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True

    def call(self, inputs: list[Any]) -> Any:
        for loss in inputs[1:]:
            self.add_loss(tf.reduce_mean(tf.cast(loss, tf.float32)))
        return inputs[0]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return keras.tree.flatten(previous_mask)[0]

    def compute_output_spec(self, inputs: list[Any]) -> Any:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)
