"""The quality gate, for training and export alike. `verdict.decide` holds its rules."""
