"""The envelope: JSON inside a foreign file, where its readers ignore it, with what that format has no place for.

A conversion back restores the state from it. Another tool may have changed the tensors and kept the envelope, so it is
believed only as far as it still fits them.
"""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import msgspec

from zckpt.convert.state.casting import as_dtype
from zckpt.convert.state.contents import Contents, ContentsDecoder, Stored, log
from zckpt.convert.state.inventory import Inventory
from zckpt.format.dtypes import EXTENDED
from zckpt.format.limits import Shape, Size
from zckpt.format.values import TAG, Decoder, Node, references

#: Its key in a format's own metadata, and its name as a member of a zip.
KEY = "zckpt"
FILE = "zckpt.json"


class Envelope(msgspec.Struct, frozen=True, omit_defaults=True):
    """The members of the JSON. Tensors go by the names that the tree gives them."""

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
    #: The order of the axes in memory, where it is not C order.
    orders: dict[str, Shape] = {}


def is_needed(inventory: Inventory) -> bool:
    """Whether there is more to the state than separate tensors in C order, by name."""
    flat_tree = {name: {TAG: "tensor", "name": name} for name in inventory.tensors}
    has_orders = any(tensor.order for tensor in inventory.tensors.values())
    return inventory.step is not None or inventory.tree != flat_tree or has_orders or bool(inventory.ties)


def encode(inventory: Inventory, usual_library: str, widened: dict[str, str] | None = None) -> str:
    """The envelope of a whole state. `usual_library` is the one that the format's reader gives every tensor."""
    tensors = inventory.tensors
    envelope = Envelope(
        version=1,
        step=inventory.step,
        metadata=inventory.metadata,
        state=inventory.tree,
        ties=inventory.ties,
        libraries={name: tensor.library for name, tensor in tensors.items() if tensor.library != usual_library},
        widened=widened or {},
        orders={name: tensor.order for name, tensor in tensors.items() if tensor.order},
    )
    return msgspec.json.encode(envelope).decode()


def encode_step_and_metadata(inventory: Inventory) -> str:
    """The envelope for a format that keeps all of the state itself."""
    return msgspec.json.encode(Envelope(version=1, step=inventory.step, metadata=inventory.metadata)).decode()


def is_envelope(text: str) -> bool:
    """Tells an envelope from a user's own text under the same key."""
    return text.startswith('{"version":')


def apply(text: str | bytes, found: Contents, held: Mapping[str, object], path: str) -> Contents:
    """`found`, which is what the format itself gives, with what the envelope adds.

    `held` is all that the file holds and the envelope does not: the tensors by name, unless a tool has added more.
    """
    envelope = msgspec.json.decode(text, type=Envelope)
    metadata = found.metadata | dict(Decoder().decode(envelope.metadata))
    found = dataclasses.replace(found, step=envelope.step, metadata=metadata)
    if envelope.state is None:
        return found
    tensors = {name: value for name, value in held.items() if isinstance(value, Stored)}
    has_all_its_own = tensors.keys() == held.keys()
    # A conversion with `drop_ties` stores a tied tensor under its first name alone.
    tensors = {name: tensors[first] for name, first in envelope.ties.items() if first in tensors} | tensors
    expected = {node["name"] for node in references(envelope.state)}
    if not has_all_its_own or expected != tensors.keys():
        log.warning(
            "Tensors were added to or removed from %s after zckpt wrote it. It is read as its own format shows "
            "it, without the nesting and the plain values that zckpt recorded.",
            path,
        )
        return found
    restored = _restore_tensors(envelope, tensors)
    state = ContentsDecoder(restored).decode(envelope.state)
    if not isinstance(state, dict):
        raise ValueError("the state that zckpt recorded in it is not a mapping")
    ties = {restored[name]: restored[first] for name, first in envelope.ties.items()}
    return dataclasses.replace(found, state=state, claimed_ties=ties)


def _restore_tensors(envelope: Envelope, tensors: dict[str, Stored]) -> dict[str, Stored]:
    restored = {}
    for name, tensor in tensors.items():
        if envelope.widened.get(name) in EXTENDED and tensor.dtype == "float32":
            tensor = as_dtype(tensor, envelope.widened[name])
        if name in envelope.orders and sorted(envelope.orders[name]) == list(range(len(tensor.shape))):
            tensor = dataclasses.replace(tensor, order=envelope.orders[name])
        restored[name] = dataclasses.replace(tensor, library=envelope.libraries.get(name, tensor.library))
    for name, first in envelope.ties.items():
        if tensors[name] is tensors[first]:
            restored[name] = restored[first]
    return restored
