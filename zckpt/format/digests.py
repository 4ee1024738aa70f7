"""The two digests of a block, and the hashing of a stream into blocks."""

import hashlib
import warnings
from collections.abc import Callable
from typing import TypeAlias

import xxhash

Bytes: TypeAlias = bytes | bytearray | memoryview
# The digest of each block of some bytes, given the size of a block.
BlockHash: TypeAlias = Callable[[memoryview, int], list[str]]


def sha256(data: Bytes) -> str:
    """The digest in hexadecimal, as the format writes it."""
    return hashlib.sha256(data).hexdigest()


def xxh3_blocks(data: memoryview, block: int) -> list[str]:
    """The XXH3 of each `block` bytes, and of the rest."""
    return [xxhash.xxh3_64_hexdigest(data[at : at + block]) for at in range(0, len(data), block)]


def sha256_singly(data: memoryview, block: int) -> list[str]:
    """The SHA-256 of each `block` bytes, and of the rest, by hashlib."""
    return [sha256(data[at : at + block]) for at in range(0, len(data), block)]


def _fastest_sha256() -> BlockHash:
    """The compiled module is twice as fast as hashlib, if it was built and the processor can run it."""
    try:
        from zckpt.format._sha256 import blocks
    except ImportError:
        return sha256_singly

    def in_pairs(data: memoryview, block: int) -> list[str]:
        return blocks(data, block).hex(" ", 32).split()

    # It was compiled on the user's machine, and a save with wrong digests could be loaded nowhere else.
    sample = memoryview(bytes(range(251)) * 2)
    if any(in_pairs(sample, block) != sha256_singly(sample, block) for block in (120, 192, 320)):
        warnings.warn(
            "zckpt's compiled SHA-256 gives wrong digests, so the slower hashlib takes its place. Install zckpt "
            "again, with another C compiler.",
            RuntimeWarning,
            stacklevel=1,
        )
        return sha256_singly
    return in_pairs


sha256_blocks = _fastest_sha256()


class BlockDigests:
    """The digests of one chunk's stored bytes, which arrive in whole blocks until the last."""

    def __init__(self, block_size: int | None) -> None:
        """`block_size` is None for a compressed chunk, which arrives at once and is one block."""
        self._block_size = block_size
        self.length = 0
        self.sha256: list[str] = []
        self.xxh3: list[str] = []

    def add(self, data: memoryview) -> None:
        """Hash the next bytes of the chunk."""
        block = self._block_size or len(data)
        self.sha256 += sha256_blocks(data, block)
        self.xxh3 += xxh3_blocks(data, block)
        self.length += len(data)
