"""The manifest: the commit record, and the root of the hash tree. Its members, and the rules that they keep.

Readers refuse a manifest that breaks a rule, and writers put theirs through the same checks before they write.
"""

import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from zckpt.errors import UnsupportedValueError
from zckpt.format import limits
from zckpt.format.dtypes import ITEMSIZE, features_of
from zckpt.format.layouts import Layout, check_layout, count_owners
from zckpt.format.limits import Positive, Shape, Size
from zckpt.format.names import ARRAYS, is_safe_key
from zckpt.format.rank_copies import RankCopies, check_rank_copies, copy_names
from zckpt.format.ranks import RankList, Runs
from zckpt.format.sealing import malformed, seal_members, unseal
from zckpt.format.values import Decoder, Node, entries, references, tag_of


class TensorInfo(Struct, frozen=True, omit_defaults=True, gc=False):
    """One tensor. Tied tensors have equal records, so they share one array."""

    dtype: str
    shape: Shape
    path: str
    chunks: Annotated[tuple[Positive, ...], Meta(max_length=limits.MAX_AXES)]
    #: Positions in the manifest's `layouts` and `writers`.
    layout: Size
    writers: Size
    library: str = "numpy"
    #: The axes as they lay in memory, outermost first; empty for C order. Chunks are in C order whatever it says.
    order: Shape = ()
    #: For a DTensor, the axis that each dimension of its mesh split; None for a dimension that replicated it.
    #: It tells of the job that saved, so an offline reshard leaves it as it is.
    placements: tuple[Size | None, ...] = ()

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return ITEMSIZE[self.dtype]

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return math.prod(self.shape) * self.itemsize

    @property
    def chunk_bytes(self) -> int:
        """The bytes of a chunk before compression. Chunks at the edge are padded to this size."""
        return math.prod(self.chunks) * self.itemsize

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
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
    """What a reader checks the index part of one writer against."""

    rank: Annotated[int, Meta(ge=0, lt=limits.MAX_RANKS)]
    size: Annotated[int, Meta(ge=0, le=limits.MAX_PART_BYTES)]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Manifest(Struct, frozen=True, kw_only=True):
    """The members of `manifest.json`, but for its seal. `spec/manifest.md` defines each."""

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
    rank_copies: dict[str, RankCopies] = {}

    def arrays(self) -> dict[str, TensorInfo]:
        """Every stored array once, under the first of its names. Rank copies are among them."""
        return stored(self.tensors)

    def state_tensors(self) -> dict[str, TensorInfo]:
        """The tensors that are entries of the state: all but the rank copies."""
        copies = copy_names(self.rank_copies)
        return {name: info for name, info in self.tensors.items() if name not in copies}

    def unreferenced_tensors(self) -> list[str]:
        """The tensors to which no node refers, other than rank copies. They can be opened by name, but not loaded."""
        nodes = list(references(self.state))
        used = {node["name"] for node in nodes}
        # The tensors inside a per-rank value are named after it, so the parts need not be read.
        per_rank = tuple(f"{node['name']}/" for node in nodes if tag_of(node) == "per_rank")
        return [name for name in self.state_tensors() if name not in used and not name.startswith(per_rank)]

    def tensor_bytes(self) -> int:
        """The size of all stored arrays, without padding or compression."""
        return sum(info.nbytes for info in self.arrays().values())

    def block_of(self, info: TensorInfo) -> int:
        """How many of a chunk's bytes one digest answers for. A compressed chunk is one block."""
        return info.chunk_bytes if self.compression else self.block_size

    def key(self, path: str) -> str:
        """Where a file that is named from the root lies, seen from the manifest."""
        return f"{self.root}/{path}" if self.root else path


def encode_manifest(manifest: Manifest, *, spare: int = 0) -> bytes:
    """The sealed file. Raises UnsupportedValueError if it is over a limit, or would be with `spare` more bytes."""
    for layout in manifest.layouts:
        if count_owners(layout) > limits.MAX_OWNERS:
            raise UnsupportedValueError(
                f"A tensor of shape {list(layout.shape)} is held in more pieces, on all ranks together, than the "
                f"limit of {limits.MAX_OWNERS}. Use fewer, larger pieces."
            )
    members = msgspec.structs.asdict(manifest)
    if not manifest.rank_copies:
        del members["rank_copies"]
    data = seal_members(members)
    require_manifest_fits(len(data) + spare)
    return data


def require_manifest_fits(size: int) -> None:
    """Raise UnsupportedValueError if readers would refuse a manifest of this many bytes."""
    if size > limits.MAX_MANIFEST_BYTES:
        raise UnsupportedValueError(
            f"The manifest would take {size} bytes, over the limit of {limits.MAX_MANIFEST_BYTES}. "
            "Store long lists and bytes as numpy arrays."
        )


def decode_manifest(data: bytes, file: str) -> Manifest:
    """Check and parse a manifest. `file` names it in errors."""
    data = unseal(data, file)
    with malformed(file):
        return parse_manifest(data)


