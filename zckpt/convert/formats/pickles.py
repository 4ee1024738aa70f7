"""The pickles inside torch's two formats: reading them restricted, and the values that go into them."""

import pickle
import re
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from zckpt.api import current_runtime
from zckpt.convert.files import archives
from zckpt.convert.files.inputs import Window
from zckpt.convert.state.contents import Contents, TreeDecoder, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.errors import CheckpointError
from zckpt.format.registry import BY_NAME, is_built_in


def untrusted(place: str, needed: str | None) -> CheckpointError:
    what = f"needs {needed!r:.200}, which restricted reading does not allow" if needed else "restricted reading refuses"
    return CheckpointError(
        f"{place} holds a pickle that {what}. If it is whole and you trust its author, pass trust_pickle=True "
        "(--trust-pickle), which runs any code that it names."
    )


def load(file: Any, place: str, *, trusted: bool, device: str = "cpu", mmap: bool = False) -> Any:
    """`torch.load`. `place` names the file in errors."""
    try:
        return torch.load(file, map_location=device, weights_only=not trusted, mmap=mmap)
    except pickle.UnpicklingError as error:
        if trusted:
            raise
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise untrusted(place, found[1] if found else None) from error


def checked_members(window: Window) -> list[zipfile.ZipInfo]:
    """The members of a file from `torch.save`, with the checksums that `torch.load` ignores checked."""
    with zipfile.ZipFile(window) as archive:
        members = archive.infolist()
        # torch.serialization.set_crc32_options(False) leaves the same filler in place of each.
        if len({member.CRC for member in members if member.file_size}) == 1:
            return members
        for member in members:
            if archives.is_stored(member):
                archives.check_crc(window, member)
                continue
            with archive.open(member) as stream:
                while stream.read(1 << 20):
                    pass
    return members


def contents_of(state: dict[Any, Any]) -> Contents:
    """For a state that may hold torch's tensors and types."""
    return Contents(state, describe=current_runtime().adapter(1).tensor)


def values_of(inventory: Inventory, tensor_named: Callable[[str], Any]) -> dict[Any, Any]:
    """The state, ready to be pickled."""
    current_runtime()  # registers torch's value types
    builder = _Builder(tensor_named)
    state: dict[Any, Any] = builder.decode(inventory.tree)
    if builder.plain:
        log.warning("Objects of %s are written as the plain values that they were saved as.", some(builder.plain))
    return state


class _Builder(TreeDecoder):
    def __init__(self, tensor_named: Callable[[str], Any]) -> None:
        super().__init__(tensor_named)
        self.plain: dict[str, None] = {}

    def object(self, name: str, value: Any) -> Any:
        # A user's own hook could not work on tensors that are still on disk.
        if name not in BY_NAME or not is_built_in(name):
            self.plain[name] = None
            return value
        try:
            return BY_NAME[name].decode(value)
        except Exception as error:
            raise CheckpointError(f"Cannot rebuild a {name}: {error!r:.200}. Choose a subtree without it.") from error
