"""Several policies that act in one environment."""
