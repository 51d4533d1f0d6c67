"""Traces through `tf.function`, past its cache."""

import contextlib
from typing import Any

import tensorflow as tf
from keras.src.backend.common.stateless_scope import get_stateless_scope
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from shrink.internals.patching import Patch

_function_call = Patch(Function, "__call__")


def inlining_functions() -> contextlib.AbstractContextManager[None]:
    """Within a trace or a stateless scope, a `tf.function` neither reads nor fills its cache.

    That cache knows nothing of scopes, or of what shrink replaces while it traces.
    """

    def call(cached: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (tf.inside_function() or get_stateless_scope()):
            return cached(function, *args, **kwargs)
        code = function.python_function
        if function._jit_compile or function.input_signature:
            return cached(function._clone(code), *args, **kwargs)
        if function._autograph:
            enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
            code = autograph.convert(recursive=True, conversion_ctx=enabled)(code)
        return code(*args, **kwargs)

    return _function_call(call)
