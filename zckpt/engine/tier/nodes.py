"""Which ranks share a local folder. Those that do are one *node*.

Paths cannot tell, since every machine has the same one. Nor can a mark that stays on the disk, which a cloned disk
would have too. So all ranks race to create a link of a new random name, and those that find the same winner are one.
"""

import contextlib
import functools
import os
import secrets
import socket
import time
from dataclasses import dataclass

from msgspec import Struct

from zckpt.engine.ranks.failures import sendable
from zckpt.engine.ranks.team import Team
from zckpt.storage.base import ABANDONED_SECONDS, Storage
from zckpt.storage.descriptors import no_fork
from zckpt.storage.local.folders import listing, make_folders

_PROBE = ".zckpt-probe-"


class Node(Struct, frozen=True, array_like=True):
    """One local folder, and the ranks that see it."""

    #: Ascending.
    ranks: tuple[int, ...]
    host: str
    #: The same for nodes that one crash takes, such as two containers with host names of their own.
    machine: str
    #: The folder, as the leader sees it.
    path: str

    @property
    def leader(self) -> int:
        """The rank that does what is done once for the folder."""
        return self.ranks[0]

    @property
    def name(self) -> str:
        """For messages."""
        return f"{self.host}:{self.path} (rank {self.leader})"


@dataclass(frozen=True)
class Nodes:
    """The nodes of a job, as one of its ranks sees them."""

    #: In the order of their leaders, so rank 0 leads the first. A node's number is its place here.
    all: tuple[Node, ...]
    rank: int

    @functools.cached_property
    def number_of(self) -> dict[int, int]:
        """The number of each rank's node."""
        return {rank: number for number, node in enumerate(self.all) for rank in node.ranks}

    @property
    def own(self) -> Node:
        """This rank's node."""
        return self.all[self.number_of[self.rank]]

    @property
    def is_leader(self) -> bool:
        """Whether this rank leads its node."""
        return self.own.leader == self.rank


class _Sighting(Struct, frozen=True, array_like=True):
    host: str
    machine: str
    path: str
    #: Tells the folder from the machine's others, without writing to it.
    inode: str
    #: The rank that made the link. None if none could, as on a disk that is full or has become read-only.
    winner: int | None


def find_nodes(team: Team, local: Storage) -> Nodes:
    """On every rank. Makes the folder if need be. One that cannot be written is still a node, since it may be read."""
    phase = "find the nodes"
    probe = os.path.join(local.url, _PROBE + team.lead(phase, lambda: secrets.token_hex(16), decision=str))
    try:
        found = team.vote(phase, lambda: _look(probe, team.rank), _group, ballot=_Sighting, decision=tuple[Node, ...])
    finally:
        with contextlib.suppress(OSError):
            os.unlink(probe)
    nodes = Nodes(found, team.rank)
    if nodes.is_leader:
        _remove_old_probes(local.url)
    return nodes


def machine_id() -> str:
    """What tells this running kernel from any other."""
    try:
        with no_fork(), open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return socket.gethostname()


def _look(probe: str, rank: int) -> _Sighting:
    folder = os.path.dirname(probe)
    inode, winner = sendable(folder), None
    with contextlib.suppress(OSError):
        make_folders(folder)
        status = os.stat(folder)
        inode = f"{status.st_dev}:{status.st_ino}"
        with contextlib.suppress(FileExistsError):
            os.symlink(str(rank), probe)
        winner = int(os.readlink(probe))
    return _Sighting(socket.gethostname(), machine_id(), sendable(folder), inode, winner)


def _group(sightings: list[_Sighting]) -> tuple[Node, ...]:
    """A rank that found no winner goes with the ranks of its host that see the same inode."""
    places = [(one.host, one.machine, one.inode) for one in sightings]
    winner_at = {place: one.winner for place, one in zip(places, sightings, strict=True) if one.winner is not None}
    groups: dict[object, list[int]] = {}
    for rank, (place, one) in enumerate(zip(places, sightings, strict=True)):
        key = winner_at.get(place, place) if one.winner is None else one.winner
        groups.setdefault(key, []).append(rank)
    leaders = [(sightings[ranks[0]], tuple(ranks)) for ranks in groups.values()]
    return tuple(Node(ranks, leader.host, leader.machine, leader.path) for leader, ranks in leaders)


def _remove_old_probes(folder: str) -> None:
    """Those of jobs that were killed. A young one may be in use."""
    with contextlib.suppress(OSError):
        for name in listing(folder):
            path = os.path.join(folder, name)
            if name.startswith(_PROBE) and time.time() - os.lstat(path).st_mtime > ABANDONED_SECONDS:
                os.unlink(path)
