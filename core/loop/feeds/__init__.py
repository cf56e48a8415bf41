"""Where a loop's steps come from."""
