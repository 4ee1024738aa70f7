"""zckpt with Hugging Face transformers: a `Trainer`, and sharded loads and saves of pretrained models.

Each name is imported only when it is asked for, so loading a model does not import the trainer and Accelerate.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

__all__ = ["CheckpointMixin", "Trainer", "load_pretrained", "save_pretrained"]

_MODULES = {
    "CheckpointMixin": "trainer",
    "Trainer": "trainer",
    "load_pretrained": "loading",
    "save_pretrained": "saving",
}

if TYPE_CHECKING:
    from zckpt.integrations.transformers.loading import load_pretrained
    from zckpt.integrations.transformers.saving import save_pretrained
    from zckpt.integrations.transformers.trainer import CheckpointMixin, Trainer
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if importlib.util.find_spec("transformers") is None:
            raise ModuleNotFoundError(
                f"{__name__}.{name} needs transformers. Install it with: pip install 'zckpt[transformers]'",
                name="transformers",
            )
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
