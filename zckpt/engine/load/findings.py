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
    unexpected: list[str] = []
    #: Saved entries that this rank lacks. They are unexpected unless another rank has them.
    unclaimed: list[str] = []
    #: The same, for entries that nobody need ask for: those are skipped.
    unasked: list[str] = []
    skipped: list[str] = []
    kept: list[str] = []
    cast: list[str] = []
    padded: list[str] = []
    used_patterns: list[str] = []
    #: Advice to add to an error.
    hints: list[str] = []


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
    if not lines:
        return
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"... and {len(lines) - _SHOWN} more; see them all with strict=False, dry_run=True"]
    remedy = "Say what to do with exclude=, rename=, cast= or pad=; or pass strict=False to load the rest."
    head = f"The state does not match the checkpoint at {url}, and nothing was loaded:"
    raise StateMismatchError("\n".join([head, *(f"  {line}" for line in lines), *findings.hints, remedy]))
