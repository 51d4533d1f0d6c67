"""Simulates XLA's GPU compiler."""
