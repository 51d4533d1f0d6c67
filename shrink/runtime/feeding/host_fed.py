"""`fit`, `evaluate` and `predict` that leave the data, and the predictions, on the host."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras

from shrink.internals import hub, keras_fit, tf_api
from shrink.runtime.feeding.host_arrays import HostArrays, are_host_arrays
from shrink.runtime.feeding.rows import as_tensors, joined, on_host, row_count, sliced


class HostFed(keras_fit.ReplicaRepairs):
    """A mixin that goes before `keras.Model` among a model's bases."""

    def _check_batch(self, rows: int, training: bool) -> None:
        """Called with the global batch size before a `fit` or an `evaluate`: 0 if unknown."""

    def _predict_rows(self) -> int | None:
        """The most rows that `predict` may send to one device at once."""
        return None

    def _default_batch_size(self) -> int:
        return 32  # as in Keras

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> Any:
        """As `keras.Model.fit`, with arrays read from the host one batch at a time."""
        validation_batch_size = validation_batch_size or batch_size
        if are_host_arrays(x, y, sample_weight):
            arrays = HostArrays.of(x, y, sample_weight)
            if validation_split and validation_data is None:
                arrays, validation_data = arrays.split(validation_split)
                validation_split = 0.0
            if class_weight is not None:
                arrays = arrays.weighted_by_class(class_weight)
            batch_size = self._checked_size(arrays, batch_size, steps_per_epoch, training=True)
            # Seeded by the step: workers agree on the order, and so does a resumed run.
            x = arrays.dataset(batch_size, shuffle, lambda: int(self.optimizer.iterations.numpy()))
            y, sample_weight, class_weight, shuffle = None, None, None, False
        else:
            batch_size = self._checked_size(x, batch_size, steps_per_epoch, training=True)
        if validation_data is not None:
            validation_data, validation_batch_size = self._evaluation_data(
                keras.utils.unpack_x_y_sample_weight(validation_data),
                validation_batch_size,
                validation_steps,
            )
        return super().fit(
            x,
            y,
            batch_size=batch_size,
            epochs=epochs,
            verbose=verbose,
            callbacks=callbacks,
            validation_split=validation_split,
            validation_data=validation_data,
            shuffle=shuffle,
            class_weight=class_weight,
            sample_weight=sample_weight,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_batch_size=validation_batch_size,
            validation_freq=validation_freq,
        )

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As `keras.Model.evaluate`, with arrays read from the host one batch at a time."""
        if not kwargs:  # `fit` passes one, with data that it has prepared already
            data = (x, y, sample_weight)
            (x, y, sample_weight), batch_size = self._evaluation_data(data, batch_size, steps)
        return super().evaluate(
            x, y, batch_size, verbose, sample_weight, steps, callbacks, return_dict, **kwargs
        )

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """As `keras.Model.predict`, with the results collected on the host."""
        with self._batches_to_predict(x, batch_size, steps) as (batches, count):
            if not isinstance(callbacks, keras.callbacks.CallbackList):
                callbacks = keras.callbacks.CallbackList(
                    callbacks,
                    add_progbar=verbose != 0,
                    verbose=verbose,
                    epochs=1,
                    steps=steps or count,
                    model=self,
                )
            self.make_predict_function()
            self.stop_predicting = False
            callbacks.on_predict_begin()
            results = []
            for step, batch in enumerate(itertools.islice(batches, steps or None)):
                callbacks.on_predict_batch_begin(step)
                results.append(
                    joined([*map(self._predict_micro_batch, self._micro_batches(batch))])
                )
                callbacks.on_predict_batch_end(step, {"outputs": results[-1]})
                if self.stop_predicting:
                    break
            callbacks.on_predict_end()
        if not results:
            raise ValueError("The data to predict on has no batches.")
        return joined(results)

    def _checked_size(
        self, data: Any, size: int | None, steps: int | None, *, training: bool
    ) -> int:
        rows = len(data.rows) if isinstance(data, HostArrays) else row_count(data)
        size = self._chosen_size(rows, size, steps)
        data = hub.before_preprocessing(self, data)
        known = min(size, rows) if rows else tf_api.declared_batch_size(data)
        self._check_batch(known or 0, training)
        return size

    def _chosen_size(self, rows: int | None, size: int | None, steps: int | None) -> int:
        if size is not None and size < 0:
            raise ValueError(f"`batch_size` must be positive. Received: batch_size={size}")
        if not size and steps and rows:
            return math.ceil(rows / steps)  # as Keras does
        return int(size or self._default_batch_size())

    def _evaluation_data(
        self, data: tuple[Any, Any, Any], size: int | None, steps: int | None
    ) -> tuple[tuple[Any, Any, Any], int]:
        source = HostArrays.of(*data) if are_host_arrays(*data) else data[0]
        size = self._checked_size(source, size, steps, training=False)
        return (source.dataset(size), None, None) if isinstance(source, HostArrays) else data, size

    @contextlib.contextmanager
    def _batches_to_predict(
        self, x: Any, size: int | None, steps: int | None
    ) -> Iterator[tuple[Iterator[Any], int | None]]:
        if are_host_arrays(x):
            arrays = HostArrays.of(x)
            size = self._chosen_size(len(arrays.rows), size, steps)
            yield arrays.batches(size), math.ceil(len(arrays.rows) / size)
        else:
            with keras_fit.keras_batches(x, self._chosen_size(row_count(x), size, steps)) as found:
                yield found

    def _micro_batches(self, batch: Any) -> Iterator[Any]:
        """The batch's inputs, in micro-batches that fit."""
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        rows, most = row_count(x), self._predict_rows()
        if not rows or not most:
            yield x
            return
        most *= self.distribute_strategy.num_replicas_in_sync
        for start in range(0, rows, most):
            yield x if rows <= most else sliced(x, start, start + most)

    def _predict_micro_batch(self, x: Any) -> Any:
        strategy, rows = self.distribute_strategy, row_count(x)
        replicas = strategy.num_replicas_in_sync
        if not rows or replicas == 1:
            return keras.tree.map_structure(on_host, self.predict_function([(as_tensors(x),)]))
        share, cards = math.ceil(rows / replicas), len(strategy.extended.worker_devices)

        def for_replica(context: Any) -> Any:
            # Keras joins the results of every worker's first card, then of every second one.
            worker, card = divmod(context.replica_id_in_sync_group, cards)
            start = (card * (replicas // cards) + worker) * share
            start = min(start, rows - 1)  # not every layer takes no rows, so the last is repeated
            return as_tensors(sliced(x, start, start + share))

        inputs = strategy.experimental_distribute_values_from_function(for_replica)
        outputs = keras.tree.map_structure(on_host, self.predict_function([(inputs,)]))
        return sliced(outputs, 0, rows) if (replicas - 1) * share >= rows else outputs
