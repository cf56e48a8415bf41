"""What lies between hookrl and its user: errors, signals, text and code. Imports no TensorFlow."""
