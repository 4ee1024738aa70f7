"""The two digests of a block, and the hashing of a stream into blocks."""

import hashlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import xxhash

from zckpt.format.hashes.choice import Kernels, choose_kernels

Bytes: TypeAlias = bytes | bytearray | memoryview
# The digest of each block of some bytes, given the size of a block.
BlockHash: TypeAlias = Callable[[memoryview, int], list[str]]

#: None where hashlib does all the work.
KERNELS = choose_kernels()


def sha256(data: Bytes) -> str:
    """The digest in hexadecimal, as the format writes it."""
    return hashlib.sha256(data).hexdigest()


def xxh3_blocks(data: memoryview, block: int) -> list[str]:
    """The XXH3 of each `block` bytes, and of the rest."""
    return [xxhash.xxh3_64_hexdigest(data[at : at + block]) for at in range(0, len(data), block)]


def sha256_singly(data: memoryview, block: int) -> list[str]:
    """The SHA-256 of each `block` bytes, and of the rest, by hashlib."""
    return [sha256(data[at : at + block]) for at in range(0, len(data), block)]


def _compiled_for(data: memoryview, block: int) -> Kernels | None:
    """The compiled kernels, if they are faster than hashlib for this many blocks."""
    if KERNELS is None or -(-len(data) // block) < KERNELS.fewest_blocks:
        return None
    return KERNELS


def sha256_blocks(data: memoryview, block: int) -> list[str]:
    """The SHA-256 of each `block` bytes, and of the rest, in the fastest way that this processor has."""
    kernels = _compiled_for(data, block)
    if kernels is None:
        return sha256_singly(data, block)
    return kernels.blocks(data, block)


def copy_sha256_blocks(data: memoryview, block: int, copy: memoryview) -> list[str]:
    """Copy the bytes, and give the digests of the copy's blocks, even if the original changes meanwhile."""
    kernels = _compiled_for(data, block)
    if kernels is not None:
        return kernels.blocks(data, block, copy)  # its rounds leave the processor time to wait for memory
    np.copyto(np.frombuffer(copy, np.uint8), np.frombuffer(data, np.uint8))  # unlike a slice, this lets threads run
    return sha256_blocks(copy, block)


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
