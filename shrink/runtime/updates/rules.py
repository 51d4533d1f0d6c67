"""The arithmetic of Keras's SGD, RMSprop and Adam, for any block of a weight."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

Moments = dict[str, tf.Tensor]


class Gradient(NamedTuple):
    """A block of a gradient."""

    value: tf.Tensor
    # Not always value**2: Keras squares an embedding's slices before it adds up repeated rows.
    square: Callable[[], tf.Tensor]

    @classmethod
    def of(cls, value: tf.Tensor) -> "Gradient":
        return cls(value, lambda: tf.square(value))


# Gives what to subtract from the weights, and the new moments.
Rule = Callable[[Gradient, Moments], tuple[tf.Tensor, Moments]]


def moment_names(optimizer: keras.Optimizer) -> list[str]:
    """The weight-sized arrays that `optimizer` keeps for each weight."""
    if isinstance(optimizer, keras.optimizers.Adam):
        kept = {"momentum": True, "velocity": True, "velocity_hat": optimizer.amsgrad}
    elif isinstance(optimizer, keras.optimizers.RMSprop):
        kept = {
            "velocity": True,
            "momentum": optimizer.momentum,
            "average_gradient": optimizer.centered,
        }
    else:
        kept = {"momentum": optimizer.momentum}
    return [name for name, is_kept in kept.items() if is_kept]


def rule_for(optimizer: keras.Optimizer, rate: tf.Tensor) -> Rule:
    """The present step's rule. `rate` is the learning rate, in the weight's type."""
    if isinstance(optimizer, keras.optimizers.Adam):
        return _adam(optimizer, rate)
    if isinstance(optimizer, keras.optimizers.RMSprop):
        return _rmsprop(optimizer, rate)
    return _sgd(optimizer, rate)


def _sgd(optimizer: keras.Optimizer, rate: tf.Tensor) -> Rule:
    def step(gradient: Gradient, old: Moments) -> tuple[tf.Tensor, Moments]:
        plain = gradient.value * rate
        if not old:
            return plain, {}
        momentum = old["momentum"] * optimizer.momentum - plain
        change = plain - momentum * optimizer.momentum if optimizer.nesterov else -momentum
        return change, {"momentum": momentum}

    return step


def _adam(optimizer: keras.Optimizer, rate: tf.Tensor) -> Rule:
    count = tf.cast(optimizer.iterations + 1, rate.dtype)
    beta_1, beta_2 = (tf.cast(beta, rate.dtype) for beta in (optimizer.beta_1, optimizer.beta_2))
    alpha = rate * tf.sqrt(1 - beta_2**count) / (1 - beta_1**count)

    def step(gradient: Gradient, old: Moments) -> tuple[tf.Tensor, Moments]:
        momentum = old["momentum"] + (gradient.value - old["momentum"]) * (1 - optimizer.beta_1)
        velocity = old["velocity"] + (gradient.square() - old["velocity"]) * (1 - optimizer.beta_2)
        new = {"momentum": momentum, "velocity": velocity}
        if optimizer.amsgrad:
            velocity = new["velocity_hat"] = tf.maximum(old["velocity_hat"], velocity)
        return momentum * alpha / (tf.sqrt(velocity) + optimizer.epsilon), new

    return step


def _rmsprop(optimizer: keras.Optimizer, rate: tf.Tensor) -> Rule:
    rho = optimizer.rho

    def step(gradient: Gradient, old: Moments) -> tuple[tf.Tensor, Moments]:
        variance = rho * old["velocity"] + (1 - rho) * gradient.square()
        new = {"velocity": variance}
        if optimizer.centered:
            new["average_gradient"] = rho * old["average_gradient"] + (1 - rho) * gradient.value
            variance -= tf.square(new["average_gradient"])
        change = rate * gradient.value / tf.sqrt(variance + optimizer.epsilon)
        if optimizer.momentum:
            change = new["momentum"] = optimizer.momentum * old["momentum"] + change
        return change, new

    return step
