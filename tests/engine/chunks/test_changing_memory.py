"""Whatever commits verifies, even if the state changes while it is saved."""

import hashlib
import threading

import numpy as np
import pytest

import zckpt
from tests.support.places import each_encoding, new_place
from zckpt.format import compression, digests


@pytest.mark.parametrize("kind", ["file", "s3"])
@each_encoding
@pytest.mark.parametrize("changes_back", [False, True])
def test_digests_and_stored_bytes_come_from_one_copy(kind, encoding, changes_back, monkeypatch, request):
    place = new_place(kind, request)
    values = np.zeros(3 << 19, np.uint8)

    def while_the_state_changes(function):
        def call(data, *arguments):
            assert not np.shares_memory(np.frombuffer(data, np.uint8), values)
            values[::1000] += 1
            result = function(data, *arguments)
            values[::1000] -= changes_back
            return result

        return call

    with monkeypatch.context() as patch:
        for module, name in [(digests, "sha256_blocks"), (digests, "xxh3_blocks"), (compression, "compress")]:
            patch.setattr(module, name, while_the_state_changes(getattr(module, name)))
        zckpt.save(place.url, {"replay": values}, **encoding, **place.options)
    assert zckpt.verify(place.url, **place.options).problems == []
    zckpt.load(place.url, {"replay": values}, **place.options)


@pytest.mark.parametrize(
    ("size", "block"), [(1, 16), (500, 48), (700, 192), (5000, 1024), (3 << 18, 1 << 18), ((1 << 20) + 77, 1 << 18)]
)
def test_hashing_while_copying_gives_the_digests_of_the_copy(size, block):
    values, stop = np.random.default_rng(size).integers(0, 256, size, np.uint8), threading.Event()
    copy = memoryview(bytearray(size))
    digests.copy_sha256_blocks(values.data, block, copy)
    assert copy == values.data

    def change():
        while not stop.is_set():
            np.add(values, 1, out=values)

    thread = threading.Thread(target=change)
    thread.start()
    try:
        for _ in range(3):
            found = digests.copy_sha256_blocks(values.data, block, copy)
            assert found == [hashlib.sha256(copy[at : at + block]).hexdigest() for at in range(0, size, block)]
    finally:
        stop.set()
        thread.join()
