"""The limits of the specification. Readers refuse what exceeds them before they allocate; writers never exceed them."""

from typing import Annotated

from msgspec import Meta

MAX_INTEGER = 2**53 - 1
MAX_MANIFEST_BYTES = 256 << 20
MAX_PART_BYTES = 1 << 30
MAX_RANKS = 1 << 20
MAX_TENSORS = 1_000_000
MAX_AXES = 32
MAX_CHUNKS = 1 << 24
MAX_OWNERS = 1 << 20
MAX_NESTING = 128
#: Not the specification's: the levels that a save accepts. A key starts counting anew, so its nodes lie twice as deep.
MAX_DEPTH = MAX_NESTING // 2
MAX_KEY_BYTES = 1024
MIN_BLOCK_BYTES = 16
MAX_BLOCK_BYTES = 4 << 20
MAX_COMPRESSED_CHUNK_BYTES = 256 << 20

Size = Annotated[int, Meta(ge=0, le=MAX_INTEGER)]
Positive = Annotated[int, Meta(ge=1, le=MAX_INTEGER)]
Shape = Annotated[tuple[Size, ...], Meta(max_length=MAX_AXES)]
