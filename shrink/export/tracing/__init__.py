"""From Keras layers to a TensorFlow graph that converts well."""
