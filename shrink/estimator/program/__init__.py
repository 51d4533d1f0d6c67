"""A traced function as plain operations and values."""
