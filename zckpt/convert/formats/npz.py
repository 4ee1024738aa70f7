"""numpy's npz: a zip of .npy files, each a header and an array's bytes, in C order or in Fortran order."""

import io
import itertools
import math
import zipfile
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from zckpt.convert.files import archives
from zckpt.convert.files.archives import Archive
from zckpt.convert.files.inputs import InputFile, interpreting
from zckpt.convert.files.members import MemberArray, Origin, ZipMember
from zckpt.convert.files.outputs import new_file
from zckpt.convert.files.spool import Spool
from zckpt.convert.request import ReadOptions, Request
from zckpt.convert.state import envelope
from zckpt.convert.state.casting import as_dtype
from zckpt.convert.state.contents import Contents, Refused, Stored, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.convert.state.ordering import stream_in_order
from zckpt.engine.state.memory_order import order_of, strides_of
from zckpt.errors import CheckpointError, UnsupportedValueError
from zckpt.format.dtypes import CORE, EXTENDED, FLOAT4_PAIRS
from zckpt.plan.boxes import Index
from zckpt.threads import run_all, thread_count

_KIND = "an npz file"
_MAX_COMMENT_BYTES = 0xFFFF
_MAX_NAME_BYTES = 60_000
_COMMENT_MARK = f"{envelope.KEY}:".encode()


def read(file: InputFile, options: ReadOptions) -> Contents:
    """The members by name, as `np.load` gives them. Of numeric arrays only the headers are read now."""
    with interpreting(file.path, _KIND):
        archive = Archive(file.whole())
        arrays = _ArrayReader(file.path, archive, options)
        arrays.read_headers()
        envelope_text = _envelope_in_comment(archive, file.path)
        state: dict[str, object] = {}
        for member in archive.members:
            name = member.filename.removesuffix(".npy")
            if name in state:
                raise ValueError(f"it holds {name!r} twice")
            if member.filename == envelope.FILE:
                envelope_text = archive.read(member)
            elif member.filename.endswith(".npy"):
                state[name] = arrays.read(name, member)
            elif member.file_size or not member.is_dir():
                state[name] = archive.read(member)
        plain = [name for name, value in state.items() if not isinstance(value, Stored | Refused)]
        if plain and options.converting:
            log.warning("These hold no numbers, and become plain values: %s.", some(plain))
        if envelope_text is None:
            return Contents(state)
        return envelope.apply(envelope_text, Contents(state), state, file.path)


def _envelope_in_comment(archive: Archive, path: str) -> bytes | None:
    if archive.comment.startswith(_COMMENT_MARK):
        return archive.comment.removeprefix(_COMMENT_MARK)
    if archive.comment or archive.has_trailing_bytes():
        log.warning(
            "%s has a comment or other bytes after its arrays, which are left out. If zckpt wrote the file, they "
            "held its nesting and its plain values, and are damaged.",
            path,
        )
    return None


class _Header(NamedTuple):
    shape: Index
    #: In elements.
    strides: Index
    dtype: np.dtype[Any]
    #: Where the elements begin in the member.
    data_start: int


