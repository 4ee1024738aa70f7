"""What the header of a safetensors file consists of."""

import msgspec

from zckpt.format.dtypes import FLOAT4_PAIRS
from zckpt.format.limits import Shape, Size

METADATA = "__metadata__"
LENGTH_BYTES = 8
# The library refuses a longer header.
MAX_HEADER_BYTES = 100_000_000
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": FLOAT4_PAIRS,  # but its shapes count numbers, not pairs
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


class Entry(msgspec.Struct, frozen=True):
    """A tensor in the header. Its offsets count from the end of the header."""

    dtype: str
    shape: Shape
    data_offsets: tuple[Size, Size]


def library_of(metadata: dict[str, str]) -> str:
    """The library whose tensors a file with this metadata holds."""
    return "torch" if metadata.get("format", "pt") == "pt" else "numpy"
