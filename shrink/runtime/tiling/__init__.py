"""Loops over micro-batches, tiles and chunks of tensors."""
