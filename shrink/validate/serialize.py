"""Serializes a workload for a worker, with classes and functions from a notebook's `__main__`."""

import dataclasses
from pathlib import Path

import keras
import numpy as np

from shrink.errors import ShrinkError, first_line, is_out_of_memory
from shrink.internals import keras_pickle
from shrink.ir.workload import Workload


class NotSerializable(ShrinkError):
    """The model or its loss cannot be copied to another process."""


class SerializedWorkload:
    """A workload without its data. The weights wait in a file until the worker has its cap."""

    def __init__(self, workload: Workload, path: Path) -> None:
        try:
            self._contents = keras_pickle.dumps(_without_data(workload), path)
        except OSError:
            raise
        except Exception as error:
            raise NotSerializable(
                f"the model cannot be copied for a worker ({first_line(error)})"
            ) from error

    def open(self) -> Workload:
        try:
            # This process's parent wrote it a moment ago, from code that it already runs.
            workload: Workload = keras_pickle.loads(self._contents)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise NotSerializable(
                f"a worker cannot rebuild the model ({first_line(error)})"
            ) from error
        return workload


def _without_data(workload: Workload) -> Workload:
    """A trial is handed its batch, and reads only the structure and types of `step_data`."""
    step_data = keras.tree.map_structure(
        lambda column: column and dataclasses.replace(column, array=column.rows(np.arange(1))),
        workload.step_data,
    )
    return dataclasses.replace(workload, data=None, step_data=step_data)
