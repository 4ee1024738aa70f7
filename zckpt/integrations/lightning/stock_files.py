"""What Lightning itself has left where a checkpoint is to be loaded or saved: its own checkpoints, and links."""

import contextlib
import dataclasses
import os
import re

from zckpt.convert.files import outputs
from zckpt.engine.ranks.team import Team
from zckpt.engine.save import background as saves
from zckpt.engine.save.protocol import SaveRequest
from zckpt.storage import Path
from zckpt.storage.local.commit import OWN_FILES, holds_checkpoint
from zckpt.torch.runtime import TorchRuntime

# The files of a checkpoint that Lightning's own strategy wrote, or zckpt.
_CHECKPOINT_FILES = re.compile(rf"meta\.pt|\.metadata|.*\.distcp|{OWN_FILES.pattern}")


def is_folder(path: Path) -> bool:
    """Whether Lightning wrote a sharded checkpoint through DCP."""
    return os.path.isfile(os.path.join(path, "meta.pt")) and not holds_checkpoint(os.fspath(path))


def is_checkpoint(path: Path) -> bool:
    """Whether Lightning wrote a checkpoint without zckpt."""
    return os.path.isfile(path) or is_folder(path)


def is_in_the_way(path: Path) -> bool:
    """Whether `path` has what a save would refuse to replace, or a link whose target it would replace."""
    return is_checkpoint(path) or os.path.islink(path)


def save_and_swap(runtime: TorchRuntime, request: SaveRequest, path: str) -> None:
    """Save to a hidden folder, which then takes the place of what is at `path`."""
    team = Team(runtime.communicator(None, None))
    with contextlib.ExitStack() as swap:

        def begin() -> bytes:
            draft = swap.enter_context(outputs.in_place_of_link(path, _CHECKPOINT_FILES))
            return os.fsencode(draft)

        draft = os.fsdecode(team.lead("begin", begin, decision=bytes))
        saves.save(runtime, team.communicator, dataclasses.replace(request, path=draft))
        team.lead("commit", swap.close)
