"""Turns the bytes of a user's file into text."""

import math

import charset_normalizer

# What editors and spreadsheets save. Among all encodings, a short file is often misjudged.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
NOT_TEXT = "it is not text in UTF-8, UTF-16 or Windows-1252"


def decoded(data: bytes) -> str | None:
    """The text, or None if it is in none of these encodings."""
    readings = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Nearly any bytes are Windows-1252, and hardly any are UTF-8 by chance.
    best = min(readings, key=lambda each: each.encoding == "cp1252", default=None)
    return None if best is None else str(best)
