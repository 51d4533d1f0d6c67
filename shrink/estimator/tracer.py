"""Traces a function for the estimator, which only reads its graph."""

from collections.abc import Callable
from typing import Any

from shrink.estimator.profiles import Profile
from shrink.internals import keras_updates, tf_building, tf_tracing
from shrink.runtime.optimizers import COMPACT_FORMS


def trace_for(
    profile: Profile, function: Callable[..., Any], *specs: Any, jit_compile: bool = False
) -> tf_tracing.TracedGraph:
    updates = keras_updates.copying_updates(COMPACT_FORMS.values(), share=profile.xla)
    with tf_building.reusing_recipes(), updates:
        # XLA ignores control dependencies.
        return tf_tracing.trace_only(
            function, *specs, jit_compile=jit_compile, ordered=not profile.xla
        )
