"""As tests/test_public_api.py, for the names that need a framework to be imported."""

import importlib
import inspect
from pathlib import Path

from tests.test_public_api import signature

PINNED = Path(__file__).with_name("public_api.txt")


def surface():
    for framework in ("lightning", "torchtitan", "transformers"):
        module = importlib.import_module(f"zckpt.integrations.{framework}")
        for name in sorted(module.__all__):
            value = getattr(module, name)
            is_own = inspect.isfunction(value) or "__init__" in vars(value)
            yield f"{module.__name__}.{name}{signature(value) if is_own else ''}"
    mixin = importlib.import_module("zckpt.integrations.transformers").CheckpointMixin
    settings = ["background_saves", "export_checkpoints"]
    settings += ["incremental_checkpoints", "checkpoint_include", "checkpoint_exclude"]
    for name in [*settings, "local_checkpoints", "local_every", "local_copies"]:
        yield f"zckpt.integrations.transformers.CheckpointMixin.{name} = {getattr(mixin, name)}"
    config = importlib.import_module("zckpt.integrations.torchtitan").CheckpointManager.Config
    for name in inspect.get_annotations(config):
        yield f"zckpt.integrations.torchtitan.CheckpointManager.Config.{name} = {getattr(config(), name)!r}"


def test_signatures_are_the_pinned_ones():
    assert list(surface()) == PINNED.read_text().splitlines()
