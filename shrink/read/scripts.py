"""Recognises a training script where a builder was expected, and points to `shrink run`.

A file may train and still give a model, so its `fit` runs unless that is sure to be in vain.
"""

import ast
import contextlib
import functools
import inspect
import math
import os
import shlex
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from shrink import card
from shrink.internals import keras_api, tf_api
from shrink.internals.patching import overriding
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.model import has_own_step, plan_of
from shrink.sizes import format_size

_TRAINING_CALLS = ("fit", "train_on_batch")
_KERAS_KEYWORDS = {"epochs", "batch_size", "steps_per_epoch", "validation_data", "callbacks"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_KERAS_BATCH_SIZE = 32
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Script:
    """What a .py file's source says about training, and what it was seen to do."""

    def __init__(self, path: Path) -> None:
        self.path, self.has_trained = path, False
        self.command = f"`shrink run {shlex.quote(str(path))}`"
        self.shortage: Exception | None = None  # raised in place of a step that has no room
        try:
            self._tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):  # running it will say so
            self._tree = ast.Module([], [])

    @property
    def trains(self) -> bool:
        if self.has_trained or self._calls("train_on_batch", "fit_generator"):
            return True
        fits = self._calls("fit")
        if not any(name.startswith("sklearn") for name in self._imports()):
            return bool(fits)
        # Scalers and encoders have a `fit` too.
        compiled = {ast.unparse(owner) for owner, _ in self._calls("compile")}
        return any(
            ast.unparse(owner) in compiled or _KERAS_KEYWORDS & {k.arg for k in call.keywords}
            for owner, call in fits
        )

    @property
    def is_a_program(self) -> bool:
        """Whether it is written to be run, in which case another file may train for it."""
        tests = (ast.unparse(node.test) for node in self._tree.body if isinstance(node, ast.If))
        return bool(self._calls("parse_args")) or any("__main__" in test for test in tests)

    def returns_nothing(self, function: Any) -> bool:
        nodes = [n for n in self._tree.body if isinstance(n, _FUNCTIONS)]
        nodes = [n for n in nodes if n.name == getattr(function, "__name__", None)]
        if len(nodes) != 1 or nodes[0].decorator_list or not inspect.isfunction(function):
            return False
        if function.__code__.co_filename != str(self.path.resolve()):
            return False
        return not any(isinstance(n, ast.Return) and n.value for n in ast.walk(nodes[0]))

    def top_level(self) -> types.FrameType | None:
        """The frame of the file's own statements, while one of them is running."""
        frame: types.FrameType | None = sys._getframe()
        place = (str(self.path.resolve()), "<module>")
        while frame is not None and (frame.f_code.co_filename, frame.f_code.co_name) != place:
            frame = frame.f_back
        return frame

    def still_to_come(self, line: int) -> tuple[set[str], bool]:
        """The names that may yet be assigned from `line` on, and whether a function may come."""
        rest = [each for each in self._tree.body if (each.end_lineno or line) >= line]
        nodes = [node for statement in rest for node in ast.walk(statement)]
        names = {n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
        names.update(*(n.names for n in ast.walk(self._tree) if isinstance(n, ast.Global)))
        definitions = (*_FUNCTIONS, ast.ClassDef, ast.Lambda, ast.ImportFrom)
        return names, any(isinstance(node, definitions) for node in nodes)

    @contextlib.contextmanager
    def watched(self, before_training: Callable[[], None]) -> Iterator[None]:
        """Calls `before_training` once, and refuses any step that cannot have room."""

        def watching(name: str) -> Any:
            original = getattr(keras.Model, name)

            @functools.wraps(original)
            def train(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
                is_first, self.has_trained = not self.has_trained, True
                given = dict(zip(("x", "y", "batch_size"), args, strict=False)) | kwargs
                most = (given.get("batch_size") or _KERAS_BATCH_SIZE) if name == "fit" else math.inf
                self._check_room(model, _rows(given.get("x"), most))
                if is_first:
                    before_training()
                return original(model, *args, **kwargs)

            return train

        with overriding(keras.Model, **{name: watching(name) for name in _TRAINING_CALLS}):
            yield

    def _check_room(self, model: keras.Model, rows: int) -> None:
        """A host that runs out of memory kills the process, where a card only raises an error."""
        if card.holds_gpu() or plan_of(model) or has_own_step(model):
            return
        if (least := _least_step_bytes(model, rows)) > (room := _host_bytes()):
            # TensorFlow's own error, since the script may be ready for it.
            message = f"needs over {format_size(least)}, and this process has {format_size(room)}"
            self.shortage = tf.errors.ResourceExhaustedError(None, None, message)
            raise self.shortage

    def _calls(self, *methods: str) -> list[tuple[ast.expr, ast.Call]]:
        return [
            (node.func.value, node)
            for node in ast.walk(self._tree)
            if isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in methods
        ]

    def _imports(self) -> Iterator[str]:
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module or ""


def _rows(x: Any, most: float) -> int:
    """The rows of the first batch, or 1 where only reading the data would tell."""
    if isinstance(x, tf.data.Dataset | keras.utils.PyDataset):
        rows = tf_api.declared_batch_size(x) or 1
        has_one_batch = isinstance(x, tf.data.Dataset) and x.cardinality() == 1  # it may be short
        return 1 if has_one_batch else rows
    shape = getattr(next(iter(keras.tree.flatten(x)), None), "shape", None)
    return int(min(shape[0] or 1, most)) if shape else 1


def _least_step_bytes(model: keras.Model, rows: int) -> int:
    """A lower bound: the weights, and either their gradients or the inputs that those need."""
    layers, kept = keras_api.all_layers(model), dict[int, Any]()
    keeps_inputs = not model.jit_compile and not any(map(keras_api.remat_mode, layers))
    is_graph = keras_api.is_stock_graph(model) and keras_api.functional(model) is not None
    for layer in model.layers if keeps_inputs and is_graph else ():
        if layer.trainable_weights and type(layer).__module__.startswith("keras."):
            kept |= {id(tensor): tensor for tensor in keras.tree.flatten(layer.input)}
    inputs = sum(
        rows * math.prod(size or 1 for size in tensor.shape[1:]) * tf.as_dtype(tensor.dtype).size
        for tensor in kept.values()
        if isinstance(tensor, keras.KerasTensor) and not tensor.sparse
    )
    # The gradient of a table has only the rows that were read.
    dense = (weight for weight in model.trainable_weights if weight.name != "embeddings")
    gradients = sum(map(variable_bytes, dense))
    return int(sum(map(variable_bytes, model.weights)) + max(inputs, gradients))


def _host_bytes() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(ValueError, OSError):
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    if (cap := card.cpu_cap_bytes()) is not None:
        limits.append(cap)
    return min(limits)
