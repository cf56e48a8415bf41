"""`train`, `resume` and `evaluate`, with the run folder, its logs, and signals."""
