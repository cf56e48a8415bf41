"""Compiling, and every use of a name that TensorFlow or Keras doesn't promise."""
