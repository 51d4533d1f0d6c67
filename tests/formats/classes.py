"""The user's classes that the saved files name."""

import keras


@keras.saving.register_keras_serializable("formats")
class Tagger(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.words = keras.layers.Embedding(9, 2)
        self.hidden, self.tags = keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)

    def call(self, ids):
        return self.tags(self.hidden(self.words(ids)))
