"""Turns the hooks into an actor and a learner."""
