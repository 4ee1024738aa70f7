"""The manifest: the commit record, and the root of the hash tree."""

import contextlib
import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from zckpt.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnreadableVersionError,
    UnsupportedValueError,
    UnsupportedVersionError,
)
from zckpt.format import limits
from zckpt.format.digests import sha256
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.layouts import Layout, check_layout, count_owners
from zckpt.format.limits import Positive, Shape, Size
from zckpt.format.names import ARRAYS, is_safe_key, parents
from zckpt.format.ranks import RankList, Runs
from zckpt.format.values import Decoder, Node, entries

FORMAT_VERSION = "1.0"
KNOWN_FEATURES: frozenset[str] = frozenset()

SEAL = b'{"manifest_sha256":"'
_BODY = len(SEAL) + 64
_LFS_POINTER = b"version https://git-lfs"


class TensorInfo(Struct, frozen=True, omit_defaults=True, gc=False):
    """One tensor. Tied tensors have equal records, so they share one array."""

    dtype: str
    shape: Shape
    path: str
    chunks: Annotated[tuple[Positive, ...], Meta(max_length=limits.MAX_AXES)]
    layout: Size
    writers: Size
    library: str = "numpy"
    #: The axes as they lay in memory, outermost first; empty for C order. Chunks are in C order whatever it says.
    order: Shape = ()
    #: For a DTensor, the axis that each dimension of its mesh split; None for a dimension that replicated it.
    placements: tuple[Size | None, ...] = ()

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.itemsize

    @property
    def grid(self) -> tuple[int, ...]:
        return grid_of(self.shape, self.chunks)


