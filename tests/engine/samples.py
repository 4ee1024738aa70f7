"""Checkpoints for the tests of readers, made without torch, and the means to forge them."""

import functools
import hashlib
import itertools
import json
import queue
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import xxhash

import zckpt
from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.ranks.team import Team
from zckpt.engine.save.protocol import Save, SaveRequest
from zckpt.engine.state.adapter import Adapter
from zckpt.format.names import part_key
from zckpt.format.sealing import seal

ENCODINGS = {
    "plain": {},
    "packed": {"packed": True},
    "compressed": {"compression": "zstd"},
    "packed-compressed": {"packed": True, "compression": "lz4"},
}
WEIGHT = np.arange(70, dtype="float32").reshape(7, 10)
FLAT = np.arange(24, dtype="int16").reshape(4, 6)
BOXES = np.arange(16, dtype="uint8").reshape(4, 4)
HALF = np.linspace(-2, 2, 5).astype(ml_dtypes.bfloat16)
TENSORS = {
    "model/wte.weight": WEIGHT,
    "model/head.weight": WEIGHT,
    "model/half": HALF,
    "flat": FLAT,
    "boxes": BOXES,
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), "float32"),
    **{f"own/{rank}/seen": np.full(2, rank, "int64") for rank in range(3)},
}


class _Threads:
    """A communicator whose ranks are threads."""

    timeout = 120

    def __init__(self, rank, size, queues):
        self.rank, self.size, self._queues = rank, size, queues

    def _put(self, channel, peer, data):
        self._queues[channel, self.rank, peer].put(bytes(data))

    def _get(self, channel, peer):
        return self._queues[channel, peer, self.rank].get(timeout=self.timeout)

    def gather(self, data, phase):
        self._put("up", 0, data)
        return [self._get("up", peer) for peer in range(self.size)] if self.rank == 0 else []

    def broadcast(self, data, phase):
        for peer in range(self.size) if self.rank == 0 else ():
            self._put("down", peer, data)
        return self._get("down", 0)

    def send(self, data, peer):
        self._put("across", peer, data)
        return SimpleNamespace(wait=lambda: None)

    def receive(self, into, peer):
        return SimpleNamespace(wait=functools.cache(lambda: into.__setitem__(slice(None), self._get("across", peer))))

    def abandon(self):
        pass


def on_threads(size, function):
    """Each rank's result of `function(team)`, where the ranks are threads."""
    queues = {key: queue.SimpleQueue() for key in itertools.product(("up", "down", "across"), range(size), range(size))}
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, [Team(_Threads(rank, size, queues)) for rank in range(size)]))


def save_on_threads(path, states, *, block_size=16, **options):
    """The real save protocol, with a state for each rank. Small blocks let small tensors have several."""

    def run(team):
        job = Save(team, Adapter(team.size), SaveRequest(path=path, state=states[team.rank], **options), 0.0)
        job.agree()
        job.run()

    encoding = functools.partial(Encoding, block_size=block_size)
    with mock.patch("zckpt.engine.save.request.Encoding", encoding):
        on_threads(len(states), run)
    return path


def _state(rank):
    weight = zckpt.Shard(WEIGHT[3 * rank : 3 * rank + 3], shape=WEIGHT.shape, offset=(3 * rank, 0))
    start, stop = [(0, 5), (5, 19), (19, 24)][rank]
    box, offset = [(BOXES[:2], (0, 0)), (BOXES[2:, :2], (2, 0)), (BOXES[2:, 2:], (2, 2))][rank]
    return {
        "model": OrderedDict([("wte.weight", weight), ("head.weight", weight), ("half", HALF)]),
        "flat": zckpt.FlatShard(FLAT.reshape(-1)[start:stop], shape=FLAT.shape, start=start),
        "boxes": zckpt.Shard(box, shape=BOXES.shape, offset=offset),
        "scalar": TENSORS["scalar"],
        "empty": TENSORS["empty"],
        "own": zckpt.PerRank({"position": 10 * rank, "seen": TENSORS[f"own/{rank}/seen"]}),
        "values": {1: (2**70, -0.0, b"x"), range(3): [{"a"}, np.float16(2), 1j], "cut": slice(1, 2)},
    }


def save_sample(path, **options):
    """Three ranks' checkpoint of TENSORS, with every kind of layout, a tie, padding, and per-rank values."""
    return save_on_threads(path, [_state(rank) for rank in range(3)], step=7, metadata={"loss": 0.5}, **options)


def assert_same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def flip(file, at=0, bit=0):
    data = bytearray(file.read_bytes())
    data[at] ^= 1 << bit
    file.write_bytes(data)


class Forgery:
    """A checkpoint's manifest and parts as JSON. Edit them, and `write` gives the result valid digests."""

    def __init__(self, path):
        self.path = path
        self.manifest = json.loads((path / "manifest.json").read_bytes())
        del self.manifest["manifest_sha256"]
        ranks = [part["rank"] for part in self.manifest["parts"]]
        self.parts = {rank: json.loads((path / part_key(rank)).read_bytes()) for rank in ranks}

    def write_parts(self, garble=lambda data: data):
        for info, (rank, part) in zip(self.manifest["parts"], self.parts.items(), strict=True):
            data = garble(json.dumps(part).encode())
            (self.path / part_key(rank)).write_bytes(data)
            info.update(size=len(data), sha256=hashlib.sha256(data).hexdigest())

    def write_manifest(self, garble=lambda data: data):
        (self.path / "manifest.json").write_bytes(seal(garble(json.dumps(self.manifest).encode())))

    def write(self):
        self.write_parts()
        self.write_manifest()

    def entries(self, name):
        path = self.manifest["tensors"][name]["path"]
        return [entry for part in self.parts.values() for entry in part["arrays"].get(path, [])]

    def claim(self, name, shape, chunks):
        """Give a tensor another shape, with a layout and writers to match, and leave the index as it is."""
        tensors, layouts, writers = (self.manifest[table] for table in ("tensors", "layouts", "writers"))
        count = int(np.prod([-(-size // edge) for size, edge in zip(shape, chunks, strict=True)], dtype=object))
        writer = next(iter(writers[tensors[name]["writers"]]), [0])[0]
        cuts = [[[size, 1]] for size in shape]
        layouts.append({"kind": "mesh", "shape": shape, "cuts": cuts, "replicas": 1, "ranks": [[0, 0, 1, 1]]})
        writers.append([[writer, 0, 1, count]] if count else [])
        for info in [info for info in tensors.values() if info["path"] == tensors[name]["path"]]:
            info.update(shape=shape, chunks=chunks, layout=len(layouts) - 1, writers=len(writers) - 1)

    def replace_frame(self, entry, frame):
        """Put other bytes in the place of a compressed chunk that has a file of its own."""
        (self.path / entry["file"]).write_bytes(frame)
        entry.update(
            length=len(frame), sha256=[hashlib.sha256(frame).hexdigest()], xxh3=[xxhash.xxh3_64_hexdigest(frame)]
        )
