"""Gives a new policy the values of an earlier one."""
