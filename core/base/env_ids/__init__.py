"""Makes environments from their ids, and names them for run folders. Imports no TensorFlow."""
