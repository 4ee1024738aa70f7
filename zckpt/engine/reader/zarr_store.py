"""A read-only Zarr store that verifies all that it serves.

It serves chunks inflated, so that no codec of zarr's meets stored bytes and all damage is a CheckpointError.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from zckpt.engine.chunks.fetch import Read, inflate, read_stored
from zckpt.engine.chunks.source import Source
from zckpt.engine.reader import zarr_dtypes
from zckpt.engine.reader.zarr_tree import ZarrTree, document_key
from zckpt.errors import UsageError
from zckpt.format.digests import Bytes
from zckpt.format.names import chunk_key
from zckpt.plan.boxes import Index, whole
from zckpt.plan.indexing import chunks_in


def open_group(source: Source) -> zarr.Group:
    return zarr.open_group(VerifyingStore(source), mode="r", zarr_format=3, use_consolidated=False)


class VerifyingStore(Store):
    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, source: Source) -> None:
        super().__init__(read_only=True)
        zarr_dtypes.register()  # here, so that a process that unpickles the store gets them too
        self._source = source
        self._tree = ZarrTree(source.manifest)
        self._children: dict[str, list[str]] = {}
        for path in filter(None, self._tree.listed):
            group, _, child = path.rpartition("/")
            self._children.setdefault(group, []).append(child)

    def __reduce__(self) -> tuple[Any, ...]:
        return VerifyingStore, (self._source,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VerifyingStore) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[str, str]:
        return self._source.storage.url, self._source.manifest.id

    def __repr__(self) -> str:
        return f"<zckpt store {self._source.storage.url!r}>"

    def with_read_only(self, read_only: bool = False) -> Store:
        return self if read_only else self._refuse()

    async def set(self, key: str, value: Buffer) -> None:
        self._refuse()

    async def set_if_not_exists(self, key: str, value: Buffer) -> None:
        self._refuse()

    async def delete(self, key: str) -> None:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise UsageError(f"The checkpoint at {self._source.storage.url} is read-only. Save a new one instead.")

    async def exists(self, key: str) -> bool:
        """By the manifest: a lost chunk exists, so that whoever wants it reads it and hears of the damage."""
        return self._tree.find(key) is not None

    async def getsize(self, key: str) -> int:
        if (found := self._tree.find(key)) is None:
            raise FileNotFoundError(key)
        name, index = found
        if name is None or index is None:
            return len(self._tree.document(name, None))
        return self._source.manifest.tensors[name].chunk_bytes

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        if (found := self._tree.find(key)) is None:
            return None
        data = await asyncio.to_thread(self._read, *found, _as_slice(byte_range))
        return prototype.buffer.from_array_like(np.frombuffer(data, np.uint8))

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    def _read(self, name: str | None, index: Index | None, wanted: slice) -> Bytes:
        if name is not None and index is not None:
            return self._chunk(name, index, wanted)
        if name is not None:
            self._source.require_plausible(name)  # zarr allocates before it asks for a chunk
        return self._tree.document(name, None)[wanted]

    def _chunk(self, name: str, index: Index, wanted: slice) -> Bytes:
        source, manifest = self._source, self._source.manifest
        info, entry, block = manifest.tensors[name], source.entry(name, index), manifest.block_size
        if manifest.compression:
            read = Read(name, info, entry, 0, entry.length)
            return memoryview(inflate(source, read, read_stored(source, read)))[wanted]
        start, stop, _ = wanted.indices(entry.length)
        if start >= stop:
            return b""
        read = Read(name, info, entry, start // block * block, min(entry.length, -(-stop // block) * block))
        return read_stored(source, read)[start - read.start : stop - read.start]

    def _keys(self, path: str) -> Iterator[str]:
        """The keys of one node, without those of its children."""
        yield document_key(path)
        if (name := self._tree.listed[path]) is not None:
            self._source.require_plausible(name)
            info = self._source.manifest.tensors[name]
            yield from (chunk_key(path, index) for index in chunks_in(whole(info.shape), info.chunks))

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for path in self._tree.listed:
            if path.startswith(prefix) or path == prefix.rpartition("/")[0]:
                for key in self._keys(path):
                    if key.startswith(prefix):
                        yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        path = prefix.rstrip("/")
        if path in self._tree.listed:
            for key in self._keys(path):
                yield key.rpartition("/")[2]
            for child in self._children.get(path, ()):
                yield child


def _as_slice(request: ByteRequest | None) -> slice:
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    if isinstance(request, OffsetByteRequest):
        return slice(request.offset, None)
    return slice(-request.suffix, None) if request.suffix else slice(0)
