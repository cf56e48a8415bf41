"""The dummy pass, which finds what the hooks read and train, and what has no effect."""
