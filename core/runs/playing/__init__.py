"""Whole episodes that are played without learning."""
