"""zckpt with Lightning: a strategy for sharded models, and a way to make a module from a checkpoint."""

from zckpt.integrations.lightning.loading import load_from_checkpoint
from zckpt.integrations.lightning.strategy import ModelParallelStrategy

__all__ = ["ModelParallelStrategy", "load_from_checkpoint"]
