"""Collects steps in other processes, with Ray. Every name that Ray doesn't promise is used here."""
