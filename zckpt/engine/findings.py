"""How the state and the checkpoint differ, gathered from all ranks and told at once."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from zckpt.errors import StateMismatchError

_SHOWN = 200


class Findings(Struct):
    missing: list[str] = []
    #: The difference, by name.
    mismatched: dict[str, str] = {}
    #: Saved entries that this rank lacks. They are unexpected unless another rank has them.
    unexpected: list[str] = []
    #: The same, for entries that nobody need ask for.
    unasked: list[str] = []
    skipped: list[str] = []
    kept: list[str] = []
    cast: list[str] = []
    padded: list[str] = []
    used_patterns: list[str] = []


def combine(encoded: Iterable[bytes]) -> Findings:
    every = [msgspec.msgpack.decode(blob, type=Findings) for blob in dict.fromkeys(encoded)]
    total = Findings(mismatched={name: text for one in every for name, text in one.mismatched.items()})
    for field in Findings.__struct_fields__:
        if field != "mismatched":
            setattr(total, field, list(dict.fromkeys(name for one in every for name in getattr(one, field))))
    return total


def require_match(findings: Findings, url: str) -> None:
    lines = [
        *(f"{name}: {text}" for name, text in findings.mismatched.items()),
        *(f"{name}: missing from the checkpoint" for name in findings.missing),
        *(f"{name}: in the checkpoint, but not in the state" for name in findings.unexpected),
    ]
    if lines:
        shown = lines[:_SHOWN] + [
            f"... and {len(lines) - _SHOWN} more; see them all with strict=False, dry_run=True"
        ] * (len(lines) > _SHOWN)
        raise StateMismatchError(
            f"The state does not match the checkpoint at {url}, and nothing was loaded:\n  "
            + "\n  ".join(shown)
            + "\nSay what to do with exclude=, rename=, cast= or pad=; or pass strict=False to load the rest."
        )
