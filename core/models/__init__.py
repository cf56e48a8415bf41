"""The model catalog, distributions, exploration and normalisers."""
