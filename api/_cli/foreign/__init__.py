"""Translates the config files of other libraries. Nothing in them is ever run."""
