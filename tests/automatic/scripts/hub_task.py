"""A KerasHub classifier, on raw text."""

import sys

import keras_hub
import numpy as np
from tensorflow import keras

FULL = "--full" in sys.argv
LAYERS, WIDTH, LENGTH, BATCH = (12, 768, 512, 32) if FULL else (2, 64, 256, 32)
WORDS = ["good", "bad", "film", "plot"]

keras.utils.set_random_seed(0)
texts = [" ".join(np.random.choice(WORDS, 40)) for _ in range(2 * BATCH)]
labels = np.array([text.count("good") > text.count("bad") for text in texts], "int32")

tokenizer = keras_hub.models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
backbone = keras_hub.models.BertBackbone(
    tokenizer.vocabulary_size(), LAYERS, 4, WIDTH, 4 * WIDTH, dropout=0, max_sequence_length=LENGTH
)
preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=LENGTH)
task = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor=preprocessor, dropout=0)
task.compile(keras.optimizers.SGD(0.05))
task.fit(texts, labels, batch_size=BATCH, epochs=2, validation_data=(texts, labels))
print(task.predict(texts[:3]))
task.save_weights("model.weights.h5")
