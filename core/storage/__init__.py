"""The files of checkpoints and runs, and their older formats. Imports no TensorFlow."""
