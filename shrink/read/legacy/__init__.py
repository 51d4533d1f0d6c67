"""Keras 1, Keras 2 and .h5 files."""
