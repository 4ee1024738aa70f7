"""The two digests of a block, and the hashing of a stream into blocks."""

import hashlib
from typing import TypeAlias

import xxhash

Bytes: TypeAlias = bytes | bytearray | memoryview


def sha256(data: Bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def xxh3(data: Bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class BlockDigests:
    """The digests of one chunk's stored bytes, which arrive in whole blocks until the last."""

    def __init__(self, block_size: int | None) -> None:
        """`block_size` is None for a compressed chunk, which arrives at once and is one block."""
        self._block_size = block_size
        self.length = 0
        self.sha256: list[str] = []
        self.xxh3: list[str] = []

    def add(self, data: memoryview) -> None:
        step = self._block_size or len(data)
        for start in range(0, len(data), step):
            block = data[start : start + step]
            self.sha256.append(sha256(block))
            self.xxh3.append(xxh3(block))
        self.length += len(data)
