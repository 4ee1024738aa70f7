"""Blosc compression of whole chunks."""

import struct
from typing import Any

from zckpt.format.digests import Bytes

LEVELS = {"zstd": 1, "lz4": 5}
# Blosc's automatic blocks are too small for shuffled weights: they lose about half of the saving.
BLOSC_BLOCK_BYTES = 512 << 10
# Of a frame's header, the size of the data and the size of the frame.
HEADER = struct.Struct("<4xI4xI")
# Of its flags, the bits for byte shuffle and bit shuffle. The highest three bits name the compressor.
_BYTE_SHUFFLE, _BIT_SHUFFLE = 0x01, 0x04
_COMPRESSORS = {0: "blosclz", 1: "lz4", 2: "snappy", 3: "zlib", 4: "zstd"}


def compress(data: Bytes, codec: str, itemsize: int) -> bytes:
    """A chunk as one Blosc frame, with its elements' bytes shuffled."""
    from numcodecs import blosc

    return bytes(blosc.compress(data, codec.encode(), LEVELS[codec], blosc.SHUFFLE, BLOSC_BLOCK_BYTES, itemsize))


def decompress(frame: Bytes, size: int, out: memoryview | None = None) -> Bytes:
    """Inflate one frame to exactly `size` bytes, or raise ValueError without allocating what it claims.

    The result is `out` if that is given, which must have that size.
    """
    from numcodecs import blosc

    if len(frame) < HEADER.size:
        raise ValueError("it is too short for a Blosc frame")
    inflated, stored = HEADER.unpack_from(frame)
    if (inflated, stored) != (size, len(frame)):
        raise ValueError(f"its {len(frame)} bytes should inflate to {size}, but claim {stored} and {inflated}")
    try:
        if out is None:
            return bytes(blosc.decompress(frame))
        blosc.decompress(frame, out)
        return out
    except RuntimeError as error:
        raise ValueError(str(error)) from error


def header_fault(header: bytes, codec: str, itemsize: int) -> str | None:
    """How a frame was made otherwise than `compress` makes it, if it was. It may inflate all the same."""
    flags, typesize = header[2], header[3]
    compressor = _COMPRESSORS.get(flags >> 5, "an unknown compressor")
    if compressor != codec:
        return f"was made with {compressor}, and the manifest says {codec}"
    if flags & (_BYTE_SHUFFLE | _BIT_SHUFFLE) != _BYTE_SHUFFLE:
        return "was not made with byte shuffle"
    if typesize != itemsize:
        return f"has the type size {typesize}, and the item size is {itemsize}"
    return None


def zarr_codec(codec: str, itemsize: int) -> dict[str, Any]:
    """How a Zarr document describes what `compress` does."""
    return {
        "name": "blosc",
        "configuration": {
            "cname": codec,
            "clevel": LEVELS[codec],
            "shuffle": "shuffle",
            "typesize": itemsize,
            "blocksize": BLOSC_BLOCK_BYTES,
        },
    }
