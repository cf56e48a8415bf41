"""Calls from compiled programs into Python."""
