"""Hook specifications, the plugin manager and its checks. Imports no TensorFlow."""