@functools.lru_cache(maxsize=1024)
def grid_of(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    """The number of chunks along each axis."""
    return tuple(-(-size // edge) for size, edge in zip(shape, chunks, strict=True))


def stored(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """The tensors that have an array of their own: each tied one under its first name only."""
    first: dict[str, str] = {}
    return {name: info for name, info in tensors.items() if first.setdefault(info.path, name) == name}


class PartInfo(Struct, frozen=True):
    rank: Annotated[int, Meta(ge=0, lt=limits.MAX_RANKS)]
    size: Annotated[int, Meta(ge=0, le=limits.MAX_PART_BYTES)]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: str
    required_features: tuple[str, ...]
    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    created: str = ""
    software: str = ""
    world_size: Annotated[int, Meta(ge=1, le=limits.MAX_RANKS)]
    step: Size | None
    metadata: Node
    root: str
    packed: bool
    compression: Literal["zstd", "lz4"] | None
    block_size: Annotated[
        int, Meta(ge=limits.MIN_BLOCK_BYTES, le=limits.MAX_BLOCK_BYTES, multiple_of=limits.MIN_BLOCK_BYTES)
    ]
    state: Node
    tensors: Annotated[dict[str, TensorInfo], Meta(max_length=limits.MAX_TENSORS)]
    layouts: tuple[Layout, ...]
    writers: tuple[Runs, ...]
    parts: tuple[PartInfo, ...]

    def arrays(self) -> dict[str, TensorInfo]:
        return stored(self.tensors)

    def tensor_bytes(self) -> int:
        return sum(info.nbytes for info in self.arrays().values())

    def block_of(self, info: TensorInfo) -> int:
        """How many of a chunk's bytes one digest answers for. A compressed chunk is one block."""
        return info.chunk_bytes if self.compression else self.block_size

    def key(self, path: str) -> str:
        """Where a file that is named from the root lies, seen from the manifest."""
        return f"{self.root}/{path}" if self.root else path


class _Version(Struct):
    format_version: Annotated[str, Meta(pattern=r"^(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})\Z")]
    # Another major version may give it any form.
    required_features: Any = ()


def seal(body: bytes) -> bytes:
    """Put the digest in front of a JSON object's members. It covers every byte that follows it."""
    rest = b'",' + body[1:]
    return SEAL + sha256(rest).encode() + rest


def encode_manifest(manifest: Manifest) -> bytes:
    for layout in manifest.layouts:
        if count_owners(layout) > limits.MAX_OWNERS:
            raise UnsupportedValueError(
                f"A tensor of shape {list(layout.shape)} is held in more pieces, on all ranks together, than the "
                f"limit of {limits.MAX_OWNERS}. Use fewer, larger pieces."
            )
    data = _encode(msgspec.structs.asdict(manifest))
    if len(data) > limits.MAX_MANIFEST_BYTES:
        raise UnsupportedValueError(
            f"The manifest would take {len(data)} bytes, over the limit of {limits.MAX_MANIFEST_BYTES}. "
            "Store long lists and bytes as numpy arrays."
        )
    return data


def rerooted(data: bytes, root: str) -> bytes:
    """A manifest with another root. All else stays as it is, members of later versions too."""
    members = msgspec.json.decode(_unedited(data), type=dict[str, msgspec.Raw]) | {"root": root}
    del members["manifest_sha256"]
    return _encode(members)


def _encode(members: Mapping[str, Any]) -> bytes:
    lines = (msgspec.json.encode(name) + b":" + msgspec.json.encode(value) for name, value in members.items())
    return seal(b"{\n" + b",\n".join(lines) + b"}\n")


def _unedited(data: bytes) -> bytes:
    """Undo what git and editors do. JSON holds no raw CR inside a string, so this cannot change a value."""
    return data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def decode_manifest(data: bytes, file: str) -> Manifest:
    """Check and parse a manifest. `file` names it in errors."""
    data = _unedited(data)
    if not _is_sealed(data):
        raise _diagnose(data, file)
    with malformed(file):
        if problem := _too_new(msgspec.json.decode(data, type=_Version)):
            raise UnsupportedVersionError(f"{file} {problem}. Upgrade zckpt.")
        manifest = msgspec.json.decode(data, type=Manifest)
        _check(manifest)
    return manifest


@contextlib.contextmanager
def malformed(file: str) -> Iterator[None]:
    """Report whatever goes wrong while a file's contents are interpreted as damage to that file."""
    try:
        yield
    except CheckpointError:
        raise
    except (msgspec.MsgspecError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        cause = "it nests deeper than the limit" if isinstance(error, RecursionError) else str(error)[:300]
        raise CorruptCheckpointError(
            f"{file} is malformed: {cause}. Its digest is right, so the program that wrote it is at fault; "
            "use another checkpoint."
        ) from error


def lfs_remedy(head: bytes) -> str | None:
    return "is a Git LFS pointer, not the data. Run `git lfs pull`" if head.startswith(_LFS_POINTER) else None


def _is_sealed(data: bytes) -> bool:
    return data.startswith(SEAL) and sha256(data[_BODY:]).encode() == data[len(SEAL) : _BODY]


def _too_new(version: _Version) -> str | None:
    if version.format_version.partition(".")[0] != FORMAT_VERSION.partition(".")[0]:
        return f"has format version {version.format_version}, and this zckpt reads versions 1.x"
    if unknown := sorted(msgspec.convert(version.required_features, set[str]) - KNOWN_FEATURES):
        return f"requires features that this zckpt lacks: {unknown[:10]}"
    return None


def _diagnose(data: bytes, file: str) -> CheckpointError:
    if remedy := lfs_remedy(data):
        return CorruptCheckpointError(f"{file} {remedy}.")
    with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
        if problem := _too_new(msgspec.json.decode(data, type=_Version)):
            return UnreadableVersionError(
                f"{file} {problem}; it also does not match its own digest. If it was edited or damaged, "
                "restore it from a copy; otherwise upgrade zckpt."
            )
    if re.search(b"manifest_sha256|format_version", data[:4096]) or not data.strip(b"\0 \n"):
        cause = "does not match its own digest: it was damaged, cut short, or edited (reformatting counts)"
    else:
        cause = "is not a zckpt manifest, or is damaged"
    return CorruptCheckpointError(f"{file} {cause}. Restore it from a copy, or use another checkpoint.")


class NodeChecker(Decoder):
    """Decodes a node only to learn that it is well formed and names no unknown tensor."""

    def __init__(self, tensors: Collection[str], *, per_rank: bool) -> None:
        self._tensors = tensors
        self._per_rank = per_rank

    def tensor(self, name: str) -> None:
        if name not in self._tensors:
            raise ValueError(f"the tensor {name!r} is not in the table of tensors")

    def per_rank(self, name: str, world_size: int) -> Any:
        if not (self._per_rank and 1 <= world_size <= limits.MAX_RANKS):
            raise ValueError(f"the per-rank value {name!r} is nested in another, or has a world size out of range")


def _check(manifest: Manifest) -> None:
    if manifest.root and not is_safe_key(manifest.root):
        raise ValueError(f"its root {manifest.root!r} is not a plain relative path")
    if entries(manifest.state) is None or entries(manifest.metadata) is None:
        raise ValueError("its state and its metadata must be mappings")
    NodeChecker(manifest.tensors, per_rank=True).decode(manifest.state)
    Decoder().decode(manifest.metadata)
    for position, layout in enumerate(manifest.layouts):
        try:
            check_layout(layout, manifest.world_size)
        except ValueError as error:
            raise ValueError(f"layout {position}: {error}") from None
    if len({part.rank for part in manifest.parts}) != len(manifest.parts):
        raise ValueError("two parts have the same rank")
    writers = [RankList(runs) for runs in manifest.writers]
    if not all(ranks.all_below(limits.MAX_RANKS) for ranks in writers):
        raise ValueError("a writer is not a rank")
    by_path: dict[str, TensorInfo] = {}
    # Many tensors differ in their paths alone.
    problem_of = functools.cache(lambda info: _tensor_problem(info, manifest, writers))
    for name, info in manifest.tensors.items():
        if not (info.path.startswith(f"{ARRAYS}/") and is_safe_key(info.path)):
            raise ValueError(f"the tensor {name!r} has a path that is not a plain one below {ARRAYS}/")
        if problem := problem_of(msgspec.structs.replace(info, path="")):
            raise ValueError(f"the tensor {name!r} {problem}")
        if by_path.setdefault(info.path, info) != info:
            raise ValueError(f"the tensor {name!r} shares its path with a different one")
    for folder in {path.rpartition("/")[0] for path in by_path}:
        if any(above in by_path for above in (*parents(folder), folder)):
            raise ValueError(f"the arrays in {folder!r} lie inside another array")


def _tensor_problem(info: TensorInfo, manifest: Manifest, writers: list[RankList]) -> str | None:
    if info.dtype not in ITEMSIZE:
        return f"has the unknown dtype {info.dtype[:40]!r}"
    if len(info.chunks) != len(info.shape):
        return "has chunks with another number of axes than its shape"
    if any(edge > max(size, 1) for edge, size in zip(info.chunks, info.shape, strict=True)):
        return "has chunks that are larger than its shape"
    if math.prod(max(size, 1) for size in info.shape) * info.itemsize > limits.MAX_INTEGER:
        return f"is larger than the limit of {limits.MAX_INTEGER} bytes"
    if (chunks := math.prod(info.grid)) > limits.MAX_CHUNKS:
        return f"has more chunks than the limit of {limits.MAX_CHUNKS}"
    if manifest.compression and chunks and info.chunk_bytes > limits.MAX_COMPRESSED_CHUNK_BYTES:
        return f"has compressed chunks that inflate past the limit of {limits.MAX_COMPRESSED_CHUNK_BYTES} bytes"
    if info.layout >= len(manifest.layouts) or manifest.layouts[info.layout].shape != info.shape:
        return "has no layout of its shape"
    if info.writers >= len(writers) or writers[info.writers].length != chunks:
        return "does not have one writer for each chunk"
    return None
