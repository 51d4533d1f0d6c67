"""What layers keep for their backward pass under XLA, where less will do than TensorFlow keeps."""
