"""Runs a step by its schedule."""
