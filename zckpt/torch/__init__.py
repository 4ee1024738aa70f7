"""Adapters for the checkpoint interfaces of torch and Lightning.

Every zckpt call in a torch process passes through this package, so an adapter is imported only when it is asked for.
"""

import importlib
from typing import TYPE_CHECKING

# Without CheckpointIO, so that `import *` does not need Lightning.
__all__ = ["StorageReader", "StorageWriter"]

_MODULES = {"CheckpointIO": "lightning_io", "StorageReader": "dcp_reader", "StorageWriter": "dcp_writer"}

if TYPE_CHECKING:
    from zckpt.torch.dcp_reader import StorageReader
    from zckpt.torch.dcp_writer import StorageWriter
    from zckpt.torch.lightning_io import CheckpointIO as CheckpointIO
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
