"""The quality gate, for training and export alike."""
