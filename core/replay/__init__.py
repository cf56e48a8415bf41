"""The store of steps, the sources that pick from it, and the batches that are read from it."""
