"""Opens data, and matches it to a model."""
