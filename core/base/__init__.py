"""Errors, warnings, archives and the layout of a run folder. Imports no TensorFlow."""
