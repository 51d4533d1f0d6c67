"""A random model with its compile arguments, batches and options, all from one seed."""

import random

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.differential import custom

WIDTH, WORDS, STEPS, ROWS = 8, 20, 24, 7


class Stack(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def call(self, x, training=None):
        for part in self.parts:
            x = custom.call(part, x)
        return x


class Untold(Stack):
    """Keras does not tell such a model that it trains."""

    def call(self, x):
        return super().call(x)

    def predict_step(self, data):
        outputs = super().predict_step(data)
        return outputs - ops.mean(outputs, 0)


class Tempered(keras.Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.temperature = self.add_weight(shape=(), initializer="ones")


class OwnStep(keras.Model):
    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            loss = 0.5 * self.compute_loss(x, y, self(x, training=True), weights)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class Case:
    """Two cases of one seed are equal, and share nothing."""

    def __init__(self, seed):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(seed)
        self.rng = rng = random.Random(seed)
        self.seed, self.features = seed, []
        self.passes = self.pick({name: name for name in (
            "microbatch", "recompute", "tile", "chunk", "lean-update", "microbatch,recompute",
            "microbatch,chunk", "tile,recompute", "recompute,microbatch,tile,chunk,lean-update",
        )}, [7, 3, 3, 3, 1, 2, 1, 1, 1])  # fmt: skip
        self.is_text, self.is_varying = rng.random() < 0.35, rng.random() < 0.4
        self.is_free = rng.random() < (0.7 if self.is_varying else 0.2)
        self.is_masked = self.is_text and rng.random() < 0.7
        self.classes = 24 if rng.random() < (0.7 if "chunk" in self.passes else 0.3) else 0
        self.is_pooled = rng.random() < 0.25
        self.first = layers.Dense(WIDTH, "tanh", kernel_regularizer=rng.choice([None, "l2"]))
        self.first.build((None, None, WIDTH))
        self.model = self.build_model()
        self.is_weighted = rng.random() < 0.3
        self.compile()

    def pick(self, options, weights=None):
        (name,) = self.rng.choices(list(options), weights)
        self.features.append(name)
        return options[name]

    def stock_layer(self):
        return self.pick({
            "dense": lambda: layers.Dense(WIDTH, "tanh"),
            "shared": lambda: self.first,
            "conv": lambda: layers.Conv1D(WIDTH, 3, padding="same", activation="tanh"),
            "batch norm": layers.BatchNormalization,
            "layer norm": layers.LayerNormalization,
            "spectral": lambda: layers.SpectralNormalization(layers.Dense(WIDTH, "tanh")),
            "softmax of rows": lambda: layers.Softmax(axis=-3),
            "activity": lambda: layers.Dense(WIDTH, "tanh", activity_regularizer="l2"),
            "own activation": lambda: layers.Dense(WIDTH, lambda x: x - ops.mean(x, 0) / 2),
            "attention": lambda: layers.MultiHeadAttention(2, 4),
        }, [1, 1, 1, 1, 1, 1, not self.is_masked, 1, 1, 1])()  # fmt: skip

    def layer(self, depth=0):
        def apply(functions):
            return lambda: custom.Apply(self.pick(functions))

        reductions = {"sum": ops.sum, "mean": ops.mean, "max": ops.max}
        reductions["each"] = lambda x: ops.mean(x, (1, 2))
        return self.pick({
            "stock": self.stock_layer,
            "row-wise": apply(custom.ROW_WISE),
            "coupling": apply(custom.COUPLING),
            "tied": lambda: custom.tied_to(self.first),
            "counting": custom.Counting,
            "tracking": lambda: custom.Tracking(self.pick(reductions)),
            "penalized": lambda: custom.Penalized(self.pick(reductions, [2, 2, 1, 0])),
            "positions": lambda: custom.Positions(STEPS, WIDTH),
            "block": lambda: custom.Block([layers.Dense(WIDTH, "tanh"), self.layer(1)]),
        }, [6, 7, 5, 2, 1, 1, 1, 1, 0 if depth else 2])()  # fmt: skip

    def build_model(self):
        rng, parts = self.rng, [self.first]
        if self.is_text:
            parts.insert(0, layers.Embedding(WORDS, WIDTH, mask_zero=self.is_masked))
        for _ in range(rng.choice([1, 1, 2])):
            parts += [self.layer(), layers.Dense(WIDTH, "tanh", use_bias=False)]
        if "tile" in self.passes or "microbatch" in self.passes:  # so that a block pays
            parts += [layers.Dense(8 * WIDTH, "tanh", use_bias=False), layers.Dense(WIDTH)]
        if self.passes == "recompute" and rng.random() < 0.5:  # the one pass that keeps the masks
            parts.insert(-1, layers.Dropout(0.3, seed=1))
        if "chunk" in self.passes and rng.random() < (0.4 if self.classes else 1):
            parts.append(self.sequence_layer())
        if self.is_pooled:
            parts.append(layers.GlobalAveragePooling1D())
        if "lean" in self.passes:
            parts += [layers.Dense(512, "tanh"), *[layers.Dense(512, "tanh")] * rng.randint(1, 2)]
        parts.append(layers.Dense(self.classes or 3, "softmax" if self.classes else None))
        shape = (None if self.is_free else STEPS, *([] if self.is_text else [WIDTH]))
        h = inputs = keras.Input(shape, dtype="int32" if self.is_text else "float32")
        kinds = ["functional", "sequential", "nested", "tempered", "own step", "stack", "untold"]
        self.kind = self.pick({k: k for k in kinds}, [4, 2, 1, 1, 1, 2, 1])
        has_attention = any(isinstance(part, layers.MultiHeadAttention) for part in parts)
        is_chain = len(set(map(id, parts))) == len(parts) and not has_attention
        if self.kind == "sequential" and is_chain:
            return keras.Sequential([inputs, *parts])
        if self.kind in ("stack", "untold"):
            model = (Stack if self.kind == "stack" else Untold)(parts)
            model(inputs)
            return model
        if self.kind == "nested" and is_chain:
            parts = [keras.Sequential(parts[:-1]), parts[-1]]
        for part in parts:
            h = custom.call(part, h)
        return {"tempered": Tempered, "own step": OwnStep}.get(self.kind, keras.Model)(inputs, h)

    def sequence_layer(self):
        backwards = self.rng.random() < 0.3
        is_static = not (
            self.is_free and self.is_varying
        )  # Keras miscounts a free number of frames
        return self.pick({
            "gru": lambda: layers.GRU(WIDTH, return_sequences=True, go_backwards=backwards),
            "rnn": lambda: layers.SimpleRNN(WIDTH, return_sequences=True, go_backwards=backwards),
            "frames": lambda: layers.TimeDistributed(layers.Dense(4 * WIDTH, "tanh")),
            "attention": lambda: layers.MultiHeadAttention(2, 4),
        }, [1, 1, is_static, 2])()  # fmt: skip

    def compile(self):
        rng, first, model = self.rng, self.first, self.model
        if self.classes:
            name = "sparse_categorical_crossentropy"
            base = keras.losses.sparse_categorical_crossentropy
            losses = {
                "stock": name,
                "ignoring": keras.losses.SparseCategoricalCrossentropy(ignore_class=1),
                "summed": keras.losses.SparseCategoricalCrossentropy(reduction="sum"),
            }
            metrics = {
                "top k": keras.metrics.SparseTopKCategoricalAccuracy(k=8),
                "cross-entropy": keras.metrics.SparseCategoricalCrossentropy(),
            }
        else:
            base = keras.losses.mean_squared_error
            losses = {
                "stock": "mse",
                "by weights": keras.losses.Huber(reduction="mean_with_sample_weight"),
                "dice": custom.dice,
                "running scale": custom.RunningScale(),
            } | ({} if self.is_masked else {"contrastive": custom.contrastive})
            metrics = {
                "mae": "mae",
                "rmse": keras.metrics.RootMeanSquaredError(),
            }
            if not self.is_masked:  # Keras cannot mask these
                metrics["cosine of rows"] = keras.metrics.CosineSimilarity(axis=0)
                metrics["worst"] = custom.worst
        losses["reads a weight"] = lambda y, p: base(y, p) + 0.1 * ops.sum(first.kernel**2)
        if self.kind == "tempered":
            losses = {"tempered": lambda y, p: base(y, p) / model.temperature + model.temperature}
        metrics["a weight"] = keras.metrics.MeanMetricWrapper(
            lambda y, p: ops.sum(first.bias) + 0 * p[..., 0], "bias"
        )
        metrics["largest"] = custom.Largest(power=2)
        loss = self.pick(losses, [3 if name == "stock" else 1 for name in losses])
        # Keras cannot weight what is not one value a position.
        self.is_weighted &= not {"dice", "contrastive"} & set(self.features)
        metric = self.pick(metrics)
        is_weighted = rng.random() < 0.5 and self.features[-1] in ("mae", "cross-entropy")
        self.model.compile(
            # With a large epsilon, rounding cannot flip the step of a weight that has no gradient.
            self.pick({
                "sgd": lambda: keras.optimizers.SGD(0.02, 0.5, global_clipnorm=2.0),
                "adam": lambda: keras.optimizers.Adam(0.01, epsilon=1e-1),
                "rmsprop": lambda: keras.optimizers.RMSprop(0.01, epsilon=1e-3),
            }, [3, 1, 1 + 2 * self.is_text])(),
            loss,
            **{"weighted_metrics" if is_weighted else "metrics": [metric]},
        )  # fmt: skip

    def batches(self):
        """The planned size first, and then smaller ones."""
        numbers = np.random.default_rng(self.seed)
        later = [(5, 17), (ROWS, 9)] if self.is_varying else [(ROWS, STEPS)] * 2
        for rows, steps in [(ROWS, STEPS), *later]:
            steps = steps if self.is_free else STEPS
            x = numbers.normal(size=(rows, steps, WIDTH)).astype("float32")
            if self.is_text:
                x = numbers.integers(1, WORDS, (rows, steps), dtype="int32")
                x[1:][np.arange(steps) >= numbers.integers(2, steps, (rows - 1, 1))] = 0
            positions = (rows,) if self.is_pooled else (rows, steps)
            y = numbers.normal(size=(*positions, 3)).astype("float32")
            if self.classes:
                y = numbers.integers(self.classes, size=positions, dtype="int32")
            yield (x, y, numbers.random(positions, "float32")) if self.is_weighted else (x, y)
