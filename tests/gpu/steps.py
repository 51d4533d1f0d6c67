"""Each pass through `rewrite` and `fit`. This runs in a worker, on a dry GPU."""

import gc
import tempfile
import warnings
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tensorflow.python.eager import context

import shrink
from tests import dry_gpu

_PLUMBING = {"Const", "Identity", "NoOp", "Enter", "Exit", "Merge", "Switch", "NextIteration"}
_PLUMBING |= {"LoopCond", "ControlTrigger", "IteratorGetNext", "IteratorGetNextAsOptional"}


def convolutions(count, *more):
    stack = [layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(count)]
    return [*stack[:1], *more, *stack[1:], layers.GlobalAveragePooling2D(), layers.Dense(4)]


def image(count=8):
    return [keras.Input((192, 192, 3)), *convolutions(count)]


def pooled():
    return [keras.Input((192, 192, 3)), *convolutions(3, layers.MaxPooling2D())]


def pixels():
    more = (layers.BatchNormalization(), layers.Dropout(0.1))
    return [
        keras.Input((512, 512, 3), dtype="uint8"),
        layers.Rescaling(1 / 255),
        *convolutions(2, *more),
    ]


def attention():
    words = keras.Input((2048,), dtype="int32")
    h = layers.Embedding(2000, 64, mask_zero=True)(words)
    h = layers.MultiHeadAttention(4, 16)(h, h, use_causal_mask=True)
    return keras.Model(words, layers.Dense(4000, "softmax")(h))


def wide():
    return [keras.Input((4096,)), layers.Dense(2048, "relu"), layers.Dense(2048), layers.Dense(4)]


def table():
    frozen = [layers.Embedding(200_000, 125), layers.Flatten(), layers.Dense(512)]
    for layer in frozen:
        layer.trainable = False
    return [keras.Input((64,), dtype="int32"), *frozen, layers.Dense(4)]


# The model, the batch size, and the share of its peak to plan for.
CASES = {
    "recompute": (image, 16, 0.8),
    "microbatch": (lambda: image(3), 64, 0.2),
    "tile": (pixels, 4, 0.4),
    "chunk": (attention, 16, 0.3),
    "lean-activations": (pooled, 16, 0.7),
    "lean-update": (wide, 512, 0.95),
    "float16": (lambda: image(3), 16, 0.8),
    "half-weights": (table, 512, 0.8),
    "int8": (table, 512, 0.7),
    "int4": (table, 512, 0.7),
    "optimizer-state": (wide, 512, 0.9),
    "low-rank": (wide, 512, 0.5),
    "early-pool": (lambda: image(3), 16, 0.7),
}


@dataclass
class Step:
    passes: list
    estimate: int
    peak: int
    batch_bytes: int
    moved: dry_gpu.Counters
    on_the_host: set


def in_use(key):
    return tf.config.experimental.get_memory_info("GPU:0")[key]


def rewritten(name, xla):
    make, rows, share = CASES[name]
    model = make() if name == "chunk" else keras.Sequential(make())
    loss = "sparse_categorical_crossentropy" if name == "chunk" else "mse"
    model.compile("adam", loss, jit_compile=xla)
    options = {"batch_size": rows, "reserve": 0}
    budget = int(share * shrink.estimate(model, **options).peak_bytes)
    options |= {"passes": name, "fresh_weights": True, "validate": False, "verbose": False}
    return shrink.rewrite(model, budget, **options)


def measure(name, xla):
    gc.collect()
    others, rows = in_use("current"), CASES[name][1]
    with tempfile.TemporaryDirectory() as folder:
        with tf.device("CPU:0"):  # where the passes that look at values find real ones
            rewritten(name, xla).save(f"{folder}/model.keras")
        model = shrink.load(f"{folder}/model.keras")
    x = np.ones((rows, *model.input_shape[1:]), model.inputs[0].dtype)
    y = x if name == "chunk" else np.ones((rows, 4), "float32")
    report = shrink.report(model).to_dict()
    assert report["xla"] == model.jit_compile == xla, (report["xla"], model.jit_compile)
    gc.collect()
    context.enable_graph_collection()
    model.fit(x, y, rows, verbose=0)
    traced = context.export_run_metadata().function_graphs
    context.disable_graph_collection()
    tf.config.experimental.reset_memory_stats("GPU:0")
    before = dry_gpu.counters()
    model.fit(x, y, rows, verbose=0)
    tf.test.experimental.sync_devices()
    moved = dry_gpu.counters() - before
    model.fit(x, y, rows, epochs=5, verbose=0)  # threads race, and the worst step is what counts
    peak = in_use("peak") - others
    parts = [[node for part in each.partition_graphs for node in part.node] for each in traced]
    step = [node for nodes in parts if any("GPU" in n.device for n in nodes) for node in nodes]
    assert step or xla  # which compiles the whole step for the card, or fails
    hosted = {node.op for node in step if "CPU" in node.device and node.op[0] != "_"} - _PLUMBING
    passes = [each["name"] for each in report["passes"]]
    return Step(passes, report["after"]["peak_bytes"], peak, x.nbytes + y.nbytes, moved, hosted)


def peaks_of_short_batches():
    """The estimate, and the peak for a batch that fills one micro-batch and most of another."""
    model = keras.Sequential(image(4))
    model.compile("adam", "mse")
    options = {"batch_size": 32, "reserve": 0}
    budget = int(0.6 * shrink.estimate(model, **options).peak_bytes)
    small = shrink.rewrite(model, budget, passes="microbatch", validate=False, **options)
    x, y = np.ones((61, *model.input_shape[1:]), "float32"), np.ones((61, 4), "float32")
    small.fit(x, y, 32, verbose=0)
    return shrink.report(small).to_dict()["after"]["peak_bytes"], in_use("peak")


def measure_all(xla, names=CASES):
    with warnings.catch_warnings(action="ignore"):
        return {name: measure(name, xla) for name in names}
