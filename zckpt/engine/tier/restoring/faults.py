"""What was found wrong with the copies of a step, and the words for it."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from zckpt.engine.ranks.failures import rank_names, sendable
from zckpt.engine.tier.nodes import Nodes
from zckpt.engine.tier.restoring.holdings import Holdings
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.manifest import Manifest
from zckpt.format.names import MANIFEST
from zckpt.storage.base import WrongSizeError

_MAX_NAMED = 3


class Fault(Struct, frozen=True, array_like=True, order=True):
    """One copy of a file that did not give what was needed."""

    place: str
    file: str
    #: Such as "is missing".
    problem: str
    #: Whether the storage failed, so that the copy may be sound and another try may find it so.
    may_pass: bool = False

    @staticmethod
    def of(place: str, file: str, error: OSError | None) -> "Fault":
        """`error` is what reading raised; None if the bytes were there, and wrong."""
        place = sendable(place)
        if error is None:
            return Fault(place, file, "is damaged")
        if isinstance(error, FileNotFoundError):
            return Fault(place, file, "is missing")
        if isinstance(error, WrongSizeError):
            return Fault(place, file, "is cut short")
        return Fault(place, file, sendable(f"cannot be read ({error.strerror or error})"), may_pass=True)


def no_copy_error(file: str, needed_for: str, faults: Sequence[Fault]) -> CheckpointError:
    """For bytes that no place has given. Only if every place has answered does the step count as damaged."""
    worst_first = sorted(dict.fromkeys(faults), key=lambda fault: not fault.may_pass)
    details = "; ".join(f"at {fault.place} it {fault.problem}" for fault in worst_first[:_MAX_NAMED])
    if any(fault.may_pass for fault in faults):
        return CheckpointError(
            f"Cannot read any copy of {file}, needed for {needed_for!r}: {details}. Check that storage and try again, "
            "or restore an earlier step by its number and roll back to it."
        )
    return CorruptCheckpointError(
        f"There is no intact copy of {file}, needed for {needed_for!r}: {details or 'no node of this job holds it'}."
    )


def warnings_of(
    faults: Iterable[Fault], holdings: Holdings, nodes: Nodes, manifest: Manifest, copies: int
) -> list[str]:
    """For a step that was restored: a sentence for each place that was read around, and one for the lost copies."""
    of_manifests = [
        Fault(nodes.all[number].name, MANIFEST, holding.problem)
        for number, holding in holdings.by_node.items()
        if holding.problem
    ]
    by_place: dict[str, dict[str, str]] = {}
    for fault in sorted([*faults, *of_manifests]):
        by_place.setdefault(fault.place, {}).setdefault(fault.file, fault.problem)
    texts = [
        f"Step {manifest.step} was read around {place}, where {_listed(problems)}. Other copies were used."
        for place, problems in by_place.items()
    ]
    holders, expected = holdings.holders(), min(copies, len(nodes.all))
    short = [part.rank for part in manifest.parts if len(holders.get(part.rank, ())) < expected]
    if short:
        texts.append(
            f"Step {manifest.step} has lost copies, as with a node that is gone: the files saved by "
            f"{rank_names(short)} are on fewer than {expected} of this job's nodes. They are being copied again."
        )
    return texts


def _listed(problems: dict[str, str]) -> str:
    text = ", ".join(f"{file} {problem}" for file, problem in list(problems.items())[:_MAX_NAMED])
    if len(problems) > _MAX_NAMED:
        text += f", and {len(problems) - _MAX_NAMED} more files are at fault"
    return text