def parse_manifest(data: bytes) -> Manifest:
    """Parse a manifest without looking at its seal. Raises one of `sealing.MALFORMED` if it breaks a rule."""
    manifest = msgspec.json.decode(data, type=Manifest)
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
    _check_tensors(manifest)
    check_rank_copies(manifest.rank_copies, manifest.tensors)
    return manifest


class NodeChecker(Decoder):
    """Decodes a node only to learn that it is well formed and names no unknown tensor."""

    def __init__(self, tensors: Collection[str], *, per_rank: bool) -> None:
        """`per_rank` says whether the node may hold per-rank values, which those in a part may not."""
        self._tensors = tensors
        self._allows_per_rank = per_rank

    def tensor(self, name: str) -> None:
        if name not in self._tensors:
            raise ValueError(f"the tensor {name!r} is not in the table of tensors")

    def per_rank(self, name: str, world_size: int) -> None:
        if not (self._allows_per_rank and 1 <= world_size <= limits.MAX_RANKS):
            raise ValueError(f"the per-rank value {name!r} is nested in another, or has a world size out of range")


def clashing_names(state: Node, tensors: Collection[str]) -> list[str]:
    """The names of per-rank values that a tensor or another per-rank value has too. Readers let those pass."""
    counts = Counter(node["name"] for node in references(state) if tag_of(node) == "per_rank")
    return sorted(name for name, count in counts.items() if count > 1 or name in tensors)


def size_problem(shape: tuple[int, ...], itemsize: int) -> str | None:
    """Why the format cannot hold a tensor of this shape, if it cannot."""
    if len(shape) > limits.MAX_AXES:
        return f"has more axes than the limit of {limits.MAX_AXES}"
    if math.prod(max(size, 1) for size in shape) * itemsize > limits.MAX_INTEGER:
        return f"is larger than the limit of {limits.MAX_INTEGER} bytes, with axes of size 0 counted as 1"
    return None


def _check_tensors(manifest: Manifest) -> None:
    writers = [RankList(runs) for runs in manifest.writers]
    if not all(ranks.all_below(limits.MAX_RANKS) for ranks in writers):
        raise ValueError("a writer is not a rank")
    by_path: dict[str, TensorInfo] = {}
    # Many tensors differ in their paths alone.
    problem_of = functools.cache(lambda info: _tensor_problem(info, manifest, writers))
    for name, info in manifest.tensors.items():
        if not (info.path.startswith(f"{ARRAYS}/") and is_safe_key(info.path)):
            raise ValueError(f"the tensor {name!r} has a path that is not a plain one below {ARRAYS}/")
        problem = problem_of(msgspec.structs.replace(info, path=""))
        if problem:
            raise ValueError(f"the tensor {name!r} {problem}")
        if by_path.setdefault(info.path, info) != info:
            raise ValueError(f"the tensor {name!r} shares its path with a different one")
    _check_no_nesting(by_path)


def _check_no_nesting(paths: Collection[str]) -> None:
    """Go up from all arrays at once, so that a folder that many have in common is looked at once on each level."""
    folders = set(paths)
    while folders:
        folders = {path.rpartition("/")[0] for path in folders} - {""}
        for folder in folders:
            if folder in paths:
                raise ValueError(f"the arrays in {folder!r} lie inside another array")


def _tensor_problem(info: TensorInfo, manifest: Manifest, writers: list[RankList]) -> str | None:
    axes = range(len(info.shape))
    if info.dtype not in ITEMSIZE:
        return f"has the unknown dtype {info.dtype[:40]!r}"
    if not set(features_of([info.dtype])) <= set(manifest.required_features):
        return f"has the dtype {info.dtype}, which required_features does not name"
    if len(info.chunks) != len(axes):
        return "has chunks with another number of axes than its shape"
    if any(edge > max(size, 1) for edge, size in zip(info.chunks, info.shape, strict=True)):
        return "has chunks that are larger than its shape"
    too_large = size_problem(info.shape, info.itemsize)
    if too_large:
        return too_large
    chunks = math.prod(info.grid)
    if chunks > limits.MAX_CHUNKS:
        return f"has more chunks than the limit of {limits.MAX_CHUNKS}"
    if manifest.compression and chunks and info.chunk_bytes > limits.MAX_COMPRESSED_CHUNK_BYTES:
        return f"has compressed chunks that inflate past the limit of {limits.MAX_COMPRESSED_CHUNK_BYTES} bytes"
    if info.layout >= len(manifest.layouts) or manifest.layouts[info.layout].shape != info.shape:
        return "has no layout of its shape"
    if info.writers >= len(writers) or writers[info.writers].length != chunks:
        return "does not have one writer for each chunk"
    if info.order and sorted(info.order) != list(axes):
        return "has an order that is not a permutation of its axes"
    if any(axis is not None and axis not in axes for axis in info.placements):
        return "has a placement that is not one of its axes"
    return None
