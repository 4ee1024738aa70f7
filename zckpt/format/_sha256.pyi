HAS_NARROW: bool
HAS_WIDE: bool

def digests(data: memoryview, block_size: int, wide_from: int, copy: memoryview = ..., /) -> bytes: ...
