"""Converts a model from Keras 1, Keras 2 or any .h5 file, and checks the conversion."""

import importlib.util
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.errors import InputError, first_line, is_out_of_memory
from shrink.internals import deferred, keras_io
from shrink.read import weight_files
from shrink.read.files.opened import Reading
from shrink.read.legacy import config as legacy_config
from shrink.read.legacy import keras1, tfmot, verify
from shrink.read.legacy import training as legacy_training
from shrink.read.legacy.config import Origin
from shrink.read.legacy.graph import Assembler, Part
from shrink.read.legacy.verify import Keras2Reference
from shrink.read.legacy.weight_trees import Tree, load_tree
from shrink.read.legacy.weights import StoredArray
from shrink.worker import NO_GPU, WorkerError, run_in_worker

Trials = list[list[np.ndarray]]


@dataclass(frozen=True)
class Stored:
    """A model as a file describes it: its architecture, where its weights are, how it trains."""

    config: Any
    origin: Origin
    weights: Path | None
    training: Any = None


def _tf_keras() -> str:
    """The tf-keras that matches this TensorFlow. Any other would make pip replace TensorFlow."""
    major, minor, *_ = tf.__version__.split(".")
    return f'"tf-keras=={major}.{minor}.*"'


class Conversion:
    """Rebuilds a stored model in Keras 3, loads its weights, and compares it with tf-keras."""

    def __init__(self, stored: Stored, reading: Reading) -> None:
        self.stored, self.reading, self.origin = stored, reading, stored.origin
        self.config = legacy_config.plain(stored.config)
        if self.origin.major == 1:
            keras1.upgrade(self.config)
        self.functions = legacy_config.extract_functions(self.config, reading)
        self.wrapper_notes = tfmot.notes_on(self.config)
        self.frozen: list[keras.Model] = []

    def run(self) -> keras.Model:
        weights, reference = self.stored.weights, None
        with deferred.lazy_weights(), keras.saving.custom_object_scope(self.reading.custom_objects):
            part = self._assemble({})
            if weights is None or not self.reading.values:
                self._compile(part.layer)
                return part.layer
            trials = verify.make_trials(part.layer) if part.children else []
            if self.wrapper_notes:
                part, reference = self._unwrap(weights, trials)
            else:
                with weight_files.load(part, weights, self.reading, is_keras3=False) as loaded:
                    self._compile(part.layer)
                    self._restore_state(part, loaded)
        deferred.materialize(part.layer.variables)
        if self.origin.major >= 3:
            return part.layer
        converted = f"Converted from Keras {self.origin.major}"
        if obstacle := self._why_unverifiable(weights, trials):
            self.reading.note(f"{converted}; not verified, since {obstacle}.")
        elif not importlib.util.find_spec("tf_keras"):
            self.reading.warn(
                f"{converted}; not verified, since tf-keras is not installed. To have the "
                f"outputs compared with Keras 2's, run `pip install {_tf_keras()}`."
            )
        else:
            outcome = self._verify(part.layer, weights, trials, reference)
            self.reading.note(f"{converted}; {outcome}.")
        return part.layer

    def _assemble(self, rounding: dict[str, Any]) -> Part:
        assembler = Assembler(self.origin, self.reading, self.functions)
        config = tfmot.unwrap(self.config, rounding) if self.wrapper_notes else self.config
        part = assembler.part(config)
        self.frozen = assembler.frozen
        if not isinstance(part.layer, keras.Model):
            raise InputError("The file holds only a layer. Save a model with `model.save`.")
        if not part.children:  # a subclassed model makes its weights when it is first called
            shapes = config["build_config"]["input_shape"]
            part.layer(keras.tree.map_shape_structure(keras.KerasTensor, shapes))
        return part

    def _compile(self, model: keras.Model) -> None:
        for frozen in self.frozen:
            frozen.trainable = False
        if self.stored.training:
            inner = self.config["config"]
            outputs = inner.get("output_layers") if isinstance(inner, dict) else None
            if outputs is None:
                names = [model.layers[-1].name] if model.layers else []
            else:
                names = [leaf for leaf in keras.tree.flatten(outputs) if isinstance(leaf, str)]
            training = legacy_config.plain(self.stored.training)
            legacy_training.compile_model(model, training, names, self.origin, self.reading)

    def _restore_state(self, part: Part, loaded: weight_files.LoadedWeights) -> None:
        if not part.layer.compiled:
            return
        if not loaded.state:
            self.reading.note("The file holds no optimizer state, so the optimizer starts afresh.")
            return
        optimizer = self.stored.training["optimizer_config"]
        if isinstance(optimizer, str):  # a .keras file repeats what `compile` was given
            optimizer = {"class_name": optimizer, "config": {"use_ema": False}}
        name = type(part.layer.optimizer).__name__
        is_same = optimizer["class_name"].lower().endswith(name.lower())
        layout = "by weight" if "use_ema" in optimizer["config"] else "by kind"
        layout = "keras3" if self.origin.major >= 3 else layout
        weights = [weight for leaf in part.leaves() for weight in leaf.layer.trainable_weights]
        if not is_same or not legacy_training.restore_state(
            part.layer, loaded.state, weights, loaded.sources, layout
        ):
            self._compile(part.layer)  # an optimizer that has not allocated its state
            self.reading.warn(legacy_training.STATE_DROPPED)

    def _unwrap(self, weights: Path, trials: Trials) -> tuple[Part, Keras2Reference]:
        if not all(map(importlib.util.find_spec, ("tf_keras", "tensorflow_model_optimization"))):
            raise InputError(
                "The model holds wrappers from tensorflow-model-optimization. Install it with "
                f"`pip install tensorflow-model-optimization setuptools {_tf_keras()}`."
            )
        try:
            reference = self._run_original(weights, trials)
        except WorkerError as error:
            raise InputError(
                f"tensorflow-model-optimization cannot open the model ({error}). Strip its "
                "wrappers where it was trained, and save it again."
            ) from error
        part, tree = self._assemble(reference.rounding), Tree()
        for path, array in reference.arrays.items():
            tree.add(list(path), StoredArray.of(array, "/".join(path)))
        load_tree(part, tree)
        self._compile(part.layer)
        for note in self.wrapper_notes:
            self.reading.note(note)
        if part.layer.compiled:
            self.reading.warn(legacy_training.STATE_DROPPED)
        return part, reference

    def _run_original(self, weights: Path, trials: Trials) -> Keras2Reference:
        found = weight_files.locate(weights)
        names = {leaf for leaf in keras.tree.flatten(self.config) if isinstance(leaf, str)}
        known = {
            name: self.reading.custom(name) or keras_io.application_layer(name) for name in names
        }
        objects = {name: value for name, value in known.items() if value is not None}
        reference: Keras2Reference = run_in_worker(
            "shrink.read.legacy.keras2_worker:run_original",
            *(self.config, found.path, found.suffix, {**objects, **self.functions}, trials),
            uses_tfmot=bool(self.wrapper_notes),
            environment=NO_GPU,
        )
        return reference

    def _why_unverifiable(self, weights: Path, trials: Trials) -> str | None:
        saver = weight_files.locate(weights).origin or self.origin
        if saver.major != 2 or saver.is_theano:
            return "tf-keras cannot run it"
        return None if trials else "shrink cannot generate inputs for it"

    def _verify(
        self, model: keras.Model, weights: Path, trials: Trials, reference: Keras2Reference | None
    ) -> str:
        try:
            reference = reference or self._run_original(weights, trials)
            error = verify.compare(model, trials[reference.trial], reference)
        except (WorkerError, pickle.PicklingError) as failure:
            return f"not verified, since tf-keras cannot run it ({first_line(failure)})"
        except tf.errors.OpError as failure:
            if not is_out_of_memory(failure):
                raise
            return "not verified, for lack of memory"
        if error is None:
            return "its outputs are random, and the layers before the noise match tf-keras"
        return f"its outputs match tf-keras within {error:.1e}"
