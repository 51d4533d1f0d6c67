"""What a rewritten model is made of: the stored format, and the code that runs it.

Importing `shrink.runtime.model` registers every stored class with Keras.
"""
