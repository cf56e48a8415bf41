"""Errors, config classes and schedules. Imports no TensorFlow."""
