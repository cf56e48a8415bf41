"""What is settled before TensorFlow runs anything. Imports no TensorFlow by itself."""
