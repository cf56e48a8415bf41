"""What becomes of compiled programs: their cache, and the memory that they hold."""
