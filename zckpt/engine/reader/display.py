"""How sizes and names are shown to people, in reprs and errors as on the command line."""

import difflib
import re
from collections.abc import Sequence

_UNITS = ("B", "kB", "MB", "GB", "TB", "PB", "EB")
_DIGITS = re.compile("([0-9]+)")
# difflib is slow, so it sees only so many names, of at most this length.
_MOST_CANDIDATES = 20_000
_LONGEST_CANDIDATE = 300


def size(nbytes: int) -> str:
    """A number of bytes to three digits, in decimal units: "1.05 MB"."""
    for power, unit in enumerate(_UNITS):
        value = nbytes / 1000**power
        if value < 999.5:
            return f"{value:.3g} {unit}"
    return f"{nbytes:,} B"


def key_text(key: object) -> str:
    """A mapping's key as a part of a name."""
    try:
        return str(key)
    except ValueError:  # Python refuses to write a very long integer in decimal
        return "<a very long integer>"


def natural_key(text: str) -> list[tuple[int, str]]:
    """A sort key under which "layer2" comes before "layer10"."""
    key = []
    for position, piece in enumerate(_DIGITS.split(text)):
        if position % 2:
            # Not `int`, which refuses thousands of digits.
            digits = piece.lstrip("0")
            key.append((len(digits), digits))
        else:
            key.append((0, piece))
    return key


def similar_names(wrong: str, names: Sequence[str]) -> list[str]:
    """Up to three names that may have been meant: those below `wrong`, that contain it, or that are spelt like it."""
    below = [name for name in names if name.startswith((f"{wrong}/", f"{wrong}."))]
    found = below or [name for name in names if wrong in name]
    if found:
        return found[:3]
    candidates = [name for name in names[:_MOST_CANDIDATES] if len(name) < _LONGEST_CANDIDATE]
    return difflib.get_close_matches(wrong, candidates)
