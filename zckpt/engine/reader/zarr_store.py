"""A read-only Zarr store that verifies all that it serves.

It serves chunks inflated, so that no codec of zarr's meets stored bytes and all damage is a CheckpointError.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from zckpt.engine.chunks.fetch import Read, inflate, read_stored
from zckpt.engine.chunks.source import Source
from zckpt.engine.reader import claims, zarr_dtypes
from zckpt.engine.reader.zarr_tree import Chunk, Document, ZarrTree, document_key
from zckpt.errors import UsageError
from zckpt.format.digests import Bytes
from zckpt.format.names import chunk_key
from zckpt.plan.boxes import whole
from zckpt.plan.indexing import chunks_in


def open_group(source: Source) -> zarr.Group:
    """The root group of a checkpoint's tensors."""
    return zarr.open_group(VerifyingStore(source), mode="r", zarr_format=3, use_consolidated=False)


class VerifyingStore(Store):
    """Serves the keys of a `ZarrTree`. Its public methods are those of zarr's `Store`."""

    supports_writes = False
    supports_deletes = False
    supports_listing = True
    supports_consolidated_metadata = False  # else xarray looks for it, and warns

    def __init__(self, source: Source) -> None:
        super().__init__(read_only=True)
        zarr_dtypes.register()  # here, so that a process that unpickles the store gets them too
        self._source = source
        self._tree = ZarrTree(source.manifest)
        self._checked_claims: set[str] = set()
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
        """This store itself. There is no writable one."""
        if not read_only:
            self._refuse()
        return self

    async def set(self, key: str, value: Buffer) -> None:
        """Refused."""
        self._refuse()

    async def set_if_not_exists(self, key: str, value: Buffer) -> None:
        """Refused."""
        self._refuse()

    async def delete(self, key: str) -> None:
        """Refused."""
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise UsageError(f"The checkpoint at {self._source.storage.url} is read-only. Save a new one instead.")

    async def exists(self, key: str) -> bool:
        """By the manifest: a lost chunk exists, so that whoever wants it reads it and hears of the damage."""
        return self._tree.find(key) is not None

    async def getsize(self, key: str) -> int:
        """The length of what `get` gives, found without reading. Raises FileNotFoundError for an unknown key."""
        found = self._tree.find(key)
        if found is None:
            raise FileNotFoundError(key)
        if isinstance(found, Document):
            return len(self._tree.document(found.tensor, compression=None))
        return self._source.manifest.tensors[found.tensor].chunk_bytes

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        """A key's bytes, or None for an unknown key. A chunk that is lost or damaged raises CorruptCheckpointError."""
        found = self._tree.find(key)
        if found is None:
            return None
        wanted = _as_slice(byte_range)
        if isinstance(found, Document):
            data = await asyncio.to_thread(self._read_document, found, wanted)
        else:
            data = await asyncio.to_thread(self._read_chunk, found, wanted)
        return prototype.buffer.from_array_like(np.frombuffer(data, np.uint8))

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        """`get` for several keys at once."""
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    def _read_document(self, document: Document, wanted: slice) -> Bytes:
        if document.tensor is not None:
            # This is the last chance: zarr allocates a result before it asks for any chunk.
            self._check_claim(document.tensor)
        return self._tree.document(document.tensor, compression=None)[wanted]

    def _read_chunk(self, chunk: Chunk, wanted: slice) -> Bytes:
        source = self._source
        info = source.manifest.tensors[chunk.tensor]
        entry = source.entry(chunk.tensor, chunk.index)
        if source.manifest.compression:
            read = Read(chunk.tensor, info, entry, 0, entry.length)
            return memoryview(inflate(source, read, read_stored(source, read)))[wanted]

        start, stop, _ = wanted.indices(entry.length)
        if start >= stop:
            return b""
        # Digests are of whole blocks, so the range is widened to their borders.
        block = source.manifest.block_size
        blocks_start = start - start % block
        blocks_stop = min(entry.length, math.ceil(stop / block) * block)
        data = read_stored(source, Read(chunk.tensor, info, entry, blocks_start, blocks_stop))
        return data[start - blocks_start : stop - blocks_start]

    def _check_claim(self, name: str) -> None:
        if name not in self._checked_claims:
            claims.check_before_allocating(self._source, name)
            self._checked_claims.add(name)

    def _keys(self, path: str) -> Iterator[str]:
        """The keys of one node, without those of its children."""
        yield document_key(path)
        name = self._tree.listed[path]
        if name is not None:
            self._check_claim(name)
            info = self._source.manifest.tensors[name]
            yield from (chunk_key(path, index) for index in chunks_in(whole(info.shape), info.chunks))

    def list(self) -> AsyncIterator[str]:
        """Every key."""
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        """The keys that begin with `prefix`."""
        for path in self._tree.listed:
            if path.startswith(prefix) or path == prefix.rpartition("/")[0]:
                for key in self._keys(path):
                    if key.startswith(prefix):
                        yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """The names directly inside one group or array."""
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
    if request.suffix == 0:
        return slice(0)
    return slice(-request.suffix, None)
