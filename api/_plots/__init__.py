"""Draws the metrics of runs."""
