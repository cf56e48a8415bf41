"""Ops that give what the usual ones give, in less time."""
