"""Adapters for the checkpoint interfaces of torch and Lightning, and a sampler that resumes on other ranks.

Every zckpt call in a torch process passes through this package, so an adapter is imported only when it is asked for.
"""

import importlib
from typing import TYPE_CHECKING

# Without CheckpointIO, so that `import *` does not need Lightning.
__all__ = ["ElasticSampler", "StorageReader", "StorageWriter"]

_MODULES = {
    "CheckpointIO": "adapters.lightning_io",
    "ElasticSampler": "state.loaders.sampler",
    "StorageReader": "adapters.dcp_reader",
    "StorageWriter": "adapters.dcp_writer",
}

if TYPE_CHECKING:
    from zckpt.torch.adapters.dcp_reader import StorageReader
    from zckpt.torch.adapters.dcp_writer import StorageWriter
    from zckpt.torch.adapters.lightning_io import CheckpointIO as CheckpointIO
    from zckpt.torch.state.loaders.sampler import ElasticSampler
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
