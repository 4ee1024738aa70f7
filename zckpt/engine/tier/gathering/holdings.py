"""What one node's folder holds, by its own ledger and without a look at other nodes."""

from collections.abc import Collection
from dataclasses import dataclass

from zckpt.engine.save.request import step_name
from zckpt.engine.saved.node_folder import is_node_folder
from zckpt.engine.tier.ledger import Ledger, read_ledger
from zckpt.engine.tools.transfer import writers_in
from zckpt.format.manifest import Manifest
from zckpt.storage.base import Storage


@dataclass(frozen=True)
class Holding:
    """A node's share of one checkpoint."""

    #: Whether the ledger lists this checkpoint under this name.
    acknowledged: bool
    #: The writers whose index parts are here. A writer's other files lie with its part.
    parts_here: list[int]
    part_count: int


@dataclass(frozen=True)
class NodeFolder:
    """The folder that a manager had as `local`, or a copy of it."""

    storage: Storage
    ledger: Ledger

    @staticmethod
    def at(storage: Storage) -> "NodeFolder | None":
        """None for any other folder. Raises CheckpointError if it has a ledger that cannot be used."""
        try:
            ledger = read_ledger(storage)
        except OSError:  # some stores refuse a key that does not exist
            return None
        return NodeFolder(storage, ledger) if ledger and is_node_folder(storage) else None

    def holding(self, name: str, manifest: Manifest) -> Holding:
        """For the checkpoint of this name, which has this manifest."""
        is_listed = any(step_name(entry.step) == name and entry.id == manifest.id for entry in self.ledger.steps)
        return Holding(is_listed, writers_in(self.storage.child(name), manifest), len(manifest.parts))

    def absent(self, names: Collection[str]) -> list[int]:
        """The acknowledged steps whose folders are not among these."""
        return [entry.step for entry in self.ledger.steps if step_name(entry.step) not in names]
