"""Keeps the pickles of earlier releases loading.

A pickle names each class by the module that defined it, and some of those modules have moved. Their old names stay
importable, and hand out just the names that a pickle or an installed entry point can hold.
"""

import importlib
import importlib.util
import sys
from types import ModuleType

#: By its old name: where a module is now, and what may be asked of it.
_MOVED = {
    "zckpt.engine.checkpoint": ("zckpt.engine.reader.checkpoint", {"Checkpoint", "Region"}),
    "zckpt.engine.lazy": ("zckpt.engine.reader.lazy", {"LazyArray"}),
    "zckpt.engine.lazy_values": ("zckpt.engine.reader.lazy_values", {"_RankValues"}),
    "zckpt.engine.source": ("zckpt.engine.chunks.source", {"_reopen"}),
    "zckpt.engine.verify": ("zckpt.engine.tools.verify", {"VerifyReport"}),
    "zckpt.engine.wrappers": ("zckpt.engine.state.wrappers", {"FlatShard", "PerRank", "RngState", "Shard"}),
    "zckpt.engine.zarr_dtypes": ("zckpt.engine.reader.zarr_dtypes", {"DATA_TYPES"}),
    "zckpt.engine.zarr_store": ("zckpt.engine.reader.zarr_store", {"VerifyingStore"}),
    "zckpt.storage.bucket": ("zckpt.storage.remote.bucket", {"Bucket"}),
    "zckpt.storage.local": ("zckpt.storage.local.storage", {"LocalStorage"}),
    "zckpt.storage.remote": ("zckpt.storage.remote.storage", {"RemoteStorage"}),
    "zckpt.storage.remote_roots": ("zckpt.storage.remote.roots", {"Prefix"}),
}


def keep_old_names() -> None:
    """Make the old names importable. What they lead to is imported only when it is asked for."""
    for old, (new, names) in _MOVED.items():
        _forward(old, new, names)


def _forward(old: str, new: str, names: set[str]) -> None:
    def look_up(name: str) -> object:
        if name not in names:
            raise AttributeError(f"module {old!r} has no attribute {name!r}")
        return getattr(importlib.import_module(new), name)

    if old not in sys.modules and importlib.util.find_spec(old) is None:  # else it has become a package
        sys.modules[old] = ModuleType(old)
    vars(importlib.import_module(old))["__getattr__"] = look_up
