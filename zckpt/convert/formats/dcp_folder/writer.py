"""Write a DCP folder, as one rank would: a single data file, in which each slab of a tensor is a chunk."""

import io
import pickle
import re
from typing import Any, BinaryIO

import numpy as np
import torch

from zckpt.convert.files.outputs import FolderKind, durable_file, new_folder
from zckpt.convert.formats.dcp_folder import metadata, nesting
from zckpt.convert.formats.dcp_folder.metadata import Listing, Place, TensorItem
from zckpt.convert.formats.torch_file import pickles
from zckpt.convert.request import Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Stored, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.engine.state.memory_order import strides_of
from zckpt.errors import UnsupportedValueError
from zckpt.plan.boxes import Box, shape_of, volume, whole

_METADATA = ".metadata"
_DATA = "__0_0.distcp"

KIND = FolderKind(re.compile(r"(__\d+)?\.metadata(\.tmp)?|.*\.distcp"), (_METADATA,))


def write(inventory: Inventory, request: Request) -> None:
    """Write DCP's files into a folder, whose other files stay."""
    state = pickles.state_to_pickle(inventory)
    keys: dict[str, nesting.Steps] = {}
    values = {}
    for steps, value in nesting.flatten(state):
        name = ".".join(map(str, steps))
        if name in keys:
            raise UnsupportedValueError(
                f"DCP would name two entries {name!r}, since it joins keys by dots. Choose a subtree (--subtree), or "
                "another format."
            )
        keys[name] = steps
        values[name] = value
    _warn_of_losses(state, inventory)
    with new_folder(request.destination.url, KIND, request.overwrite) as folder:
        with durable_file(f"{folder}/{_DATA}") as file:
            items = _write_items(file, values)
        with durable_file(f"{folder}/{_METADATA}") as file:
            file.write(metadata.encode(Listing(items, keys, envelope.encode(inventory, "torch"))))


def _warn_of_losses(state: dict[Any, Any], inventory: Inventory) -> None:
    """Of what a load takes from the state that it fills, and so cannot get from the folder alone."""
    losses = nesting.losses(state)
    # A fused optimizer goes through a parameter and its moments as they lie in memory.
    moments = [name for name, tensor in inventory.tensors.items() if tensor.order and "state" in inventory.keys[name]]
    for what, names in (
        ("keys that are not text", losses.other_keys),
        ("empty dicts", losses.empty_dicts),
        ("the order of axes in memory, which a fused optimizer needs", moments),
    ):
        if names:
            log.warning(
                "DCP has no place for %s: %s. dcp.load into a state that has them works, as does a conversion back; "
                "dcp_to_torch_save loses them, so convert to='torch' instead of calling it.",
                what,
                some(names),
            )


def _write_items(file: BinaryIO, values: dict[str, Any]) -> dict[str, TensorItem | Place]:
    items: dict[str, TensorItem | Place] = {}
    written: dict[Stored, TensorItem] = {}  # tied names share their chunks
    for name, value in values.items():
        if not isinstance(value, Stored):
            items[name] = _append(file, value)
            continue
        if value not in written:
            boxes = list(value.slabs()) or [whole(value.shape)]  # DCP wants a chunk even of an empty tensor
            chunks = {box: _append(file, _read_box(value, box)) for box in boxes}
            written[value] = TensorItem(value.dtype, value.shape, chunks)
        items[name] = written[value]
    return items


def _read_box(tensor: Stored, box: Box) -> torch.Tensor:
    """A box of the tensor, in the tensor's order."""
    shape = shape_of(box)
    dtype = getattr(torch, tensor.dtype)
    if not volume(box):
        return torch.empty(shape, dtype=dtype)
    values = tensor.read(box)
    if tensor.order:
        values = np.ascontiguousarray(values.transpose(tensor.order))
    elements = torch.from_numpy(values.reshape(-1).view(np.uint8)).view(dtype)
    return elements.as_strided(shape, strides_of(shape, tensor.order))


class _PickleModule:
    """For `torch.save`: reads in the tensors of an item that DCP stores whole, such as a tuple."""

    class Pickler(pickle.Pickler):
        """torch derives its own pickler from this one."""

        def reducer_override(self, value: Any) -> Any:
            """A tensor that is still on disk is pickled as one of torch's."""
            if isinstance(value, Stored):
                return _read_box(value, whole(value.shape)).__reduce_ex__(2)
            return NotImplemented


def _append(file: BinaryIO, value: object) -> Place:
    # Through memory, since torch would turn the OSError of a full disk into a RuntimeError.
    data = io.BytesIO()
    torch.save(value, data, pickle_module=_PickleModule)
    offset = file.tell()
    return Place(_DATA, offset, file.write(data.getbuffer()))
