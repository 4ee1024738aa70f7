"""A JSON note that rides in a foreign file, out of its readers' way, with what that format has no place for."""

import dataclasses
from typing import Literal

import msgspec

from zckpt.convert.state.casting import as_dtype
from zckpt.convert.state.contents import Contents, Stored, TreeDecoder, log
from zckpt.convert.state.inventory import Inventory
from zckpt.format.dtypes import EXTENDED
from zckpt.format.limits import Size
from zckpt.format.values import TAG, Decoder, Node, references

KEY = "zckpt"
FILE = "zckpt.json"
OPENING = '{"version":'


class Envelope(msgspec.Struct, frozen=True, omit_defaults=True):
    version: Literal[1]
    step: Size | None
    metadata: Node
    #: The tree of plain values, in the manifest's encoding. None where the format keeps that itself.
    state: Node = None
    #: The first name of each tied tensor, by its later ones.
    ties: dict[str, str] = {}
    #: The tensors that came from another library than the format's usual one.
    libraries: dict[str, str] = {}
    #: The true dtypes of tensors that are stored as float32.
    widened: dict[str, str] = {}


def is_needed(inventory: Inventory) -> bool:
    """Whether there is more to the state than tensors by name."""
    return inventory.step is not None or inventory.tree != {
        name: {TAG: "tensor", "name": name} for name in inventory.tensors
    }


def seal(inventory: Inventory, usual_library: str, widened: dict[str, str] | None = None) -> str:
    libraries = {name: one.library for name, one in inventory.tensors.items() if one.library != usual_library}
    return _text(
        Envelope(1, inventory.step, inventory.metadata, inventory.tree, inventory.ties(), libraries, widened or {})
    )


def seal_heading(inventory: Inventory) -> str:
    """Just the step and the metadata."""
    return _text(Envelope(1, inventory.step, inventory.metadata))


def _text(envelope: Envelope) -> str:
    return msgspec.json.encode(envelope).decode()


def unseal(text: str | bytes, found: Contents, tensors: dict[str, Stored]) -> tuple[Contents, bool]:
    """`found` with what the note adds, and whether the note's tree took the place of the state."""
    note = msgspec.json.decode(text, type=Envelope)
    found = dataclasses.replace(found, step=note.step, metadata=found.metadata | dict(Decoder().decode(note.metadata)))
    if note.state is None or {node["name"] for node in references(note.state)} != tensors.keys():
        return found, False
    restored = {}
    for name, tensor in tensors.items():
        if note.widened.get(name) in EXTENDED and tensor.dtype == "float32":
            tensor = as_dtype(tensor, note.widened[name])
        restored[name] = dataclasses.replace(tensor, library=note.libraries.get(name, tensor.library))
    for name, first in note.ties.items():
        # A tool may have changed one of the copies, and left the note as it was.
        if _are_equal(restored[name], restored[first]):
            restored[name] = restored[first]
    if not isinstance(state := TreeDecoder(restored.__getitem__).decode(note.state), dict):
        raise ValueError("the state in its note is not a mapping")
    return dataclasses.replace(found, state=state), True


def unflatten(text: str | bytes | None, found: Contents, path: str) -> Contents:
    """For the formats that know only tensors by name."""
    if text is None:
        return found
    contents, fits = unseal(text, found, found.state)
    if not fits:
        log.warning(
            "Tensors were added to or removed from %s after zckpt wrote it. They are converted under flat names, "
            "without the nesting and the plain values that it recorded.",
            path,
        )
    return contents


def _are_equal(first: Stored, second: Stored) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return all(one.tobytes() == other.tobytes() for one, other in zip(first.stream(), second.stream(), strict=True))
