"""Fuzz the compiled modules against Python: `python fuzz.py FOLDER_OF_MODULES TARGET FIRST_SEED COUNT`.

`test_sanitized.py` builds the modules and runs this. The last line that it prints has the seed of a failure.
"""

import hashlib
import importlib.util
import math
import os
import random
import sys
import tempfile

import numpy as np
import xxhash

MODULES = ("zckpt.format._sha256", "zckpt.engine.chunks.native._reader")


def wide_from(rng):
    return rng.choice([1, 17, rng.randint(2, 16)]) if sys.modules[MODULES[0]].HAS_NARROW else 1


def near_an_edge(rng, most):
    """A length, often beside one at which a hash changes course."""
    edge = rng.choice([1, 8, 64, 1024]) * rng.randint(0, 20) + rng.randint(-2, 2)
    return min(most, max(1, rng.choice([edge, rng.randint(1, most)])))


def exact(data):
    """In an allocation of just that size, so that the sanitizer sees any byte past it."""
    return np.frombuffer(data, np.uint8).copy()


def sha256(rng):
    """Any number of blocks of any size, on each mix of the kernels, against hashlib."""
    block = near_an_edge(rng, 700)
    data = exact(rng.randbytes(rng.choice([0, 1, 15, 16, rng.randint(0, 80)]) * block + rng.randrange(block)))
    copy = [np.zeros_like(data)] * rng.randint(0, 1)
    found = sys.modules[MODULES[0]].digests(data, block, wide_from(rng), *copy)
    assert found == b"".join(hashlib.sha256(data[at : at + block]).digest() for at in range(0, len(data), block))
    assert all(np.array_equal(one, data) for one in copy)


def random_target(rng, data):
    """A target that may reach past both ends of the data, the memory around it, and what that must become."""
    rows = rng.choice([1, rng.randint(1, 60)])
    width = near_an_edge(rng, 2 * len(data) // rows + 1)
    first = rng.choice([0, rng.randint(-len(data), len(data))])
    stride = width + rng.choice([0, rng.randint(0, width)])
    shift, direction = rng.choice([0, rng.randint(0, 40)]), rng.choice([1, -1])
    memory = np.full((rows, shift + width), 7, np.uint8)
    expected = memory.copy()
    places = first + stride * np.arange(rows)[:, None] + np.arange(width)
    is_inside = (places >= 0) & (places < len(data))
    expected[::direction, shift:][is_inside] = data[places[is_inside]]
    is_run = rows == 1 and rng.random() < 0.5
    return (memory[::direction, shift:], first, 0 if is_run else stride), memory, expected


def batches(rng):
    """Any ranges and targets, mapped or read, against slices of the file. Some files end too early."""
    is_sha, is_large = rng.random() < 0.5, rng.random() < 0.2
    block = 240 + near_an_edge(rng, 100_000 if is_large else 3000)
    contents = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, 700_000, np.uint8)
    jobs, targets, expected, end = [], [], b"", 0
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(rng.randint(1, 2 if is_large else 20)):
            whole_blocks = rng.choice([0, 300_000 // block + 1]) if is_large else rng.randint(0, 9)
            length = whole_blocks * block + rng.choice([block, rng.randint(1 if is_sha else 241, block)])
            offset = rng.randint(0, 100_000)
            data, end = contents[offset : offset + length], max(end, offset + length)
            own = [random_target(rng, data) for _ in range(rng.choice([0, 1, 1, 1, 3]))]
            jobs.append((file.fileno(), offset, length, len(own)))
            targets += own
            algorithm = hashlib.sha256 if is_sha else xxhash.xxh3_64
            expected += b"".join(algorithm(data[at : at + block]).digest() for at in range(0, length, block))
        is_cut = rng.random() < 0.15
        file.write(contents[: rng.randrange(end) if is_cut else end])
        scratch = np.empty(block * rng.randint(1, 20) + rng.randrange(block), np.uint8)
        arguments = block, wide_from(rng) if is_sha else 0, scratch, rng.random() < 0.7
        found = sys.modules[MODULES[1]].run(jobs, [target for target, _, _ in targets], *arguments)
    if is_cut:  # A mapping shows zeros up to the end of the last page, and those have another digest.
        assert found != expected or not contents[end - 1]
    else:
        assert found == expected
        assert all(np.array_equal(memory, right) for _, memory, right in targets)


def random_shard(rng, values):
    """Arguments for a Shard of one box, in memory that may have gaps or another order."""
    box = [sorted(rng.sample(range(size + 1), 2)) if rng.random() < 0.5 else (0, size) for size in values.shape]
    wanted = values[tuple(slice(*side) for side in box)]
    memory = np.zeros([size + (rng.random() < 0.2) for size in wanted.shape], values.dtype, rng.choice("CCCCF"))
    return memory, tuple(slice(size) for size in wanted.shape), [start for start, _ in box], wanted


def loads(rng):
    """Whole loads, with the compiled reader and with the Python one, of any box of any checkpoint."""
    import zckpt
    from zckpt.engine.chunks import native

    shape = [rng.randint(1, rng.choice([4, 40, 900])) for _ in range(rng.randint(1, 4))]
    while math.prod(shape) > 600_000:
        shape[shape.index(max(shape))] //= 2
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, 1 << 62, shape).astype(rng.choice("BHIQ"))
    memory, inside, offset, wanted = random_shard(rng, values)
    native._FEWEST_BYTES, results = 0, []
    with tempfile.TemporaryDirectory() as folder:
        zckpt.save(f"{folder}/c", {"w": values}, packed=rng.random() < 0.5)
        if rng.random() < 0.6:
            axis, ranks = rng.randrange(len(shape)), rng.randint(2, 3)
            zckpt.reshard(f"{folder}/c", f"{folder}/d", world_size=ranks, axis=axis, rechunk=True)
        for reader in (None, sys.modules[MODULES[1]]):
            native.reader, filled = reader, memory.copy("K")
            state = {"w": zckpt.Shard(filled[inside], shape=shape, offset=offset)}
            zckpt.load(f"{folder}/{max(os.listdir(folder))}", state, reshard=True)
            results.append(filled)
    assert np.array_equal(*results)
    assert np.array_equal(results[1][inside], wanted)


def main(folder, target, first_seed, count):
    for name in MODULES:
        spec = importlib.util.spec_from_file_location(name, f"{folder}/{name}.so")
        sys.modules[name] = importlib.util.module_from_spec(spec)
    os.fsync = lambda fd: None
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        print(seed, flush=True)
        {"sha256": sha256, "batches": batches, "loads": loads}[target](random.Random(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
