"""Loads on ranks that are threads, each with a copy of the checkpoint that stands for what its node sees."""

import contextlib
import hashlib
import logging
import re
import shutil
import threading
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import xxhash

import zckpt
from tests.engine.samples import ENCODINGS, Forgery, flip, on_threads, save_on_threads
from tests.support.disk import skip_fsync
from zckpt.engine.load.protocol import Load, LoadRequest
from zckpt.engine.load.sharing import division, prefetch, reading
from zckpt.engine.ranks import exchange
from zckpt.engine.state.adapter import Adapter
from zckpt.errors import UsageError
from zckpt.plan.sharing import turns
from zckpt.storage import locate
from zckpt.storage.local.storage import LocalStorage

SHAPE = (12, 8)
A, B = (np.arange(96, dtype="int32").reshape(SHAPE) + offset for offset in (1, 1000))
SIZE = 4

either_way = pytest.mark.parametrize("share_reads", [False, True], ids=["own reads", "shared reads"])


@pytest.fixture(autouse=True)
def small_turns(monkeypatch):
    """Blocks have 32 bytes here, and all else shrinks with them."""
    skip_fsync(monkeypatch)
    monkeypatch.setenv("ZCKPT_THREADS", "2")
    monkeypatch.setattr(turns, "TURN_BYTES", 64)
    monkeypatch.setattr(division, "_FILE_OVERHEAD", 32)
    monkeypatch.setattr(division, "_PACKED_OVERHEAD", 4)
    monkeypatch.setattr(reading, "_FETCH_BYTES", 128)
    monkeypatch.setattr(reading, "_UNPACK_BYTES", 128)
    monkeypatch.setattr(exchange, "_WINDOW_BYTES", 128)


def shard(values, rows=slice(0, 12), columns=slice(0, 8)):
    return zckpt.Shard(values[rows, columns].copy(), shape=SHAPE, offset=(rows.start, columns.start))


def save(path, **options):
    halves = [slice(0, 6), slice(6, 12)]
    return save_on_threads(
        path, [{"a": shard(A, rows), "b": shard(B, rows)} for rows in halves], block_size=32, **options
    )


class NodeStorage(LocalStorage):
    """Reads the chunks from a node's own copy, and counts their bytes."""

    def __init__(self, path, copy=None):
        super().__init__(str(path))
        self.copy, self.read_bytes = locate(copy or path, None), Counter()

    def committed(self):
        return self

    @contextlib.contextmanager
    def open(self, key, ranges):
        if not key.endswith(".json"):
            self.read_bytes.update((key, at) for start, stop in ranges for at in range(start, stop))
        with self.copy.open(key, ranges) as read_into:
            yield read_into


def load(storages, states, each=lambda rank: {}, **options):
    """Each rank's report or error."""

    def run(team):
        own = options | each(team.rank)
        request = LoadRequest(path=storages[team.rank], state=states[team.rank], reshard=True, **own)
        try:
            return Load(team, Adapter(team.size), request).run()
        except zckpt.CheckpointError as error:
            return error

    return on_threads(len(states), run)


def elements(value):
    local = getattr(value, "local", value)
    return [np.asarray(piece).tolist() for piece in (local if isinstance(local, list) else [local])]


def contents(states):
    return [{name: elements(value) for name, value in state.items()} for state in states]


def _scattered(values, rank):
    rows = [[0, 7], [1, 2, 7], [], [11]][rank]
    return zckpt.Shard([values[row : row + 1].copy() for row in rows], shape=SHAPE, offset=[(row, 0) for row in rows])


LAYOUTS = {
    "replicas": lambda values, rank: values.copy(),
    "columns": lambda values, rank: shard(values, columns=slice(2 * rank, 2 * rank + 2)),
    "halves": lambda values, rank: shard(values, [slice(0, 6), slice(6, 12), slice(0, 0), slice(12, 12)][rank]),
    "replicated columns": lambda values, rank: shard(values, columns=slice(rank % 2 * 4, rank % 2 * 4 + 4)),
    "flat": lambda values, rank: zckpt.FlatShard(
        values.ravel()[27 * rank : 27 * rank + 27].copy(), shape=SHAPE, start=27 * rank
    ),
    "whole beside shards": lambda values, rank: shard(values, slice(3 * rank, 3 * rank + 3)) if rank else values.copy(),
    "scattered rows": _scattered,
}


