"""A system that cannot be stepped, and calls us."""
