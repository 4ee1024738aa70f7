"""Which nodes hold what of one step. It is found out by looking, never from the rule that placed the files."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from zckpt.engine.ranks.failures import sendable
from zckpt.engine.ranks.team import Team
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.tier.nodes import Nodes
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.limits import MAX_MANIFEST_BYTES
from zckpt.format.names import INDEX, MANIFEST
from zckpt.format.sealing import malformed, unseal
from zckpt.storage.base import PART_NAME, Storage, WrongSizeError

_PHASE = "find the step's copies"


class Holding(Struct, frozen=True, array_like=True):
    """One node's folder for a step."""

    #: The saving ranks whose index parts are there. A writer's other files go where its part goes, unless damaged.
    writers: list[int]
    #: What is wrong with its manifest. The other files are still of use, since each is checked against a sound one.
    problem: str | None = None
    #: Whether that is a failure of the disk, which may pass.
    is_unreadable: bool = False


@dataclass(frozen=True)
class Holdings:
    """The same on all ranks."""

    #: By the node's number. Nodes that have no folder for the step, or one of another checkpoint, are left out.
    by_node: dict[int, Holding]
    manifest: bytes

    def holders(self) -> dict[int, list[int]]:
        """The numbers of the nodes that hold each writer's files. A writer that no node holds is left out."""
        found: dict[int, list[int]] = {}
        for number, holding in self.by_node.items():
            for writer in holding.writers:
                found.setdefault(writer, []).append(number)
        return found


class _Identity(Struct):
    id: str


def find_holdings(team: Team, nodes: Nodes, folder: Storage, checkpoint_id: str) -> Holdings:
    """On every rank. `folder` is where its node would have the step.

    Raises CorruptCheckpointError if no node has the step's manifest.
    """
    own, raw = team.prepare(_PHASE, lambda: _look(folder, checkpoint_id) if nodes.is_leader else (None, b""))
    ballot = [] if own is None else [own]

    def by_node(ballots: list[list[Holding]]) -> dict[int, Holding]:
        found = {nodes.number_of[rank]: holdings[0] for rank, holdings in enumerate(ballots) if holdings}
        _require_manifest(nodes, found)
        return found

    found = team.vote(_PHASE, lambda: ballot, by_node, ballot=list[Holding], decision=dict[int, Holding])
    sender = next(nodes.all[number].leader for number, holding in found.items() if holding.problem is None)
    offer = raw if team.rank == sender else b""
    return Holdings(found, team.vote(_PHASE, lambda: offer, b"".join, ballot=bytes, decision=bytes))


def find_absent(team: Team, nodes: Nodes, wanted: Mapping[int, tuple[Storage, str]]) -> list[int]:
    """On every rank: the steps of which no node has anything. Each comes with its folder here and its checkpoint id."""

    def absent_here() -> list[list[int]]:
        if not nodes.is_leader:
            return []
        return [[step for step, where in wanted.items() if _look(*where)[0] is None]]

    def absent_on_all(pooled: list[Pooled[list[int]]]) -> list[int]:
        return [step for step in wanted if all(step in one.message for one in pooled)]

    return team.pool(_PHASE, absent_here, absent_on_all, message=list[int], decision=list[int])


def holds_another(folder: Storage, checkpoint_id: str) -> bool:
    """Whether a folder has the intact manifest of another checkpoint."""
    with contextlib.suppress(CorruptCheckpointError, OSError):
        return _read_identity(folder)[0] != checkpoint_id
    return False


def _read_identity(folder: Storage) -> tuple[str, bytes]:
    """The id of the checkpoint in a folder, and its manifest. Raises CorruptCheckpointError or OSError."""
    raw = folder.read(MANIFEST, MAX_MANIFEST_BYTES)
    with malformed(MANIFEST):
        return msgspec.json.decode(unseal(raw, MANIFEST), type=_Identity).id, raw


def _look(folder: Storage, checkpoint_id: str) -> tuple[Holding | None, bytes]:
    writers: list[int] = []
    try:
        if not folder.is_occupied():
            return None, b""
        parts = filter(PART_NAME.fullmatch, folder.child(INDEX).listing().files)
        writers = [int(name.removesuffix(".json")) for name in parts]
        found_id, raw = _read_identity(folder)
    except FileNotFoundError:
        return Holding(writers, "is missing"), b""
    except (CorruptCheckpointError, WrongSizeError):
        return Holding(writers, "is damaged"), b""
    except OSError as error:
        return Holding(writers, sendable(f"cannot be read: {error}"), is_unreadable=True), b""
    if found_id != checkpoint_id:
        return None, b""
    return Holding(writers), raw


def _require_manifest(nodes: Nodes, found: dict[int, Holding]) -> None:
    if any(holding.problem is None for holding in found.values()):
        return
    if not found:
        raise CorruptCheckpointError("None of this job's nodes holds it.")
    worst_first = sorted(found, key=lambda number: not found[number].is_unreadable)
    problems = "; ".join(f"on {nodes.all[number].name} it {found[number].problem}" for number in worst_first[:4])
    if found[worst_first[0]].is_unreadable:
        raise CheckpointError(f"No node can give the step's {MANIFEST}: {problems}. Check the disks and try again.")
    raise CorruptCheckpointError(f"No node has an intact {MANIFEST} of it: {problems}.")