def states_of(layout, factor=1):
    return [{"a": LAYOUTS[layout](A * factor, rank), "b": LAYOUTS[layout](B * factor, rank)} for rank in range(SIZE)]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_shared_reads_each_byte_is_read_by_one_rank_and_all_get_their_values(tmp_path, layout, encoding, caplog):
    path = save(tmp_path / "c", **ENCODINGS[encoding])
    for verify, passes in (("full", 2), ("fast", 1)):
        storages, states = [NodeStorage(path) for _ in range(SIZE)], states_of(layout, 0)
        reports = load(storages, states, share_reads=True, verify=verify)
        assert contents(states) == contents(states_of(layout))
        assert set(sum((storage.read_bytes for storage in storages), Counter()).values()) == {passes}

        alone = [NodeStorage(path) for _ in range(SIZE)]
        unshared = load(alone, states := states_of(layout, 0), verify=verify)
        assert contents(states) == contents(states_of(layout))
        assert [report.bytes for report in reports] == [report.bytes for report in unshared]
        assert all(set(one.read_bytes) <= set(other.read_bytes) for one, other in zip(storages, alone, strict=True))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_rank_begins_to_fetch_without_waiting_for_the_turns_before_its_own(tmp_path):
    all_have_asked = threading.Event()
    asking = set()

    class Waiting(NodeStorage):
        def open(self, key, ranges):
            asking.add(id(self))
            if len(asking) == SIZE:
                all_have_asked.set()
            assert all_have_asked.wait(30), "some ranks wait for these blocks before they ask for their own"
            return super().open(key, ranges)

    path = save(tmp_path / "c")
    load([Waiting(path) for _ in range(SIZE)], states := states_of("replicas", 0), share_reads=True, verify="fast")
    assert contents(states) == contents(states_of("replicas"))


def test_reads_are_shared_when_the_main_thread_has_ended_and_pools_refuse_work(tmp_path, monkeypatch):
    class Refusing(prefetch.ThreadPoolExecutor):
        def submit(self, *_):
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    monkeypatch.setattr(prefetch, "ThreadPoolExecutor", Refusing)
    load([save(tmp_path / "c")] * SIZE, states := states_of("replicas", 0), share_reads=True)
    assert contents(states) == contents(states_of("replicas"))


def blocks_with_only_a_wrong_sha256(path):
    """Spoils one digest at a time, as if someone had changed a block and made its XXH3 fit."""
    forgery = Forgery(path)
    for name in ("a", "b"):
        for entry in forgery.entries(name):
            for number, right in enumerate(entry["sha256"]):
                entry["sha256"][number] = hashlib.sha256(b"other").hexdigest()
                forgery.write()
                yield name, 6 * entry["chunk"][0] + number
                entry["sha256"][number] = right


@either_way
def test_one_rank_checks_each_needed_sha256_though_states_patterns_and_names_differ(tmp_path, share_reads):
    path = save(tmp_path / "c")
    options = [{"include": "a"}, {"rename": {"a": "x", "b": "y"}}, {}, {"exclude": "a"}]

    def new_states():
        zeros = np.zeros(SHAPE, "int32")
        return [
            {"a": zeros.copy(), "b": zeros.copy()},
            {"x": shard(zeros, columns=slice(0, 3)), "y": shard(zeros, slice(0, 5))},
            {"a": shard(zeros, slice(2, 9)), "b": shard(zeros, slice(0, 5))},
            {"a": zeros.copy(), "b": shard(zeros, slice(4, 10), slice(1, 2))},
        ]

    for name, row in blocks_with_only_a_wrong_sha256(path):
        found = load([path] * SIZE, states := new_states(), options.__getitem__, share_reads=share_reads)
        if name == "b" and row >= 10:  # which no rank wants
            assert {type(one) for one in found} == {zckpt.LoadReport}
            assert elements(states[1]["x"]) == [A[:, :3].tolist()]
            continue
        assert {type(one) for one in found} == {zckpt.CorruptCheckpointError}
        assert re.fullmatch(r"On rank \d: .* SHA-256.* checkpoint\.", str(found[0])), "exactly one rank checks it"
        assert contents(states) == contents(new_states())


@dataclass
class Built:
    values: np.ndarray


@either_way
def test_no_object_is_built_from_new_tensors_before_all_ranks_have_checked_them(tmp_path, share_reads):
    built = []
    zckpt.register_type(
        Built, "tests.Built", encode=lambda one: one.values, decode=lambda values: built.append(values.tolist())
    )
    path = save_on_threads(tmp_path / "c", [{"new": Built(A)}], block_size=32)
    load([path] * SIZE, [{"new": None} for _ in range(SIZE)], share_reads=share_reads)
    assert built == [A.tolist()] * SIZE

    built.clear()
    forgery = Forgery(path)
    (entry,) = forgery.entries(*forgery.manifest["tensors"])
    flip(path / entry["file"], at=-1)
    entry["xxh3"][-1] = xxhash.xxh3_64_hexdigest((path / entry["file"]).read_bytes()[-32:])
    forgery.write()
    found = load([path] * SIZE, [{"new": None} for _ in range(SIZE)], share_reads=share_reads)
    assert {type(one) for one in found} == {zckpt.CorruptCheckpointError}
    assert built == []


