"""Verified, reshardable checkpoints for distributed training, stored as Zarr.

The names here are the public interface. Importing this package never imports torch.
"""

import importlib
from typing import TYPE_CHECKING

from zckpt.api import CheckpointManager, async_save, copy, load, open, register_zarr_dtypes, reshard, save, verify

# The function takes the place of its package here; `from zckpt.convert import ...` still finds the package.
from zckpt.convert import convert
from zckpt.engine.reader.checkpoint import Checkpoint, Region
from zckpt.engine.reader.lazy import LazyArray
from zckpt.engine.results import LoadReport, SaveResult
from zckpt.engine.state.wrappers import FlatShard, PerRank, RngState, Shard, register_shard
from zckpt.engine.tools.verify import VerifyReport
from zckpt.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    PartialLoadError,
    ReplicaMismatchError,
    StateMismatchError,
    UnsupportedVersionError,
    WorldSizeMismatchError,
)
from zckpt.format.registry import Opaque, register_type
from zckpt.moved import keep_old_names
from zckpt.version import __version__

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CorruptCheckpointError",
    "FlatShard",
    "LazyArray",
    "LoadReport",
    "Opaque",
    "PartialLoadError",
    "PerRank",
    "Region",
    "ReplicaMismatchError",
    "RngState",
    "SaveResult",
    "Shard",
    "StateMismatchError",
    "UnsupportedVersionError",
    "VerifyReport",
    "WorldSizeMismatchError",
    "__version__",
    "async_save",
    "convert",
    "copy",
    "load",
    "open",
    "register_shard",
    "register_type",
    "register_zarr_dtypes",
    "reshard",
    "save",
    "verify",
]

keep_old_names()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Let `zckpt.torch` work after a plain `import zckpt`."""
        if name == "torch":
            return importlib.import_module("zckpt.torch")
        raise AttributeError(f"module 'zckpt' has no attribute {name!r}")
