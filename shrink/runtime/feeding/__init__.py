"""Keeps data and predictions on the host."""
