"""What commits can be read, and what is refused is refused before anything is removed or written."""

import errno
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import zckpt
from tests.engine.samples import ENCODINGS, on_threads, save_on_threads, save_sample
from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks import team as team_module
from zckpt.engine.save.commit import check_rank_values
from zckpt.engine.save.protocol import Save, SaveRequest
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.tools import rewrite
from zckpt.format import index, limits
from zckpt.storage import locate
from zckpt.storage.local.sink import LocalSink
from zckpt.storage.local.storage import LocalStorage


class Key:
    """Distinct instances are saved alike."""


zckpt.register_type(Key, "tests.commit.Key", encode=lambda key: 0, decode=lambda value: "key")


def never(*_):
    pytest.fail("this comes only after every refusal")


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MANIFEST_BYTES", 5000)
    monkeypatch.setattr(limits, "MAX_PART_BYTES", 5000)


@pytest.mark.parametrize(
    ("state", "metadata", "cause"),
    [
        ({"w": np.empty((0, 2**30, 2**30), "uint8")}, {}, "'w'.*larger than the limit"),
        ({"x": bytes(5000)}, {}, "manifest would take"),
        ({}, {"x": bytes(5000)}, "manifest would take"),
        ({"x": zckpt.PerRank(bytes(5000))}, {}, "index would take"),
        ({"w": np.zeros(1000)}, {}, "index would take"),
        ({}, {"x": {Key(): 1, Key(): 2}}, "same key twice"),
        ({"x": zckpt.PerRank({Key(): 1, Key(): 2})}, {}, "same key twice"),
    ],
)
def test_what_a_reader_would_refuse_is_refused_first(tmp_path, small_limits, monkeypatch, state, metadata, cause):
    monkeypatch.setattr(LocalStorage, "begin", never)
    with pytest.raises(zckpt.CheckpointError, match=cause) as caught:
        save_on_threads(tmp_path / "c", [state] * 2, metadata=metadata, make_room=never)
    assert not isinstance(caught.value, zckpt.CorruptCheckpointError)


def test_a_refused_save_costs_a_run_no_checkpoint(tmp_path, small_limits, monkeypatch):
    with zckpt.CheckpointManager(tmp_path, keep=2, background=False) as run:
        for step in (1, 2):
            run.save(step, {"w": np.ones(2)})
        with pytest.raises(zckpt.CheckpointError, match="manifest would take"):
            run.save(3, {"x": bytes(5000)})
        (tmp_path / "step_00000004").write_text("in the way")
        with pytest.raises(zckpt.CheckpointExistsError):
            run.save(4, {"w": np.ones(2)})
        monkeypatch.setenv("ZCKPT_THREADS", "many")
        with pytest.raises(zckpt.CheckpointError, match="ZCKPT_THREADS"):
            run.save(5, {"w": np.ones(2)})
        assert run.steps() == [1, 2]


def test_no_room_is_made_on_storage_that_a_rank_cannot_see(tmp_path):
    class Elsewhere(LocalStorage):
        def join(self, ticket):
            raise FileNotFoundError(ticket)

    def run(team):
        storage = (Elsewhere if team.rank else LocalStorage)(str(tmp_path / "c"))
        job = Save(team, Adapter(2), SaveRequest(path=storage, state={}, make_room=never), 0.0)
        job.agree()
        with pytest.raises(zckpt.CheckpointError, match="not shared"):
            job.run()

    on_threads(2, run)


def test_a_disk_too_full_to_begin_gets_room_first(tmp_path):
    made = []

    class Full(LocalStorage):
        def begin(self, *args, **options):
            if not made:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().begin(*args, **options)

    save_on_threads(Full(str(tmp_path / "c")), [{"w": np.ones(2)}], make_room=lambda _, need: made.append(need))
    assert len(made) == 1
    assert zckpt.verify(tmp_path / "c").ok


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_no_part_is_larger_than_was_foreseen(tmp_path, encoding):
    source = Source.open(locate(save_sample(tmp_path / "c", **ENCODINGS[encoding])))
    manifest = source.manifest
    value_bytes = {rank: check_rank_values(source.rank_values(rank, ""), manifest.tensors) for rank in range(3)}
    foreseen = index.largest_part_sizes(manifest, value_bytes)
    assert list(foreseen) == [part.rank for part in manifest.parts]
    assert all(part.size <= foreseen[part.rank] < 2 * part.size for part in manifest.parts)


def test_a_rewrite_that_would_break_a_limit_writes_nothing(tmp_path, monkeypatch):
    source = save_sample(tmp_path / "c", packed=True)
    largest = max(part.stat().st_size for part in (source / "index").iterdir())
    monkeypatch.setattr(LocalSink, "write", never)
    monkeypatch.setattr(LocalSink, "link", never)
    monkeypatch.setattr(limits, "MAX_PART_BYTES", largest)
    with pytest.raises(zckpt.CheckpointError, match="index would take"):
        zckpt.reshard(source, tmp_path / "d", world_size=1, rechunk=True)
    with pytest.raises(zckpt.CheckpointError, match="index would take"):
        rewrite.repack(Source.open(locate(source)), locate(tmp_path / "d"), packed=False)
    monkeypatch.setattr(limits, "MAX_OWNERS", 10)
    with pytest.raises(zckpt.CheckpointError, match="more pieces"):
        zckpt.reshard(source, tmp_path / "d", world_size=11)
    assert [path.name for path in tmp_path.iterdir()] == ["c"]


def test_the_others_hear_heartbeats_while_rank_0_runs_hooks_sweeps_and_removes(tmp_path, monkeypatch):
    monkeypatch.setattr(team_module, "_MAX_HEARTBEAT_SECONDS", 0.001)
    heard, outcomes = threading.Event(), []

    def long_work(*_):
        for _ in range(3):  # more than the replies of earlier votes could account for
            heard.clear()
            outcomes.append(heard.wait(30))

    class Slow(LocalStorage):
        def begin(self, *args, **options):
            long_work()
            attempt = super().begin(*args, **options)
            commit = attempt.commit
            attempt.commit = lambda manifest: (commit(manifest), long_work())
            return attempt

    def run(team):
        broadcast = team.communicator.broadcast
        if team.rank:
            team.communicator.broadcast = lambda *args: (broadcast(*args), heard.set())[0]
        hooks = dict.fromkeys(("check_destination", "make_room", "after_commit"), long_work)
        job = Save(team, Adapter(2), SaveRequest(path=Slow(str(tmp_path / "c")), state={}, **hooks), 0.0)
        job.agree()
        job.run()

    on_threads(2, run)
    assert outcomes == [True] * 15


def test_one_of_several_jax_processes_may_load_but_saves_only_if_told_to(tmp_path, monkeypatch):
    """With a stand-in for the two attributes that `jax.distributed.initialize` sets."""
    jax_state = SimpleNamespace(client=None, num_processes=2)
    monkeypatch.setitem(sys.modules, "jax._src.distributed", SimpleNamespace(global_state=jax_state))
    zckpt.save(tmp_path / "before", {"w": np.ones(2)})
    jax_state.client = object()
    for save in (zckpt.save, zckpt.async_save):
        with pytest.raises(zckpt.CheckpointError, match=r"one of 2 under jax\.distributed.*ZCKPT_SAVE_ALONE=1"):
            save(tmp_path / "c", {})
    zckpt.load(tmp_path / "before", {"w": np.zeros(2)})
    monkeypatch.setenv("ZCKPT_SAVE_ALONE", "1")
    zckpt.save(tmp_path / "c", {})
