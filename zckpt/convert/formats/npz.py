"""numpy's npz: a zip of .npy files."""

import contextlib
import functools
import io
import itertools
import math
import os
import tempfile
import threading
import weakref
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from zckpt.convert.files import archives
from zckpt.convert.files.inputs import Deferred, FileBuffer, InputFile, Window, interpreting, row_major
from zckpt.convert.files.outputs import new_file
from zckpt.convert.request import Request
from zckpt.convert.state import envelope
from zckpt.convert.state.casting import as_dtype
from zckpt.convert.state.contents import Contents, Refused, Stored, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.engine.ranks.team import as_checkpoint_error
from zckpt.engine.state.buffers import WINDOW, Buffer
from zckpt.errors import CheckpointError, UnsupportedValueError
from zckpt.format.dtypes import CORE, EXTENDED, Array
from zckpt.plan.boxes import Box

_KIND = "an npz file"
_MAX_COMMENT_BYTES = 0xFFFF
_COMMENT_MARK = f"{envelope.KEY}:".encode()


def read(file: InputFile, request: Request) -> Contents:
    with interpreting(file.path, _KIND):
        reader = _Reader(file, request)
        archive, state = reader.archive, {}
        note = archive.comment.removeprefix(_COMMENT_MARK) if archive.comment.startswith(_COMMENT_MARK) else None
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in state:
                raise ValueError(f"it holds {name!r} twice")
            if member.filename == envelope.FILE:
                note = archive.read(member)
            elif member.filename != name:
                state[name] = reader.array(name, member)
            elif not member.is_dir():
                state[name] = archive.read(member)  # as np.load gives it
        if plain := [name for name, value in state.items() if not isinstance(value, Stored | Refused)]:
            log.warning("These hold no numbers, and become plain values: %s.", some(plain))
        return envelope.unflatten(note, Contents(state), file.path)


class _Reader:
    def __init__(self, file: InputFile, request: Request) -> None:
        self._file, self._request = file, request
        self._window = file.window(0, file.size)
        self.archive = zipfile.ZipFile(self._window)
        self._lock = threading.Lock()

    def array(self, name: str, member: zipfile.ZipInfo) -> Any:
        with self.archive.open(member) as stream:
            is_short = npy.read_magic(stream) == (1, 0)
            shape, is_fortran, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(stream)
            start = stream.tell()
        if not dtype.hasobject and member.file_size != start + math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{name!r} is {dtype}{list(shape)}, but has {member.file_size - start:,} bytes")
        if dtype.name in CORE:
            strides = row_major(shape[::-1])[::-1] if is_fortran else None
            buffer = Deferred(functools.partial(self._buffer, member, start, shape, dtype, strides))
            return Stored(dtype.name, shape, buffer, "numpy")
        if dtype.kind in "SU" or (dtype.kind == "O" and self._request.trust_pickle):
            with self.archive.open(member) as stream:
                return npy.read_array(stream, allow_pickle=dtype.kind == "O").tolist()
        if dtype.kind == "O":
            return Refused(
                CheckpointError(
                    f"{name!r} in {self._file.path} is a pickle, and reading it can run any code. If you trust the "
                    "file, pass trust_pickle=True (--trust-pickle)."
                )
            )
        return Refused(
            UnsupportedValueError(
                f"{name!r} in {self._file.path} has the dtype {dtype}, which zckpt lacks. If it was bfloat16 or "
                "float8, np.savez did not record which: save it as float32."
            )
        )

    def _buffer(self, member: zipfile.ZipInfo, start: int, shape: Any, dtype: np.dtype[Any], strides: Any) -> Buffer:
        if archives.is_stored(member):
            with interpreting(self._file.path, _KIND):
                archives.check_crc(self._window, member)
                data = archives.member_window(self._window, member)
        else:
            data = self._inflate(member)
        with interpreting(self._file.path, _KIND):
            buffer = FileBuffer(data.part(start, member.file_size - start), shape, dtype.itemsize, strides)
        return buffer if dtype.isnative else _Swapped(buffer, dtype)

    @functools.cached_property
    def _spool(self) -> IO[bytes]:
        """On the target's disk, since the usual place for temporary files may be memory."""
        destination = self._request.destination
        spool = tempfile.TemporaryFile(dir=None if destination.remote else os.path.dirname(destination.url))  # noqa: SIM115
        weakref.finalize(self, spool.close)
        return spool

    def _inflate(self, member: zipfile.ZipInfo) -> Window:
        """A compressed member can only be read from its start, and writers read in any order."""
        with self._lock, interpreting(self._file.path, _KIND), self.archive.open(member) as stream:
            start = self._append(b"")
            while piece := stream.read(WINDOW):
                self._append(piece)
            return Window(lambda: contextlib.nullcontext(self._spool.fileno()), start, self._append(b"") - start)

    def _append(self, piece: bytes) -> int:
        try:
            self._spool.write(piece)
            self._spool.flush()
        except OSError as error:
            raise as_checkpoint_error(error, f"inflate {self._file.path}") from error
        return self._spool.tell()


class _Swapped(Buffer):
    def __init__(self, inner: Buffer, dtype: np.dtype[Any]) -> None:
        self._inner, self._dtype = inner, dtype

    def read(self, box: Box, out: Array) -> None:
        self._inner.read(box, out)
        out.view(self._dtype).byteswap(inplace=True)


def write(inventory: Inventory, request: Request) -> None:
    for name in inventory.tensors:
        if "\0" in name or name.endswith(".npy") and name[:-4] in inventory.tensors or len(name.encode()) > 60_000:  # noqa: RUF021
            raise UnsupportedValueError(f"np.load would not find a tensor named {name!r:.200}. Use another format.")
    # numpy would record these types as "void". float32 holds every one of their values.
    widened = {name: tensor.dtype for name, tensor in inventory.tensors.items() if tensor.dtype in EXTENDED}
    if widened:
        log.warning("npz has no %s, so float32 holds the same values.", " or ".join(sorted(set(widened.values()))))
    with new_file(request.destination.url, request.overwrite) as file, zipfile.ZipFile(file, "w") as archive:
        for name, tensor in inventory.tensors.items():
            stored = as_dtype(tensor, "float32") if name in widened else tensor
            header = io.BytesIO()
            fields = {"descr": np.dtype(stored.dtype).str, "fortran_order": False, "shape": stored.shape}
            npy.write_array_header_1_0(header, fields)
            archives.add_member(archive, file, f"{name}.npy", itertools.chain([header.getvalue()], stored.stream()))
        if widened or inventory.metadata or envelope.is_needed(inventory):
            note = envelope.seal(inventory, "numpy", widened).encode()
            # np.load lists a member among the arrays, but a comment has little room.
            if len(_COMMENT_MARK + note) <= _MAX_COMMENT_BYTES:
                archive.comment = _COMMENT_MARK + note
            else:
                archives.add_member(archive, file, envelope.FILE, [note])
