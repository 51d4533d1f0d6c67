"""The workload as the passes see it: its shapes and data, and edits of its graph."""
