"""The `Policy` façade, its checkpoints and its exports."""
