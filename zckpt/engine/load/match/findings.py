"""How the state and the checkpoint differ, gathered from all ranks and told at once."""

from collections.abc import Iterable

from msgspec import Struct

from zckpt.errors import StateMismatchError
from zckpt.plan.boxes import Index

#: The part of a mismatch's message that is not true once the load has become partial.
NOTHING_LOADED = ", and nothing was loaded"
_MAX_LINES = 200
_MAX_NAMES = 10


class Doubt(Struct, frozen=True):
    """A tensor that an object and its saved state disagree on. Only the object's own load can resolve that."""

    object_name: str
    name: str
    #: None if just the object has the tensor.
    saved_shape: Index | None


class Findings(Struct):
    """What one rank found, or all of them. `LoadReport` describes the fields that it shares."""

    missing: list[str] = []
    unexpected: list[str] = []
    #: The difference, by name.
    mismatched: dict[str, str] = {}
    skipped: list[str] = []
    kept: list[str] = []
    cast: list[str] = []
    padded: list[str] = []
    warnings: list[str] = []
    #: Saved entries that this rank lacks. They are unexpected, unless another rank has them.
    unclaimed: list[str] = []
    #: The same, for entries that nobody need ask for. They are skipped, unless another rank has them.
    unasked: list[str] = []
    #: What an object's own load raised, by the object's name. This is an error even without `strict`.
    refused: dict[str, str] = {}
    #: Differences that an object's own load put up with. They are reported as such, but are no error.
    tolerated_missing: list[str] = []
    tolerated_unexpected: list[str] = []
    tolerated_mismatched: list[str] = []
    doubts: list[Doubt] = []
    #: Buffers that differed by rank, and of which every rank gets the lowest rank's since the world size changed.
    unified: list[str] = []
    #: The patterns of `include` that matched a name.
    used_patterns: list[str] = []
    #: Advice to add to an error.
    hints: list[str] = []


def combine(every: Iterable[Findings]) -> Findings:
    """The findings of several ranks as one, without repeats."""
    total = Findings()
    listed = list(every)
    for field in Findings.__struct_fields__:
        parts = [getattr(one, field) for one in listed]
        if isinstance(getattr(total, field), dict):
            setattr(total, field, {name: text for part in parts for name, text in part.items()})
        else:
            setattr(total, field, list(dict.fromkeys(item for part in parts for item in part)))
    return total


def require_match(findings: Findings, url: str, *, strict: bool) -> None:
    """Raise StateMismatchError with every difference that stops the load."""
    lines = [f"{name}: its own load_state_dict failed with {text}" for name, text in findings.refused.items()]
    if strict:
        lines += [f"{name}: {text}" for name, text in findings.mismatched.items()]
        lines += [f"{name}: missing from the checkpoint" for name in findings.missing]
        lines += [f"{name}: in the checkpoint, but not in the state" for name in findings.unexpected]
    if not lines:
        return
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"... and {len(lines) - _MAX_LINES} more; see them all with strict=False, dry_run=True"]
    remedy = "Say what to do with exclude=, rename=, cast= or pad=; or pass strict=False to load the rest."
    if findings.refused:
        remedy = "Build that object as it was when it was saved, or leave it out with exclude=."
    head = f"The state does not match the checkpoint at {url}{NOTHING_LOADED}:"
    raise StateMismatchError("\n".join([head, *(f"  {line}" for line in lines), *findings.hints, remedy]))


def warnings_of(findings: Findings) -> list[str]:
    """All that is doubtful about a load that succeeds."""
    warnings = list(findings.warnings)
    tolerated = {
        "only the object has": findings.tolerated_missing,
        "only the checkpoint has": findings.tolerated_unexpected,
        "the shapes differ for": findings.tolerated_mismatched,
    }
    clauses = [f"{what} {some(names)}" for what, names in tolerated.items() if names]
    if clauses:
        warnings.append(
            f"An object's own load_state_dict accepted a state that does not match it: {'; '.join(clauses)}. "
            "Unless it converts them, these were not loaded. To load them under other names, use rename=."
        )
    if findings.unified:
        warnings.append(
            f"Each rank saved its own values of the buffers {some(findings.unified)}, but the ranks are not the same "
            "now, so they get those of the lowest one. Set them anew, or make them DTensors, which reshard."
        )
    return warnings


def some(names: Iterable[str]) -> str:
    """A list of names for a message, cut short if it is long."""
    listed = list(names)
    more = f" and {len(listed) - _MAX_NAMES} more" if len(listed) > _MAX_NAMES else ""
    return ", ".join(map(repr, listed[:_MAX_NAMES])) + more
