"""A file from `torch.save`: a zip with one pickle, and a member for each tensor's storage.

`torch.save` wants all tensors in memory, so the zip is written here, with the private names that torch's own files use.
"""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch

from zckpt.convert.files import archives
from zckpt.convert.files.inputs import InputFile, interpreting, row_major
from zckpt.convert.files.outputs import new_file
from zckpt.convert.formats import pickles
from zckpt.convert.request import Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Contents, Stored, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.errors import UsageError

_ROOT = "archive"
# Types that are younger than these have untyped storage, which torch reads from 2.1 on.
_STORAGES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "bfloat16": "BFloat16Storage",
    "float16": "HalfStorage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}


def read(file: InputFile, request: Request) -> Contents:
    with interpreting(file.path, "a file from torch.save"):
        window = file.window(0, file.size)
        members = pickles.checked_members(window) if file.head.startswith(archives.MAGIC) else []
        by_name = {member.filename.partition("/")[2]: member for member in members}
        if "constants.pkl" in by_name:
            raise UsageError(f"{file.path} is a TorchScript program. Load it, and save its state_dict().")
        # torch would map a compressed member as if it were not.
        can_map = bool(members) and all(map(archives.is_stored, members))
        # By name, torch.load would take any file that ends in .safetensors for one.
        with open(file.path, "rb") as stream:
            by_path = can_map and not file.path.endswith(".safetensors")
            state = pickles.load(
                file.path if by_path else stream, file.path, trusted=request.trust_pickle, mmap=by_path
            )
        if isinstance(state, torch.nn.Module):
            log.warning("%s holds a whole module. Its state_dict() is converted.", file.path)
            state = state.state_dict()
        if not isinstance(state, dict):
            log.warning("%s holds a %s, which gets the name 'value'.", file.path, type(state).__name__)
            state = {"value": state}
        contents = pickles.contents_of(state)
        if envelope.FILE not in by_name:
            return contents
        return envelope.unseal(zipfile.ZipFile(window).read(by_name[envelope.FILE]), contents, {})[0]


@dataclass(frozen=True)
class _Storage:
    tensor: Stored


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)  # the only one that weights_only reads
        #: The number of each tensor's member.
        self.storages: dict[Stored, int] = {}

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Stored):
            return NotImplemented
        hooks: OrderedDict[int, Any] = OrderedDict()
        fields = (_Storage(value), 0, value.shape, row_major(value.shape), False, hooks)
        if value.dtype in _STORAGES:
            return torch._utils._rebuild_tensor_v2, fields
        return torch._utils._rebuild_tensor_v3, (*fields, getattr(torch, value.dtype))

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        tensor = value.tensor
        key = str(self.storages.setdefault(tensor, len(self.storages)))
        if tensor.dtype in _STORAGES:
            return "storage", getattr(torch, _STORAGES[tensor.dtype]), key, "cpu", math.prod(tensor.shape)
        return "storage", torch.UntypedStorage, key, "cpu", tensor.nbytes


def write(inventory: Inventory, request: Request) -> None:
    path = request.destination.url
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.dump(pickles.values_of(inventory, inventory.tensors.__getitem__))
    records = {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}
    if inventory.step is not None or inventory.metadata:
        records[envelope.FILE] = envelope.seal_heading(inventory).encode()
    with new_file(path, request.overwrite) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archives.add_member(archive, file, f"{_ROOT}/{name}", [data])
        for tensor, number in pickler.storages.items():
            archives.add_member(archive, file, f"{_ROOT}/data/{number}", tensor.stream())
    with open(path, "rb") as written:
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(written):
            log.warning("%s holds %s, which torch.load reads only with weights_only=False.", path, some(sorted(unsafe)))
