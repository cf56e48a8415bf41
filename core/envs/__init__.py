"""Environments of every kind, as lanes: streams of steps that a graph can act in."""
