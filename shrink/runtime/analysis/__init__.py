"""Proves what may be done to a layer or a loss: run it twice, or on a part of an axis."""
