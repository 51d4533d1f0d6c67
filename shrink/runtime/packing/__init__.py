"""Frozen weights that are stored in 16, 8 or 4 bits, and expanded for one product at a time."""