class _ArrayReader:
    def __init__(self, path: str, archive: Archive, options: ReadOptions) -> None:
        self._path = path
        self._archive = archive
        self._trusted = options.trust_pickle
        self._spool = Spool(options.spool_near)
        self._origin = Origin(path, _KIND, tests_all=options.converting)
        self._headers: dict[zipfile.ZipInfo, _Header] = {}

    def read_headers(self) -> None:
        """Each lies at the start of its member, so an object store is asked for several at once."""
        threads = thread_count(remote=True) if self._archive.remote else 1
        run_all(self._read_header, self._archive.members, threads)

    def read(self, name: str, member: zipfile.ZipInfo) -> object:
        """A tensor for an array of numbers, and lists for one of text or of objects."""
        header = self._headers[member]
        dtype = header.dtype
        data_bytes = member.file_size - header.data_start
        if not dtype.hasobject and data_bytes != math.prod(header.shape) * dtype.itemsize:
            raise ValueError(f"{name!r} is {dtype}{list(header.shape)}, but has {data_bytes:,} bytes")
        if dtype.name in CORE:
            return self._tensor(member, header)
        is_pickle = dtype.kind == "O"
        if is_pickle and not self._trusted:
            return Refused(
                CheckpointError(
                    f"{name!r} in {self._path} is a pickle, and reading it can run any code. If you trust the "
                    "file, pass trust_pickle=True (--trust-pickle)."
                )
            )
        if is_pickle or dtype.kind in "SU":
            with self._archive.open(member) as stream:
                return npy.read_array(stream, allow_pickle=is_pickle).tolist()
        return Refused(
            UnsupportedValueError(
                f"{name!r} in {self._path} has the dtype {dtype}, which zckpt lacks. If it was bfloat16 or "
                "float8, np.savez did not record which: save it as float32."
            )
        )

    def _read_header(self, member: zipfile.ZipInfo) -> None:
        self._archive.check_directory([member])
        if not member.filename.endswith(".npy"):
            return
        with self._archive.peek(member) as stream:
            if npy.read_magic(stream) == (1, 0):
                shape, is_fortran, dtype = npy.read_array_header_1_0(stream)
            else:
                shape, is_fortran, dtype = npy.read_array_header_2_0(stream)
            order = _fortran_order(shape) if is_fortran else ()
            self._headers[member] = _Header(shape, strides_of(shape, order), dtype, stream.tell())

    def _tensor(self, entry: zipfile.ZipInfo, header: _Header) -> Stored:
        member = ZipMember(self._origin, self._archive, entry, self._spool)
        dtype, shape, strides = header.dtype.name, header.shape, header.strides
        array = MemberArray(member, header.data_start, dtype, shape, strides, not header.dtype.isnative)
        return Stored(dtype, shape, array, "numpy", order_of(shape, strides), check=array.check)


def _fortran_order(shape: Index) -> Index:
    return tuple(reversed(range(len(shape))))


def write(inventory: Inventory, request: Request) -> None:
    """Write a file without compression, as `np.savez` does."""
    _check_storable(inventory.tensors)
    # numpy would record these types as "void". float32 holds every one of their values.
    widened = {name: tensor.dtype for name, tensor in inventory.tensors.items() if tensor.dtype in EXTENDED}
    if widened:
        log.warning("npz has no %s, so float32 holds the same values.", " or ".join(sorted(set(widened.values()))))
    with new_file(request.destination.url, request.overwrite) as file, zipfile.ZipFile(file, "w") as archive:
        for name, tensor in inventory.tensors.items():
            written = as_dtype(tensor, "float32") if name in widened else tensor
            archives.add_member(archive, file, f"{name}.npy", _npy_pieces(written, request.spool_near))
        if widened or inventory.metadata or envelope.is_needed(inventory):
            text = envelope.encode(inventory, "numpy", widened).encode()
            # np.load lists a member among the arrays, but a comment has little room.
            if len(_COMMENT_MARK + text) <= _MAX_COMMENT_BYTES:
                archive.comment = _COMMENT_MARK + text
            else:
                archives.add_member(archive, file, envelope.FILE, [text])


def _check_storable(tensors: dict[str, Stored]) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype == FLOAT4_PAIRS:
            raise UnsupportedValueError(f"npz cannot hold {name!r:.200}, a {FLOAT4_PAIRS} tensor. Use another format.")
        # np.load looks for a member of exactly the given name first, and only then adds ".npy".
        is_shadowed = name.endswith(".npy") and name.removesuffix(".npy") in tensors
        if is_shadowed or "\0" in name or len(name.encode()) > _MAX_NAME_BYTES:
            raise UnsupportedValueError(f"np.load would not find a tensor named {name!r:.200}. Use another format.")


def _npy_pieces(tensor: Stored, spool_near: str | None) -> Iterable[bytes | memoryview]:
    """The bytes of one member. A tensor whose order is not Fortran's is written in C order."""
    # Where an axis of one element stands makes no difference in memory.
    long_axes = [axis for axis in tensor.order if tensor.shape[axis] > 1]
    is_fortran = len(long_axes) > 1 and long_axes == sorted(long_axes, reverse=True)
    header = io.BytesIO()
    fields = {"descr": np.dtype(tensor.dtype).str, "fortran_order": is_fortran, "shape": tensor.shape}
    npy.write_array_header_1_0(header, fields)
    elements = stream_in_order(tensor, spool_near) if is_fortran else tensor.stream()
    return itertools.chain([header.getvalue()], elements)
