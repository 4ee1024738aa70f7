"""The readers that must agree on every checkpoint. To compare another, add it to READERS."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import tensorstore
import zarr

import zckpt
from spec import reader


@dataclass(frozen=True)
class Reader:
    name: str
    #: Takes the checkpoint's folder, a tensor's name and a tuple of slices.
    read: Callable
    packed: bool = True
    compressed: bool = True
    #: False for a reader that looks a tensor up by its name, and so takes only the names that Zarr allows.
    any_name: bool = True

    def can_read(self, packed=False, compression=None):
        return (self.packed or not packed) and (self.compressed or not compression)


def folder_of(path, name):
    """As someone without zckpt finds it."""
    return path / json.loads((path / "manifest.json").read_bytes())["tensors"][name]["path"]


def through_references(references):
    zckpt.register_zarr_dtypes()
    return zarr.open_group("reference://arrays", mode="r", storage_options={"fo": references})


def _load(path, name, index):
    state = {}
    zckpt.load(path, state, reshard=True)
    return dict(_leaves(state))[name][index]


def _leaves(tree, above=()):
    for key, value in tree.items():
        keys = (*above, str(key))
        yield from _leaves(value, keys) if isinstance(value, dict) else [("/".join(keys), value)]


def _stock_zarr(path, name, index):
    zckpt.register_zarr_dtypes()
    return zarr.open_group(path, mode="r")[folder_of(path, name).relative_to(path).as_posix()][index]


def _tensorstore(path, name, index):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder_of(path, name))}}
    return tensorstore.open(spec, read=True).result()[index].read().result()


def _kerchunk(path, name, index):
    return through_references(zckpt.open(path).references())[name][index]


READERS = [
    Reader("zckpt.open", lambda path, name, index: zckpt.open(path)[name][index]),
    Reader("zckpt.load", _load),
    Reader("spec/reader.py", lambda path, name, index: reader.read(path, name)[index], compressed=False),
    Reader("zarr", _stock_zarr, packed=False),
    Reader("tensorstore", _tensorstore, packed=False),
    Reader("Checkpoint.zarr", lambda path, name, index: zckpt.open(path).zarr()[name][index], any_name=False),
    Reader("kerchunk", _kerchunk, any_name=False),
]
