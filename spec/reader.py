"""A reader of the zckpt format, version 1.x. It needs only numpy, so you can copy this file into your own project.

    weight = read("step_00001000", "model/wte.weight")

It reads whole tensors from plain and packed checkpoints, and follows reading.md step by step. For compressed ones it
also needs numcodecs.
"""

import collections
import contextlib
import errno
import hashlib
import importlib.util
import json
import math
import os
import re
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_INTEGER, MAX_RANKS, MAX_CHUNKS, MAX_MANIFEST_BYTES, MAX_PART_BYTES = 2**53 - 1, 2**20, 2**24, 2**28, 2**30
MAX_COMPRESSED_CHUNK_BYTES, BEST_RATIO = 2**28, 2**15
NUMPY_DTYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
NUMPY_DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOAT8_DTYPES = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
#: What each dtype is read as. Those that numpy lacks are read as their bits.
STORED_AS = {name: name for name in NUMPY_DTYPES} | {"bfloat16": "uint16"} | dict.fromkeys(FLOAT8_DTYPES, "uint8")


class CheckpointError(Exception):
    """`kind` is "not_found", "unsupported" or "corrupt"."""

    def __init__(self, message: str, kind: str = "corrupt") -> None:
        super().__init__(message)
        self.kind = kind


class _Chunk(NamedTuple):
    place: tuple[int, ...]
    file: Path
    offset: int
    length: int
    entry: dict[str, Any]


