"""Reserves one large region of a card's memory before the weights fragment it.

With memory growth, as on Colab, TensorFlow takes a card in regions that never merge. Weights then
pin parts of several regions, while XLA needs all its temporaries in one block.
"""

import os

import tensorflow as tf

from shrink import card

_ROW_BYTES = 2**20


def claim_block(size: int) -> bool:
    """Make the allocator hold a region of this size, for the next to ask. False if it cannot.

    A size beyond all that is free is for another card, and is left alone.
    """
    if not _is_on() or not 0 < size <= card.own_pool_bytes() - card.allocated_bytes():
        return True
    try:
        with tf.device("GPU:0"):
            tf.raw_ops.Empty(shape=[size // _ROW_BYTES, _ROW_BYTES // 4], dtype=tf.float32)
    except tf.errors.ResourceExhaustedError:
        return False
    return True


def _is_on() -> bool:
    cards, forced = tf.config.get_visible_devices("GPU"), os.getenv("TF_FORCE_GPU_ALLOW_GROWTH")
    return bool(cards and (forced == "true" or tf.config.experimental.get_memory_growth(cards[0])))
