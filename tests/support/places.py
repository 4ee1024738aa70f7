"""A folder or an S3 prefix that a test can look into and damage on its own; and a state to put there."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.support.minio import Endpoint
from zckpt.storage import base, locate

ENCODINGS = {
    "plain": {},
    "packed": {"packed": True},
    "zstd": {"compression": "zstd"},
    "packed-lz4": {"packed": True, "compression": "lz4"},
}
each_encoding = pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)
on_both = pytest.mark.parametrize("place", ["file", "s3"], indirect=True)


@dataclass(frozen=True)
class Place:
    url: str
    server: Endpoint | None = None

    def __truediv__(self, name):
        return Place(f"{self.url}/{name}", self.server)

    @property
    def options(self):
        return {"storage_options": self.server.options if self.server else None}

    @property
    def storage(self):
        return locate(self.url, **self.options)

    def names(self):
        if self.server:
            return self.server.names(self.url)
        files = (f"{folder}/{name}" for folder, _, names in os.walk(self.url) for name in names)
        return sorted(os.path.relpath(file, self.url) for file in files)

    def chunks(self):
        return [name for name in self.names() if "/c." in name or name.endswith(".bin")]

    def read(self):
        return self.server.get(self.url) if self.server else Path(self.url).read_bytes()

    def write(self, data):
        if self.server:
            return self.server.put(self.url, data)
        Path(self.url).parent.mkdir(parents=True, exist_ok=True)
        return Path(self.url).write_bytes(data)

    def delete(self):
        return self.server.delete(self.url) if self.server else os.unlink(self.url)

    def damage(self):
        """Flip a bit in one of the chunks below, and return that file's name."""
        file = self / (name := self.chunks()[-1])
        data = bytearray(file.read())
        data[-1] ^= 1
        file.write(bytes(data))
        return name

    def save(self, seed, **options):
        return zckpt.save(self.url, state(seed), **(self.options | options))

    def seed(self):
        """Which `state` lies here. Fails unless the checkpoint verifies, and loads as exactly that one."""
        assert zckpt.verify(self.url, **self.options).problems == []
        loaded = state(0)
        zckpt.load(self.url, loaded, reshard=True, **self.options)
        return seed_of(loaded)


def new_place(kind, request):
    if kind == "file":
        return Place(os.path.realpath(request.getfixturevalue("tmp_path_factory").mktemp("place")))
    server = request.getfixturevalue("s3")
    return Place(server.new_url(), server)


@pytest.fixture
def place(request):
    """On MinIO, unless the test says otherwise."""
    return new_place(getattr(request, "param", "s3"), request)


def state(seed):
    random = np.random.default_rng(seed)
    return {"w": random.random((300, 250), np.float32), "opt": {"m": random.integers(0, 99, 7)}, "seed": seed}


def seed_of(loaded):
    np.testing.assert_equal(loaded, state(loaded["seed"]))
    return loaded["seed"]


def sweep_later(directory):
    """Sweep as a job would that comes long after every attempt has fallen silent."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "ABANDONED_SECONDS", -60.0)
        directory.storage.sweep()
