"""A checkpoint's tensors as a Zarr hierarchy in which they go by their names, whatever lies on disk."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from zckpt.engine.chunks.source import Source
from zckpt.format import zarr_metadata
from zckpt.format.limits import MAX_KEY_BYTES
from zckpt.format.manifest import Manifest
from zckpt.format.names import ARRAYS, ZARR_JSON, chunk_key, escape, parents
from zckpt.plan.boxes import Index

# Zarr forbids these as names of nodes, and zarr-python takes a backslash for a slash.
_FORBIDDEN_NAME = re.compile(r"\.*|__.*|zarr\.json|.*\\.*", re.DOTALL)
_CHUNK_NAME = re.compile(r"c(?:\.(?:0|[1-9][0-9]{0,15}))*")


@dataclass(frozen=True)
class Document:
    """The `zarr.json` of a tensor, or of a group if `tensor` is None."""

    tensor: str | None


@dataclass(frozen=True)
class Chunk:
    """One chunk of a tensor."""

    tensor: str
    index: Index


class ZarrTree:
    """Gives each tensor a path in the hierarchy, and tells what a Zarr key stands for.

    A tensor's path is its name wherever Zarr allows that. The others get an escaped name, with a number if that is
    taken. Last, the paths that the arrays have on disk are added where they are free, but are not listed. Only
    those lead to rank copies.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._nodes: dict[str, str | None] = {"": None}
        # Names that Zarr allows go first, so that a name never leads to another tensor than its own.
        unplaced = []
        for name in sorted(manifest.state_tensors(), key=len):
            if not self._try_to_place(name, at=name):
                unplaced.append(name)
        for name in unplaced:
            self._place_escaped(name)
        #: The tensor at each path; None for a group.
        self.listed = dict(self._nodes)
        for name, info in manifest.arrays().items():
            self._try_to_place(name, at=info.path.removeprefix(f"{ARRAYS}/"))
        self._node_names = {path.rpartition("/")[2] for path in self.listed}

    def _try_to_place(self, name: str, at: str) -> bool:
        is_allowed = len(at) <= MAX_KEY_BYTES and not any(map(_FORBIDDEN_NAME.fullmatch, at.split("/")))
        if not is_allowed or at in self._nodes:
            return False
        groups = parents(at)
        if any(self._nodes.get(group) is not None for group in groups):  # it would lie inside an array
            return False
        self._nodes.update(dict.fromkeys(groups))
        self._nodes[at] = name
        return True

    def _place_escaped(self, name: str) -> None:
        path = "/".join(escape(key) if _FORBIDDEN_NAME.fullmatch(key) else key for key in name.split("/"))
        number = 0
        while not self._try_to_place(name, at=path):
            path = f"{escape(name)}-{number}"
            number += 1

    def find(self, key: str) -> Document | Chunk | None:
        """What a Zarr key stands for; None if the hierarchy has no such key."""
        path, _, leaf = key.rpartition("/")
        if path not in self._nodes:
            return None
        name = self._nodes[path]
        if leaf == ZARR_JSON:
            return Document(name)
        if name is None or not _CHUNK_NAME.fullmatch(leaf):
            return None
        index = tuple(map(int, leaf.split(".")[1:]))
        grid = self._manifest.tensors[name].grid
        if len(index) != len(grid) or any(at >= count for at, count in zip(index, grid, strict=True)):
            return None
        return Chunk(name, index)

    def document(self, name: str | None, compression: str | None) -> bytes:
        """The `zarr.json` of a tensor whose chunks are served with this compression, or of a group for None."""
        if name is None:
            return zarr_metadata.GROUP
        info = self._manifest.tensors[name]
        if not info.nbytes:
            # zarr would walk the other axes of the grid, and no limit bounds those of a grid without chunks.
            info = msgspec.structs.replace(info, chunks=tuple(max(size, 1) for size in info.shape))
        document = msgspec.json.decode(zarr_metadata.document(info, compression))
        document["dimension_names"] = [self._dimension_name(axis, size) for axis, size in enumerate(info.shape)]
        return msgspec.json.encode(document)

    def _dimension_name(self, axis: int, size: int) -> str:
        """xarray needs a name for each axis, and a single size for each name.

        Tensors of one shape get the same names, so that xarray combines them element by element.
        """
        name = f"dim{axis}_{size}"
        while name in self._node_names:  # xarray would take that tensor for the axis's coordinates
            name += "_"
        return name


def document_key(path: str) -> str:
    """The key of the `zarr.json` of the node at `path`. The root's path is empty."""
    return f"{path}/{ZARR_JSON}" if path else ZARR_JSON


def references(source: Source) -> dict[str, Any]:
    """Version 1 of kerchunk's format: the documents inline, and each chunk as a URL, an offset and a length.

    The tensors lie below `arrays`, as on disk. zarr cannot list the inner groups of a store at the root of references.
    """
    source.load_parts({part.rank: "the references" for part in source.manifest.parts})
    tree = ZarrTree(source.manifest)
    refs: dict[str, str | list[str | int]] = {ZARR_JSON: zarr_metadata.GROUP.decode()}
    for path, name in tree.listed.items():
        refs[f"{ARRAYS}/{document_key(path)}"] = tree.document(name, source.manifest.compression).decode()
        if name is not None:
            for _, entry in source.entries(name):
                key = f"{ARRAYS}/{chunk_key(path, entry.chunk)}"
                refs[key] = [
                    source.url_of(entry.file),
                    entry.offset,
                    entry.length,
                ]
    return {"version": 1, "refs": refs}
