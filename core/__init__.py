"""The engine. Private: import from `hookrl` instead."""
