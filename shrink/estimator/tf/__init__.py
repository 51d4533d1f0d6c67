"""Simulates TensorFlow's own executor."""
