from zckpt.format.dtypes import Array

XXH3_SHORTEST: int

def is_worth_mapping(path: bytes, /) -> bool: ...
def run(
    jobs: list[tuple[int, int, int, int]],
    targets: list[tuple[Array, int, int]],
    block_size: int,
    wide_from: int,
    scratch: memoryview,
    may_map: bool,
    /,
) -> bytes | None: ...
