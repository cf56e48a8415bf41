"""Config classes, their files and their presets. Imports no TensorFlow."""
