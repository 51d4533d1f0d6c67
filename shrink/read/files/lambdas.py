"""The functions of Lambda layers, which files store as Python bytecode."""

import builtins
import codecs
import marshal
import math
import sys
import types
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.errors import InputError
from shrink.read.files.limits import TRUST
from shrink.read.files.opened import Reading


def lambda_function(stored: Any, layer_name: str, reading: Reading) -> Any:
    """The user's function named after the layer, or else the stored one if it is trusted."""
    if callable(replacement := reading.custom(layer_name)):
        return replacement
    cure = f"write it as a function named {layer_name!r} in a file for --custom-objects"
    if not reading.trust_code:
        raise InputError(
            f"The Lambda layer {layer_name!r} holds Python bytecode, which could do anything. "
            f"{TRUST}; or {cure}."
        )
    try:
        return stored_function(stored, reading)
    except (ValueError, TypeError, EOFError, LookupError):
        raise InputError(
            f"The Lambda layer {layer_name!r} holds bytecode that Python "
            f"{sys.version_info.major}.{sys.version_info.minor} cannot run. Use the Python that "
            f"saved it, or {cure}."
        ) from None


def stored_function(stored: Any, reading: Reading) -> types.FunctionType:
    """Load bytecode. Its globals were not saved, so it gets the usual imports and the user's."""
    if isinstance(stored, dict):
        inner = stored["config"]
        stored = inner.get("value") or [inner["code"], inner["defaults"], inner["closure"]]
    encoded, defaults, closure = keras.saving.deserialize_keras_object(list(stored))
    code = marshal.loads(codecs.decode(encoded.encode("ascii"), "base64"))
    # Keras reads this name as "store the bytecode again", so the rewritten model keeps it.
    code = code.replace(co_name="<lambda>")
    backend = tf.keras.backend
    names = {"tf": tf, "tensorflow": tf, "keras": keras, "ops": keras.ops, "layers": keras.layers}
    names |= {"K": backend, "backend": backend, "np": np, "numpy": np, "math": math}
    return types.FunctionType(
        code,
        {**names, **reading.custom_objects, "__builtins__": builtins},
        argdefs=tuple(defaults) if defaults else None,
        closure=tuple(types.CellType(value) for value in closure) if closure else None,
    )
