import numpy as np

import zckpt

BLOCK = 256 << 10
STATE = {
    # Eight blocks, which deflate only a little.
    "big": np.random.default_rng(0).random((512, 1024), np.float32),
    "nested": {"a name, é?#%": np.arange(5), "zeros": np.zeros(100_000)},
    "step": 7,
}


def blank():
    nested = {name: np.full_like(value, -1) for name, value in STATE["nested"].items()}
    return {"big": np.full_like(STATE["big"], -1), "nested": nested, "step": 0}


def loaded(source, **options):
    state = blank()
    assert zckpt.load(source, state, **options).verified
    return state


def assert_reads_right(source, copy, **options):
    """By each of the four ways."""
    np.testing.assert_equal(loaded(source, **options), STATE)
    opened = zckpt.open(source, **options)
    for rows in (slice(400, 410), slice(3, 5)):
        np.testing.assert_equal(opened["big"][rows], STATE["big"][rows])
    assert zckpt.verify(source, **options).problems == []
    zckpt.copy(source, copy, **options)
    np.testing.assert_equal(loaded(copy), STATE)


def big_file(checkpoint):
    return max((path for path in checkpoint.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)
