"""The algorithms and extensions that ship with hookrl, found through entry points."""
