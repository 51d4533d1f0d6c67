"""Every private TensorFlow and Keras API that shrink uses. Each has a test."""
