"""Tiny KerasHub tasks with random weights, and raw data for them."""

import keras
import numpy as np
from keras_hub import layers, models

import shrink

ROWS, TOKENS = 16, 64
WORDS = ["the", "quick", "brown", "fox", "a"]
TEXTS = [" ".join(WORDS[(row + i) % 5] for i in range(3 + 4 * row)) for row in range(ROWS)]
LABELS = np.arange(ROWS) % 2
IMAGES = np.random.default_rng(0).integers(256, size=(ROWS, 20, 24, 3), dtype=np.uint8)


def _bert():
    keras.utils.set_random_seed(0)
    tokenizer = models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    return models.BertBackbone(100, 1, 2, 16, 32, 0.0, TOKENS), tokenizer


def classifier():
    backbone, tokenizer = _bert()
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, TOKENS)
    return models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0)


def masked_language_model():
    backbone, tokenizer = _bert()
    preprocessor = models.BertMaskedLMPreprocessor(tokenizer, TOKENS, mask_selection_length=8)
    return models.BertMaskedLM(backbone, preprocessor)


def language_model():
    keras.utils.set_random_seed(0)
    pieces = ["<|endoftext|>", "Ġ", *"abcdefghijklmnopqrstuvwxyz", "th"]
    tokenizer = models.GPT2Tokenizer({piece: i for i, piece in enumerate(pieces)}, ["t h"])
    backbone = models.GPT2Backbone(1_000, 1, 2, 16, 32, dropout=0.0, max_sequence_length=TOKENS)
    return models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(tokenizer, TOKENS))


def image_classifier():
    keras.utils.set_random_seed(0)
    converter = layers.ViTImageConverter(image_size=(32, 32), scale=1 / 255)
    backbone = models.ViTBackbone((32, 32, 3), 4, 1, 2, 16, 32)
    return models.ViTImageClassifier(backbone, 2, models.ViTImageClassifierPreprocessor(converter))


def shrunk(model, share=0.5, *, device="gpu", data=None, **options):
    """An exact plan. `share` is of the peak without scratch, which outweighs these models."""
    workload = {"batch_size": ROWS, "device": device, "data": data}
    found = shrink.estimate(model, **workload)
    budget = int(share * found.peak_bytes + (1 - share) * found.parts["scratch"])
    options = {"allow": "exact", "reserve": 0, "verbose": False, **options}
    return shrink.rewrite(model, budget, **workload, **options)
