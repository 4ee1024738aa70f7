"""What a load may read from, and how its ranks come to have the same thing open."""

from abc import ABC, abstractmethod

import msgspec

from zckpt.engine.ranks.failures import rank_names
from zckpt.engine.ranks.team import Team
from zckpt.engine.saved.state import SavedState
from zckpt.errors import CheckpointError
from zckpt.format.digests import sha256
from zckpt.storage import Path, StorageOptions
from zckpt.storage.base import Storage


class ForeignSources(ABC):
    """The places and formats other than zckpt's own, which the engine does not know."""

    @abstractmethod
    def locate(self, path: Path, storage_options: StorageOptions) -> Storage:
        """The storage of a source in any format."""

    @abstractmethod
    def common_name(self, path: Path, storage: Storage) -> str:
        """What all ranks must agree on. It is the storage's URL, unless each machine has a copy of its own."""

    @abstractmethod
    def open(self, storage: Storage) -> SavedState:
        """Whatever lies there, told by its content. Only its structure is read now."""


def open_on_each_rank(team: Team, foreign: ForeignSources, storage: Storage) -> SavedState:
    """Another format has no manifest for rank 0 to send, so each rank reads the structure, and they compare it."""
    source = team.prepare("open the source", lambda: foreign.open(storage))
    team.vote("open the source", lambda: _outline_of(source, storage), _require_same, ballot=str)
    return source


def _outline_of(source: SavedState, storage: Storage) -> str:
    """Two steps of a run have one structure, and a cache may give ranks different ones. Disks may hold copies."""
    manifest = source.manifest
    version = source.files_version if storage.remote else ""
    return sha256(msgspec.json.encode([manifest.state, manifest.tensors, manifest.parts, version]))


def _require_same(outlines: list[str]) -> None:
    others = [rank for rank, outline in enumerate(outlines) if outline != outlines[0]]
    if others:
        raise CheckpointError(
            f"The source has other contents on {rank_names(others)} than on rank 0. Give all ranks the same files, "
            "and do not change them during the load."
        )
