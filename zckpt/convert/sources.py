"""Find and open a source in any format. The readers are imported only for one that is not zckpt's."""

import os

from zckpt.convert.files.sources import hub, locate_source
from zckpt.convert.request import check_flags
from zckpt.engine.chunks.source import Source, find_manifest
from zckpt.engine.load.sources import ForeignSources
from zckpt.engine.saved.state import SavedState
from zckpt.storage import Path, StorageOptions
from zckpt.storage.base import Storage


class AnySource(ForeignSources):
    """For `load`, `open` and the commands that only read."""

    def __init__(self, *, trust_pickle: bool) -> None:
        self._trust_pickle = trust_pickle

    def locate(self, path: Path, storage_options: StorageOptions) -> Storage:
        check_flags(trust_pickle=self._trust_pickle)
        return locate_source(path, storage_options)

    def common_name(self, path: Path, storage: Storage) -> str:
        """For a name on the hub, the model and the commit, wherever this machine's cache lies."""
        if hub.is_name(os.fsdecode(path)):
            return storage.url.rpartition("/models--")[2]
        return storage.url

    def open(self, storage: Storage) -> SavedState:
        found = find_manifest(storage)
        if found is not None:
            return Source(*found)
        from zckpt.convert.saved import open_saved

        return open_saved(storage, trust_pickle=self._trust_pickle)


def open_source(path: Path, storage_options: StorageOptions = None, *, trust_pickle: bool) -> SavedState:
    """For one process."""
    sources = AnySource(trust_pickle=trust_pickle)
    return sources.open(sources.locate(path, storage_options))
