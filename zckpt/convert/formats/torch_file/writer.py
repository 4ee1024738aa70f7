"""Write a file that `torch.load` reads.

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
from zckpt.convert.files.outputs import new_file
from zckpt.convert.formats.torch_file import pickles
from zckpt.convert.request import Request
from zckpt.convert.state import envelope
from zckpt.convert.state.contents import Stored, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.convert.state.ordering import stream_in_order
from zckpt.engine.state.memory_order import strides_of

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


@dataclass(frozen=True)
class _Storage:
    """The elements of a tensor, which lie outside the pickle."""

    tensor: Stored


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)  # the only one that weights_only reads
        #: The number of each tensor's member.
        self.storages: dict[Stored, int] = {}

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Stored):
            return NotImplemented
        offset, requires_grad = 0, False
        hooks: OrderedDict[int, Any] = OrderedDict()
        strides = strides_of(value.shape, value.order)
        fields = (_Storage(value), offset, value.shape, strides, requires_grad, hooks)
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
    """Write one file, in which each tensor has its order, and tied tensors are one."""
    path = request.destination.url
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(pickles.state_to_pickle(inventory))
    records = {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}
    if inventory.step is not None or inventory.metadata:
        records[envelope.FILE] = envelope.encode_step_and_metadata(inventory).encode()
    with new_file(path, request.overwrite) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archives.add_member(archive, file, f"{_ROOT}/{name}", [data])
        for tensor, number in pickler.storages.items():
            archives.add_member(archive, file, f"{_ROOT}/data/{number}", stream_in_order(tensor, request.spool_near))
    with open(path, "rb") as written:
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(written):
            log.warning("%s holds %s, which torch.load reads only with weights_only=False.", path, some(sorted(unsafe)))