class _Tensor(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    edges: tuple[int, ...]
    chunks: list[_Chunk]


def read(path: str | os.PathLike[str], name: str) -> NDArray[Any]:
    """The tensor `name` of the checkpoint in the folder `path`, with every byte checked against its SHA-256.

    bfloat16 and float8 come back as ml_dtypes' types if that package has them, and otherwise as float32, which holds
    all their values exactly. Raises CheckpointError, or OSError where the system fails to read a file that is there.
    """
    folder = Path(os.path.realpath(path))
    manifest = _open(folder)
    if name not in _get(manifest, "tensors", dict):
        raise CheckpointError(f"{folder} has no tensor {name!r}. See 'tensors' in manifest.json.", "not_found")
    record = manifest["tensors"][name]
    dtype, shape, edges, chunks = _find_tensor(folder, manifest, name)

    array = np.empty(shape, dtype)  # Only now: the files have been seen to hold this much.
    for chunk in chunks:
        raw = b"".join(_read_blocks(manifest, chunk))
        if manifest["compression"]:
            raw = _inflate(chunk.file, raw, math.prod(edges) * dtype.itemsize)
        box: list[Any] = [slice(c * edge, (c + 1) * edge) for c, edge in zip(chunk.place, edges, strict=True)]
        share = array[(*box, ...)]  # numpy clips the box to the tensor, which leaves out the padding.
        share[...] = np.frombuffer(raw, dtype).reshape(edges)[tuple(map(slice, share.shape))]
    return array if record["dtype"] in NUMPY_DTYPES else _from_bits(array, record["dtype"])


def _open(folder: Path) -> dict[str, Any]:
    """The manifest, with its seal, its version and the members that all tensors share checked."""
    file, size = _locate(folder, "", "manifest.json", if_missing="not_found")
    _check(size <= MAX_MANIFEST_BYTES, f"{file} is too large")
    data = file.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    seal = hashlib.sha256(data[84:]).hexdigest().encode()
    _check(data.startswith(b'{"manifest_sha256":"' + seal + b'",'), f"{file} does not match its seal")
    manifest: dict[str, Any] = _parse(file, data)
    version = _get(manifest, "format_version", str)
    _check(re.fullmatch(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})", version), "'format_version' is malformed")
    if not version.startswith("1."):
        raise CheckpointError(f"{folder} has format version {version}. This reads 1.x only.", "unsupported")
    if features := _get(manifest, "required_features", list):
        _check(all(type(feature) is str for feature in features), "'required_features' is malformed")
        raise CheckpointError(f"{folder} needs the features {features}. Use a newer reader.", "unsupported")
    if manifest.get("root") != "":
        _path(manifest, "root", "")
    _check(_size(manifest, "block_size") in range(16, 2**22 + 1, 16), "'block_size' is out of range")
    _get(manifest, "packed", bool)
    _check(manifest.get("compression", "") in (None, "zstd", "lz4"), "'compression' is missing or unknown")
    if manifest["compression"] and not importlib.util.find_spec("numcodecs"):
        message = f"{folder} is compressed with {manifest['compression']}. Install numcodecs."
        raise CheckpointError(message, "unsupported")
    return manifest


def _find_tensor(folder: Path, manifest: dict[str, Any], name: str) -> _Tensor:
    """A tensor's checked record, and its chunks."""
    record = manifest["tensors"][name]
    _check(_get(record, "dtype", str) in STORED_AS, f"{name!r} has an unknown dtype")
    dtype = np.dtype(STORED_AS[record["dtype"]]).newbyteorder("<")
    shape, edges = _shape(record, "shape"), _shape(record, "chunks")
    _check(math.prod(max(size, 1) for size in shape) * dtype.itemsize <= MAX_INTEGER, f"{name!r} is too large")
    fits = len(edges) == len(shape) and all(0 < edge <= max(n, 1) for edge, n in zip(edges, shape, strict=True))
    _check(fits, f"the chunks of {name!r} do not fit its shape")
    grid = [-(-size // edge) for size, edge in zip(shape, edges, strict=True)]
    raw_bytes = math.prod(edges) * dtype.itemsize
    return _Tensor(dtype, shape, edges, list(_find_chunks(folder, manifest, record, grid, raw_bytes)))


def _find_chunks(folder: Path, manifest: dict[str, Any], record: Any, grid: list[int], raw: int) -> Iterator[_Chunk]:
    """Where each chunk of a tensor lies. `raw` is the number of raw bytes in one."""
    path, parts = _path(record, "path", "arrays/"), _part_records(manifest)
    entries: dict[int, dict[tuple[int, ...], Any]] = {}
    taken = collections.Counter[Path]()
    for position, rank in enumerate(_writers(manifest, record, math.prod(grid))):
        place = tuple(position // math.prod(grid[axis + 1 :]) % grid[axis] for axis in range(len(grid)))
        if rank not in entries:
            _check(rank in parts, f"rank {rank} wrote a chunk of {path}, but has no part record")
            entries[rank] = _read_entries(folder, manifest["root"], parts[rank], path)
        _check(place in entries[rank], f"the part of rank {rank} lacks chunk {list(place)} of {path}")
        entry = entries[rank][place]
        key, offset = _path(entry, "file", "packs/" if manifest["packed"] else "arrays/"), _size(entry, "offset")
        own_file = ".".join([f"{path}/c", *map(str, place)])
        _check(manifest["packed"] or (key, offset) == (own_file, 0), f"the entry of {own_file} points elsewhere")
        length = _size(entry, "length")
        is_possible = length == raw
        if manifest["compression"]:
            is_possible = raw <= MAX_COMPRESSED_CHUNK_BYTES and max(16, raw // BEST_RATIO) <= length <= raw + 16
        _check(is_possible, f"chunk {list(place)} of {path} has the wrong length")
        file, size = _locate(folder, manifest["root"], key)
        taken[file] += length  # Overlapping chunks would let a small pack stand for a huge tensor.
        _check(offset + length <= size and (not manifest["packed"] or taken[file] <= size), f"{file} is too short")
        yield _Chunk(place, file, offset, length, entry)


def _read_blocks(manifest: dict[str, Any], chunk: _Chunk) -> list[memoryview]:
    """A chunk's stored bytes, block by block, with each block's SHA-256 checked."""
    with chunk.file.open("rb") as stream:
        stream.seek(chunk.offset)
        stored = memoryview(stream.read(chunk.length))
    size = chunk.length if manifest["compression"] else manifest["block_size"]
    blocks = [stored[at : at + size] for at in range(0, len(stored), size)]
    digests = [hashlib.sha256(block).hexdigest() for block in blocks]
    is_right = len(stored) == chunk.length and digests == _get(chunk.entry, "sha256", list)
    _check(is_right, f"{chunk.file} does not match its SHA-256")
    return blocks


def _inflate(file: Path, frame: bytes, raw: int) -> bytes:
    """The `raw` bytes in a Blosc frame. The library trusts the sizes in the header, so they are checked first."""
    _check(struct.unpack_from("<4xI4xI", frame) == (raw, len(frame)), f"a frame in {file} has the wrong sizes")
    try:
        return bytes(importlib.import_module("numcodecs.blosc").decompress(frame))
    except RuntimeError as error:
        raise CheckpointError(f"The checkpoint is corrupt: a frame in {file} does not inflate ({error}).") from error


def _writers(manifest: dict[str, Any], record: Any, chunks: int) -> Iterator[int]:
    """The rank that wrote each chunk, in C order."""
    _check(chunks <= MAX_CHUNKS, f"{record['path']} has too many chunks")
    _check(_size(record, "writers") < len(_get(manifest, "writers", list)), "'writers' is out of range")
    runs = manifest["writers"][record["writers"]]
    _check(_count_ranks(runs, MAX_RANKS) == chunks, f"{record['path']} has not one writer for each chunk")
    return (first + step * (at // repeat) for first, step, count, repeat in runs for at in range(count * repeat))


def _count_ranks(runs: Any, bound: int) -> int:
    """The number of items in a rank list, all of which must be below `bound`. Nothing is expanded."""
    _check(type(runs) is list and all(_is_integers(run) and len(run) == 4 for run in runs), "a rank list is malformed")
    for first, step, count, repeat in runs:
        inside = all(0 <= rank < bound for rank in (first, first + step * (count - 1)))
        _check(inside and count > 0 and repeat > 0 and abs(step) <= MAX_RANKS, "a rank list is out of range")
    return sum(count * repeat for _, _, count, repeat in runs)


def _part_records(manifest: dict[str, Any]) -> dict[int, Any]:
    records = {_size(record, "rank"): record for record in _get(manifest, "parts", list)}
    _check(len(records) == len(manifest["parts"]), "a rank has two part records")
    return records


def _read_part(folder: Path, root: str, record: Any) -> Any:
    file, size = _locate(folder, root, f"index/{record['rank']:05d}.json")
    _check(size == _size(record, "size") <= MAX_PART_BYTES, f"{file} has the wrong size")
    data = file.read_bytes()
    _check(hashlib.sha256(data).hexdigest() == record.get("sha256"), f"{file} does not match its SHA-256")
    return _parse(file, data)


def _read_entries(folder: Path, root: str, record: Any, path: str) -> dict[tuple[int, ...], Any]:
    """The entries that one part has for one array, by the index of their chunk."""
    listed = _get(_get(_read_part(folder, root, record), "arrays", dict), path, list)
    entries = {_shape(entry, "chunk"): entry for entry in listed}
    _check(len(entries) == len(listed), f"the part of rank {record['rank']} lists a chunk of {path} twice")
    return entries


def _locate(folder: Path, root: str, key: str, if_missing: str = "corrupt") -> tuple[Path, int]:
    """A regular file inside the checkpoint, and its size."""
    file = Path(os.path.realpath(folder / root / key))
    if not file.is_relative_to(folder):
        raise CheckpointError(f"{key} is a link that leaves {folder}. Read a copy made by `cp -RL`.", "unsupported")
    try:
        status = file.stat()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            raise
        raise CheckpointError(f"{file} is missing.", if_missing) from error
    _check(stat.S_ISREG(status.st_mode), f"{file} is not a regular file")
    return file, status.st_size


def _from_bits(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Turn unsigned integers into the bfloat16 or float8 numbers that they encode."""
    with contextlib.suppress(ImportError, AttributeError):
        native: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), dtype))
        return bits.astype(STORED_AS[dtype], copy=False).view(native)
    code = np.arange(256**bits.itemsize, dtype=np.uint32)
    if dtype == "bfloat16":
        values = (code << 16).view(np.float32)
    elif dtype == "float8_e5m2":
        values = (code << 8).astype(np.uint16).view(np.float16)
    elif dtype == "float8_e8m0fnu":
        values = np.where(code == 0xFF, np.nan, 2.0 ** (code - 127.0))
    else:
        width, bias = {"float8_e4m3fn": (3, 7), "float8_e4m3fnuz": (3, 8), "float8_e5m2fnuz": (2, 16)}[dtype]
        exponent, fraction = (code & 0x7F) >> width, code % 2**width / 2**width
        values = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - float(bias))
        values[0x80:] *= -1
        values[[0x80] if dtype.endswith("uz") else [0x7F, 0xFF]] = np.nan
    return np.asarray(values.astype(np.float32)[bits])


def _check(condition: object, fault: str) -> None:
    if not condition:
        raise CheckpointError(f"The checkpoint is corrupt: {fault}.")


def _parse(file: Path, data: bytes) -> Any:
    try:
        return json.loads(data.decode(), parse_constant=int)  # int() refuses NaN and Infinity, as JSON does.
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"The checkpoint is corrupt: {file} is not JSON ({error}).") from error


def _get(parent: Any, key: str, cls: type) -> Any:
    """A member of exactly this type: to Python, but not to the format, true and 1.0 equal 1."""
    _check(type(parent) is dict and type(parent.get(key)) is cls, f"{key!r} is missing or has the wrong type")
    return parent[key]


def _is_integers(value: Any) -> bool:
    return type(value) is list and all(type(item) is int and abs(item) <= MAX_INTEGER for item in value)


def _size(parent: Any, key: str) -> int:
    _check(0 <= _get(parent, key, int) <= MAX_INTEGER, f"{key!r} is out of range")
    return int(parent[key])


def _shape(parent: Any, key: str) -> tuple[int, ...]:
    sizes = _get(parent, key, list)
    _check(_is_integers(sizes) and len(sizes) <= 32 and min(sizes, default=0) >= 0, f"{key!r} is not a shape")
    return tuple(sizes)


def _path(parent: Any, key: str, prefix: str) -> str:
    path: str = _get(parent, key, str)
    safe = len(path) <= 1024 and all(re.fullmatch(r"[\w.-]*[\w-]", one, re.ASCII) for one in path.split("/"))
    _check(safe and path.startswith(prefix), f"{path!r:.200} is not a safe path for {key!r}")
    return path
