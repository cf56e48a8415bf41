"""Finds algorithms and extensions through entry points. Listing imports none of them."""
