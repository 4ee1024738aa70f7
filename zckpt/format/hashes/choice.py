"""Choose the compiled SHA-256 kernels that this processor has, that give right digests, and that are the fastest.

The narrow kernel hashes 2 blocks at once on the SHA instructions, and the wide one 16 on AVX-512. Which is faster
differs between processors that have both, so they are timed here, for less than a millisecond. The wide one takes as
long for one block as for 16, so the result is the number of blocks from which it pays. No digest depends on the choice.
"""

import hashlib
import math
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

WIDE_LANES = 16
#: Values of `wide_from` with which only one kernel runs.
ONLY_WIDE, ONLY_NARROW = 1, WIDE_LANES + 1

# The wide kernel must win by this factor, since it may slow the core's clock for the code around it.
_MARGIN = 1.1
_RACE_BLOCK = 4096
_RACE_ROUNDS = 6
# 17 blocks and a short one, so that all lanes run, some take a second block, and the padding takes both its sizes.
_SAMPLE_BLOCK = 184
_SAMPLE_BYTES = 17 * _SAMPLE_BLOCK + 70


class Kernels(NamedTuple):
    """The compiled function, and how to call it."""

    digests: Callable[..., bytes]
    #: The wide kernel runs while this many blocks, or more, are unfinished.
    wide_from: int
    #: For fewer blocks, hashlib is faster.
    fewest_blocks: int = 0

    @property
    def is_wide(self) -> bool:
        """Whether the wide kernel ever runs."""
        return self.wide_from <= WIDE_LANES

    def blocks(self, data: memoryview, block: int, *copy: memoryview) -> list[str]:
        """The digest of each `block` bytes, and of the rest. Given a `copy`, this fills it, and they are its own."""
        return self.digests(data, block, self.wide_from, *copy).hex(" ", 32).split()


def choose_kernels() -> Kernels | None:
    """None if the module was not built, the processor cannot run it, or hashlib is no slower."""
    try:
        from zckpt.format._sha256 import HAS_NARROW, HAS_WIDE, digests
    except ImportError:
        return None
    narrow, wide = Kernels(digests, ONLY_NARROW), Kernels(digests, ONLY_WIDE)
    has_narrow = HAS_NARROW and _is_right(narrow)
    if HAS_WIDE and _is_right(wide):
        fewest = _break_even(wide.blocks, narrow.blocks if has_narrow else _by_hashlib)
        if fewest <= WIDE_LANES:
            return Kernels(digests, fewest) if has_narrow else Kernels(digests, ONLY_WIDE, fewest)
    return narrow if has_narrow else None


def _by_hashlib(data: memoryview, block: int) -> list[str]:
    return [hashlib.sha256(data[at : at + block]).hexdigest() for at in range(0, len(data), block)]


def _is_right(kernels: Kernels) -> bool:
    """It was compiled on the user's machine, and a save with wrong digests could be loaded nowhere else."""
    sample = memoryview(hashlib.shake_128().digest(_SAMPLE_BYTES))
    copy = memoryview(bytearray(len(sample)))
    plain, copying = kernels.blocks(sample, _SAMPLE_BLOCK), kernels.blocks(sample, _SAMPLE_BLOCK, copy)
    if plain == copying == _by_hashlib(sample, _SAMPLE_BLOCK) and copy == sample:
        return True
    warnings.warn(
        "zckpt's compiled SHA-256 gives wrong digests, so a slower one takes its place. Install zckpt again, with "
        "another C compiler.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def _break_even(wide: Callable[[memoryview, int], object], other: Callable[[memoryview, int], object]) -> int:
    """The fewest blocks for which `wide` is faster. The best of several turns is safe from other work on the core."""
    data = memoryview(bytes(WIDE_LANES * _RACE_BLOCK))
    best = [math.inf, math.inf]
    for _ in range(_RACE_ROUNDS):
        for number, hash_blocks in enumerate((wide, other)):
            start = time.perf_counter()
            hash_blocks(data, _RACE_BLOCK)
            best[number] = min(best[number], time.perf_counter() - start)
    wide_seconds, other_seconds = best
    if not (wide_seconds and other_seconds):  # a clock that is too coarse, or that a test has stopped
        return ONLY_NARROW
    return math.ceil(_MARGIN * WIDE_LANES * wide_seconds / other_seconds)
