"""Reads and writes logged steps."""
