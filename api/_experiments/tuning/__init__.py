"""The parts of `hookrl tune`."""
