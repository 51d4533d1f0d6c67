"""The time and scratch memory of single operations."""
