"""Optimizer updates in place, a block of rows at a time."""
