"""Reads observations, codes actions, and writes spaces as JSON."""
