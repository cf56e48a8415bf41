"""What a run tells of itself: its metrics, their files, and its progress."""
