"""Every private TensorFlow and Keras API that shrink uses. Each has a test.

A saved model must open even if an API that it does not need has moved. So a module here that the
runtime or the reader of .keras files imports, imports every other private API where it is used.
"""
