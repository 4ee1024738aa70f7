"""A checkpoint's tensors as a Zarr hierarchy in which they go by their names, whatever lies on disk."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from zckpt.engine.chunks.source import Source
from zckpt.format import zarr_metadata
from zckpt.format.limits import MAX_KEY_BYTES
from zckpt.format.manifest import Manifest
from zckpt.format.names import ARRAYS, ZARR_JSON, chunk_key, escape, parents
from zckpt.plan.boxes import Index

# Zarr forbids these as names of nodes, and zarr-python takes a backslash for a slash.
_NO_NODE = re.compile(r"\.*|__.*|zarr\.json|.*\\.*", re.DOTALL)
_CHUNK = re.compile(r"c(?:\.(?:0|[1-9][0-9]{0,15}))*")


class ZarrTree:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._nodes: dict[str, str | None] = {"": None}
        # Names that Zarr allows go first, so that a name never leads to another tensor than its own.
        names = sorted(manifest.tensors, key=len)
        for name in [name for name in names if not self._place(name, name)]:
            path = "/".join(escape(key) if _NO_NODE.fullmatch(key) else key for key in name.split("/"))
            attempt = 0
            while not self._place(path, name):
                path, attempt = f"{escape(name)}-{attempt}", attempt + 1
        #: The tensor at each path; None for a group.
        self.listed = dict(self._nodes)
        # The paths that stock readers use lead to the same arrays.
        for name, info in manifest.arrays().items():
            self._place(info.path.removeprefix(f"{ARRAYS}/"), name)

    def _place(self, path: str, name: str) -> bool:
        if path in self._nodes or len(path) > MAX_KEY_BYTES or any(map(_NO_NODE.fullmatch, path.split("/"))):
            return False
        groups = parents(path)
        if any(self._nodes.get(group) is not None for group in groups):
            return False
        self._nodes.update(dict.fromkeys(groups))
        self._nodes[path] = name
        return True

    def find(self, key: str) -> tuple[str | None, Index | None] | None:
        """The tensor that a key belongs to (None: a group), and its chunk (None: the document); None if no such key."""
        path, _, leaf = key.rpartition("/")
        if path not in self._nodes:
            return None
        name = self._nodes[path]
        if leaf == ZARR_JSON:
            return name, None
        if name is None or not _CHUNK.fullmatch(leaf):
            return None
        index, grid = tuple(map(int, leaf.split(".")[1:])), self._manifest.tensors[name].grid
        is_inside = len(index) == len(grid) and all(at < count for at, count in zip(index, grid, strict=True))
        return (name, index) if is_inside else None

    def document(self, name: str | None, compression: str | None) -> bytes:
        info = None if name is None else self._manifest.tensors[name]
        if info and not info.nbytes:
            # zarr would walk the other axes of the grid, and no limit bounds those of a grid without chunks.
            info = msgspec.structs.replace(info, chunks=tuple(max(size, 1) for size in info.shape))
        return zarr_metadata.document(info, compression)


def document_key(path: str) -> str:
    return f"{path}/{ZARR_JSON}" if path else ZARR_JSON


def references(source: Source) -> dict[str, Any]:
    """Version 1 of kerchunk's format: the documents inline, and each chunk as a URL, an offset and a length.

    The tensors lie below `arrays`, as on disk. zarr cannot list the inner groups of a store at the root of references.
    """
    source.load_parts({part.rank: "the references" for part in source.manifest.parts})
    tree = ZarrTree(source.manifest)

    def members() -> Iterator[tuple[str, Any]]:
        for path, name in tree.listed.items():
            yield document_key(path), tree.document(name, source.manifest.compression).decode()
            for _, entry in () if name is None else source.entries(name):
                yield chunk_key(path, entry.chunk), [source.url(entry.file), entry.offset, entry.length]

    refs = {f"{ARRAYS}/{key}": target for key, target in members()}
    return {"version": 1, "refs": {ZARR_JSON: zarr_metadata.GROUP.decode(), **refs}}
