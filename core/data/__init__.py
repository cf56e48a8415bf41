"""Spaces, batches, views, and the sources that updates draw from."""
