"""Tensor names, and the file names that they become."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

from zckpt.errors import UnsupportedValueError
from zckpt.format.digests import sha256
from zckpt.format.limits import MAX_KEY_BYTES

Keys: TypeAlias = tuple[Hashable, ...]

MANIFEST = "manifest.json"
ZARR_JSON = "zarr.json"
ARRAYS = "arrays"
INDEX = "index"
PACKS = "packs"

_MAX_SEGMENT = 120
_MAX_PATH = 600
_FORBIDDEN = re.compile(
    r"""[^A-Za-z0-9_.-]
    | ^- | -(?=[0-9A-F]{2})              # would read as an escape
    | ^_(?=_) | ^z(?=arr\.json\Z)        # Zarr keeps these
    | \.(?=\.*\Z)                        # "." and "..", and the trailing dots that Windows drops
    | \.(?=__lock\Z)                     # tensorstore keeps these for its locks
    | ^(?=(?:con|prn|aux|nul|com[0-9]|lpt[0-9])(?:\.|\Z)).  # Windows devices
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_FORBIDDEN_OR_UPPER = re.compile(f"(?-i:[A-Z]) | {_FORBIDDEN.pattern}", _FORBIDDEN.flags)
_KEY = re.compile(r"(?:[A-Za-z0-9_.-]*[A-Za-z0-9_-]/)*[A-Za-z0-9_.-]*[A-Za-z0-9_-]")


def name_of(keys: Iterable[Hashable]) -> str:
    """The name of the entry that these keys lead to, such as "optim/state/0"."""
    return "/".join(map(str, keys))


def escape(key: str, *, twin: bool = False) -> str:
    """One key as a file name, with each forbidden character's bytes as "-XX".

    A `twin` has a sibling that differs only in case, which some file systems ignore, so its capitals are escaped too.
    """
    pattern = _FORBIDDEN_OR_UPPER if twin else _FORBIDDEN
    segment = pattern.sub(lambda match: "".join(f"-{byte:02X}" for byte in match[0].encode()), key)
    if len(segment) > _MAX_SEGMENT:
        return f"-long-{segment[:64]}-{sha256(key.encode())[:32]}"
    return segment or "-empty"


def array_paths(tensors: Sequence[tuple[str, ...]]) -> list[str]:
    """The path below the checkpoint's root of each tensor's array, given the text of its keys."""
    children = _children(tensors)
    for keys in tensors:
        if keys in children:
            raise UnsupportedValueError(f"{name_of(keys)!r} is both a tensor and a dict of tensors. Rename one.")
    paths: dict[tuple[str, ...], str] = {(): ARRAYS}
    for parent in sorted(children, key=len):
        spellings = Counter(key.lower() for key in children[parent])
        for key in children[parent]:
            segment = escape(key, twin=spellings[key.lower()] > 1)
            paths[(*parent, key)] = f"{paths[parent]}/{segment}"
    return [_shortened(paths[keys]) for keys in tensors]


def _children(tensors: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], set[str]]:
    """The keys directly below each dict that leads to a tensor."""
    children: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for keys in tensors:
        for depth in reversed(range(len(keys))):
            is_known = keys[:depth] in children
            children[keys[:depth]].add(keys[depth])
            if is_known:  # and so are all dicts above it
                break
    return children


def _shortened(path: str) -> str:
    return path if len(path) <= _MAX_PATH else f"{ARRAYS}/-deep-{sha256(path.encode())[:32]}"


def parents(path: str) -> list[str]:
    """The folders above `path`, outermost first, without the root."""
    return [path[: match.start()] for match in re.finditer("/", path)]


def chunk_key(path: str, index: Sequence[int]) -> str:
    """The file of one chunk of the array at `path`, such as "arrays/w/c.0.1"."""
    return ".".join([f"{path}/c", *map(str, index)])


def part_key(rank: int) -> str:
    """The file of a writer's index part."""
    return f"{INDEX}/{rank:05d}.json"


def pack_key(rank: int, number: int) -> str:
    """One of a writer's packs."""
    return f"{PACKS}/{rank:05d}.{number}.bin"


def is_safe_key(key: str) -> bool:
    """Whether a path found in a checkpoint stays inside it, on any file system."""
    return len(key) <= MAX_KEY_BYTES and _KEY.fullmatch(key) is not None
