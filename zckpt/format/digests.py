"""The two digests of a block, and the hashing of a stream into blocks."""

import contextlib
import hashlib
import warnings
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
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


def _copy_then_hash(data: memoryview, block: int, copy: memoryview) -> list[str]:
    np.copyto(np.frombuffer(copy, np.uint8), np.frombuffer(data, np.uint8))  # unlike a slice, this lets threads run
    return sha256_blocks(copy, block)


def _fastest_copying_sha256() -> Callable[[memoryview, int, memoryview], list[str]]:
    """The compiled module copies at no cost, since its rounds leave the processor time to wait for memory."""
    if sha256_blocks is sha256_singly:
        return _copy_then_hash
    from zckpt.format._sha256 import blocks

    def while_copying(data: memoryview, block: int, copy: memoryview) -> list[str]:
        return blocks(data, block, copy).hex(" ", 32).split()

    sample = memoryview(bytes(range(251)) * 2)
    copy = memoryview(bytearray(len(sample)))
    with contextlib.suppress(TypeError):  # an older build takes no third argument
        if while_copying(sample, 192, copy) == sha256_singly(sample, 192) and copy == sample:
            return while_copying
    return _copy_then_hash


sha256_blocks = _fastest_sha256()
#: Copies the bytes, and gives the digests of the copy's blocks, even if the original changes meanwhile.
copy_sha256_blocks = _fastest_copying_sha256()


class BlockDigests:
    """The digests of one chunk's stored bytes, which arrive in whole blocks until the last."""

    def __init__(self, block_size: int | None) -> None:
        """`block_size` is None for a compressed chunk, which arrives at once and is one block."""
        self._block_size = block_size
        self.length = 0
        self.sha256: list[str] = []
        self.xxh3: list[str] = []

    def add(self, data: memoryview, copy_from: memoryview | None = None) -> None:
        """Hash the next bytes. With `copy_from`, `data` is filled from there in the same pass."""
        block = self._block_size or len(data)
        if copy_from is None:
            self.sha256 += sha256_blocks(data, block)
        else:
            self.sha256 += copy_sha256_blocks(copy_from, block, data)
        self.xxh3 += xxh3_blocks(data, block)
        self.length += len(data)
