"""The format of `torch.save` since torch 1.6: a zip with one pickle, and a member for each storage.

torch calls the members records, and puts them all into one folder of any name.
"""

import io
import zlib
from typing import Any

from zckpt.convert.files import archives
from zckpt.convert.files.archives import Archive
from zckpt.convert.files.members import Origin, ZipMember
from zckpt.convert.files.spool import Spool
from zckpt.convert.formats.torch_file import tensors
from zckpt.convert.formats.torch_file.stand_ins import StandIns
from zckpt.convert.formats.torch_file.unpickler import Unpickler
from zckpt.errors import UsageError

_STORAGES = "data/"


class Records:
    """The records of one file. Only its directory is read now."""

    def __init__(self, archive: Archive, origin: Origin, spool_near: str | None) -> None:
        self._archive = archive
        self._origin = origin
        self._spool = Spool(spool_near)
        self.entries = {entry.filename.partition("/")[2]: entry for entry in archive.members}
        if len(self.entries) < len(archive.members):
            raise ValueError("it has two members of one name")
        # torch.serialization.set_crc32_options(False) leaves the same filler in place of each.
        self._has_crcs = len({entry.CRC for entry in archive.members if entry.file_size}) != 1
        self._storages: dict[tuple[str, object], tensors.Storage] = {}
        self._is_big_endian = False

    def read(self, name: str) -> bytes:
        """A record that is no storage, tested against its checksum."""
        if name not in self.entries:
            raise ValueError(f"it has no member {name!r}")
        entry = self.entries[name]
        if not archives.is_stored(entry):
            return self._archive.read(entry)
        data = self._archive.window_of(entry).readall()
        if self._has_crcs:
            archives.require_crc(entry, zlib.crc32(data))
        return data

    def load(self, *, trusted: bool, stand_ins: StandIns | None) -> Any:
        """The state. No storage is read, unless the pickle gives one to real code."""
        path = self._origin.path
        if "constants.pkl" in self.entries:
            raise UsageError(f"{path} is a TorchScript program. Load it, and save its state_dict().")
        self._archive.check_directory(entry for name, entry in self.entries.items() if not name.startswith(_STORAGES))
        self._is_big_endian = self._byte_order() == b"big"
        pickled = io.BytesIO(self.read("data.pkl"))
        return Unpickler(pickled, path, self._find_storage, trusted=trusted, stand_ins=stand_ins).load()

    def _byte_order(self) -> bytes:
        if "byteorder" not in self.entries:
            return b"little"
        order = self.read("byteorder")
        if order not in (b"little", b"big"):
            raise ValueError(f"its byte order is {order!r:.40}")
        return order

    def _find_storage(self, storage_type: object, key: str, location: str, count: int) -> tensors.Storage:
        dtype = tensors.dtype_of(storage_type)
        name = f"{_STORAGES}{key}"
        if name not in self.entries:
            raise ValueError(f"it has no member {name!r}")
        entry = self.entries[name]
        if entry.file_size != count * dtype.itemsize:
            raise ValueError(f"its member {name!r} has {entry.file_size:,} bytes, and should have {count} of {dtype}")
        if (key, dtype) not in self._storages:
            member = ZipMember(self._origin, self._archive, entry, self._spool, has_crc=self._has_crcs)
            self._storages[key, dtype] = tensors.Storage(member, dtype, is_big_endian=self._is_big_endian)
        return self._storages[key, dtype]
