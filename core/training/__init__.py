"""Environments, the training schedule and its drivers, evaluation and run folders."""