@either_way
@pytest.mark.parametrize("encoding", ["plain", "packed-compressed"])
def test_damage_that_only_one_node_sees_leaves_all_states_as_they_were(tmp_path, encoding, share_reads):
    path = save(tmp_path / "c", **ENCODINGS[encoding])
    copy = shutil.copytree(path, tmp_path / "copy")
    entry = Forgery(path).entries("b")[-1]
    flip(copy / entry["file"], entry["offset"] + entry["length"] - 1)
    refusals = 0
    for unlucky in range(SIZE):
        storages = [NodeStorage(path, copy if rank == unlucky else None) for rank in range(SIZE)]
        found = load(storages, states := states_of("replicas", 0), share_reads=share_reads)
        is_refused = isinstance(found[0], zckpt.CorruptCheckpointError)
        refusals += is_refused
        assert contents(states) == contents(states_of("replicas", 0 if is_refused else 1))
        assert not is_refused or all(str(error).startswith(f"On rank {unlucky}: ") for error in found)
    assert refusals == (1 if share_reads else SIZE)


@pytest.mark.parametrize("verify", ["full", "fast"])
def test_blocks_that_are_damaged_on_their_way_are_read_from_storage(tmp_path, monkeypatch, caplog, verify):
    path, begin = save(tmp_path / "c"), exchange.Exchange._own_bytes
    monkeypatch.setattr(exchange.Exchange, "_own_bytes", lambda *args: memoryview(bytes(begin(*args))[:-1] + b"!"))
    load([path] * SIZE, states := states_of("columns", 0), share_reads=True, verify=verify)
    assert contents(states) == contents(states_of("columns"))
    assert "did not come intact" in caplog.text


@pytest.mark.parametrize(
    ("new", "verify", "kind"),
    [
        (False, "full", zckpt.CheckpointError),
        (True, "full", zckpt.CheckpointError),
        (True, "fast", zckpt.CheckpointError),
        (False, "fast", zckpt.PartialLoadError),
    ],
)
def test_a_rank_whose_storage_fails_is_named_on_all(tmp_path, new, verify, kind):
    class Failing(NodeStorage):
        def open(self, key, ranges):
            if self.read_bytes:
                raise OSError(5, "Input/output error")
            return super().open(key, ranges)

    path = save_on_threads(tmp_path / "c", [{"a": np.tile(A, (4, 1))}], block_size=32)
    states = [{"a": None if new else np.zeros((48, 8), "int32")} for _ in range(SIZE)]
    before = contents(states)
    storages = [Failing(path) if rank == 2 else path for rank in range(SIZE)]
    for error in load(storages, states, share_reads=True, verify=verify):
        assert type(error) is kind
        assert "On rank 2: Cannot read" in str(error)
        assert "Also failed" not in str(error)
    assert kind is zckpt.PartialLoadError or contents(states) == before


def test_damage_that_is_found_in_the_exchange_is_reported_as_damage(tmp_path):
    path = save(tmp_path / "c")
    flip(path / Forgery(path).entries("b")[-1]["file"], at=-1)
    found = load([path] * SIZE, states := [{"a": None, "b": None} for _ in range(SIZE)], share_reads=True)
    assert {type(one) for one in found} == {zckpt.CorruptCheckpointError}
    assert states == [{"a": None, "b": None}] * SIZE


@either_way
def test_ties_views_padding_and_new_tensors_share_blocks_with_plain_targets(tmp_path, share_reads):
    tied = A.copy()
    path = save_on_threads(tmp_path / "c", [{"a": tied, "tie": tied, "one": np.array(2.5), "b": B}], block_size=32)
    states = [
        {name: np.zeros(SHAPE, "int32") for name in ("a", "tie", "b")} | {"one": np.zeros(())} for _ in range(SIZE)
    ]
    states[1]["a"] = np.zeros((14, 9), "int32")
    states[2]["b"] = np.zeros(SHAPE[::-1], "int32")
    states[3]["a"] = states[3]["b"] = None
    options = [{}, {"pad": True}, {"derive": lambda saved: saved | {"b": saved["b"].T}}, {}]
    load([path] * SIZE, states, options.__getitem__, share_reads=share_reads)
    expected = [{"a": A, "tie": A, "b": B, "one": np.array(2.5)} for _ in range(SIZE)]
    expected[1]["a"], expected[2]["b"] = np.pad(A, [(0, 2), (0, 1)]), B.T
    assert contents(states) == contents(expected)


@pytest.mark.parametrize(
    ("values", "message"), [([True, None], "disagree on share_reads"), ([True, "yes"], "share_reads is 'yes'. Use")]
)
def test_share_reads_must_be_a_flag_and_the_same_on_all_ranks(tmp_path, values, message):
    states = states_of("replicas", 0)[:2]
    for error in load([save(tmp_path / "c")] * 2, states, lambda rank: {"share_reads": values[rank]}):
        assert isinstance(error, UsageError)
        assert message in str(error)
    assert contents(states) == contents(states_of("replicas", 0)[:2])
