"""Real ranks write real files, which the safetensors library then reads."""

import contextlib
import errno
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import zckpt
from tests.support.ranks import Died, Raised, on_ranks, outcomes
from zckpt.convert.formats.hf_export import writing
from zckpt.convert.formats.hf_export.protocol import Export, export
from zckpt.convert.formats.hf_export.segments import ALIGNMENT
from zckpt.engine.ranks.team import Team
from zckpt.engine.state.adapter import Adapter
from zckpt.runtime import current_runtime

library = pytest.importorskip("safetensors.numpy")


def weights(seed=0):
    random = np.random.default_rng(seed)
    return {
        "rows": random.random((1501, 777), np.float32),
        "columns": random.integers(0, 1 << 15, (3000, 1001), np.int16),
        "everywhere": random.random((3000, 1000), np.float32),
        "odd": random.integers(0, 255, (5, 3, 7), np.uint8),
        "scalar": np.array(seed + 1.5),
        "empty": np.zeros((0, 3), np.float32),
    }


def share(arrays, rank, size):
    state = dict(arrays)
    for name, axis in {"rows": 0, "columns": 1, "odd": 1}.items():
        if name in arrays:
            pieces = np.array_split(arrays[name], size, axis)
            offset = [0] * arrays[name].ndim
            offset[axis] = sum(piece.shape[axis] for piece in pieces[:rank])
            state[name] = zckpt.Shard(pieces[rank], shape=arrays[name].shape, offset=offset)
    return state


def write(folder, arrays, config="new", limit=1 << 40):
    team = Team(current_runtime().communicator(None, None))
    state = share(arrays, team.rank, team.size)
    job = Export(
        folder=folder,
        tensors={name: Adapter(team.size).tensor(value, name) for name, value in state.items()},
        max_shard_size=limit,
        summary={},
        write_companions=lambda draft: Path(draft, "config.json").write_text(config),
    )
    export(team, lambda: job)


def assert_holds(folder, arrays):
    found = {}
    for file in folder.glob("*.safetensors"):
        found |= library.load_file(file)
    np.testing.assert_equal(found, arrays)


def counting_writes(folder, arrays):
    calls = []
    pwrite = os.pwrite

    def counted(fd, data, offset):
        calls.append((offset, len(data)))
        return pwrite(fd, data, offset)

    with mock.patch("os.pwrite", counted):
        write(folder, arrays)
    return calls


def failing(rank, folder, guilty, *patch):
    """The error on this rank, when one rank has the patch."""
    fault = mock.patch(*patch) if rank == guilty else contextlib.nullcontext()
    with fault, pytest.raises(zckpt.CheckpointError) as caught:
        write(folder, weights(1))
    return str(caught.value)


def scenarios(rank, root):
    found = {"calls": counting_writes(root / "one", weights())}
    found["replica calls"] = counting_writes(root / "replicas", {"everywhere": weights()["everywhere"]})
    with mock.patch.object(writing, "_ROUND_BYTES", 1 << 20):
        write(root / "shards", weights(), limit=7_000_000)
    disk_error = mock.Mock(side_effect=OSError(errno.EIO, "Input/output error"))
    found["write"] = failing(rank, root / "one", 1, "os.pwrite", disk_error)
    found["sync"] = failing(rank, root / "one", 2, "os.fsync", disk_error)
    found["read"] = failing(rank, root / "one", 1, "zckpt.convert.formats.hf_export.writing.Writer._read", disk_error)
    found["lost"] = failing(rank, root / "one", 2, "os.pwrite", lambda fd, data, offset: len(data))
    with mock.patch("zckpt.storage.local.storage._VISIBILITY_SECONDS", 0):
        found["unshared"] = failing(rank, root / "one", 1, "os.path.isdir", lambda path: False)
    with pytest.raises(zckpt.CheckpointError, match="disagree on the folder"):
        write(root / f"own{rank}", weights())
    with pytest.raises(zckpt.StateMismatchError, match="Rank 0 and rank 1 differ in the presence, dtype or shape"):
        write(root / "stages", {f"stage{rank}": np.ones(2)})
    with pytest.raises(zckpt.StateMismatchError, match=r"0 of them hold the element \[3\]"):
        write(root / "gap", {"w": zckpt.Shard(np.ones(1), shape=(4,), offset=(rank,))})
    return found


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    pytest.importorskip("torch")
    root = tmp_path_factory.mktemp("export")
    return root, on_ranks(3, scenarios, root)


def test_the_library_reads_what_the_ranks_wrote(run):
    root, _ = run
    assert_holds(root / "shards", weights())
    assert len(list(root.glob("shards/model-*-of-00004.safetensors"))) == 4


def test_each_page_has_one_writer_and_columns_take_few_calls(run):
    root, found = run
    calls = sorted(call for one in found for call in one["calls"])
    assert len(calls) < 20
    assert all(offset % ALIGNMENT == 0 for offset, _ in calls)
    ends = [offset + length for offset, length in calls]
    assert ends == [offset for offset, _ in calls[1:]] + [(root / "one/model.safetensors").stat().st_size]


def test_replicas_share_the_work(run):
    assert [len(one["replica calls"]) for one in run[1]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("write", "Input/output error"),
        ("sync", "Input/output error"),
        ("read", "Input/output error"),
        ("lost", "does not see what rank 2 wrote"),
        ("unshared", "storage that all ranks share"),
    ],
)
def test_one_ranks_failure_is_everyones_and_the_old_export_stays(run, failure, message):
    root, found = run
    (error,) = {one[failure] for one in found}
    assert message in error
    assert sorted(os.listdir(root)) == ["one", "replicas", "shards"]
    assert_holds(root / "one", weights())


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_leaves_the_old_export_and_the_next_one_cleans_up(tmp_path, victim):
    pytest.importorskip("torch")

    def job(rank):
        if rank == victim:
            os.pwrite = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        write(tmp_path / "model", weights(1))

    write(tmp_path / "model", SMALL, "old")
    found = outcomes(2, job)
    assert isinstance(found[victim], Died)
    assert isinstance(found[1 - victim], Raised)
    assert issubclass(found[1 - victim].kind, zckpt.CheckpointError)
    assert_holds(tmp_path / "model", SMALL)
    assert (tmp_path / "model/config.json").read_text() == "old"
    write(tmp_path / "model", SMALL)
    assert os.listdir(tmp_path) == ["model"]


SMALL = {"a": np.arange(4.0), "b": np.arange(3.0)}
NEWER = {"a": np.ones(4), "b": np.ones(3)}


@pytest.mark.parametrize("is_cwd", [False, True])
@pytest.mark.parametrize("old_limit", [None, 1, 100])
@pytest.mark.parametrize(("new_limit", "config"), [(1, "new"), (100, "new"), (100, "old")])
def test_the_folders_other_files_stay(tmp_path, monkeypatch, is_cwd, old_limit, new_limit, config):
    folder = tmp_path / "model"
    (folder / "checkpoint-1").mkdir(parents=True)
    for name in ("tokenizer.json", "config.json", "checkpoint-1/state"):
        (folder / name).write_text("old")
    if old_limit:
        write(folder, SMALL, "old", old_limit)
    if is_cwd:
        monkeypatch.chdir(folder)
    write(folder, NEWER, config, new_limit)
    write(tmp_path / "fresh", NEWER, config, new_limit)
    assert set(os.listdir(folder)) == {*os.listdir(tmp_path / "fresh"), "tokenizer.json", "checkpoint-1"}
    assert_holds(folder, NEWER)
    assert (folder / "config.json").read_text() == config
    assert (folder / "checkpoint-1/state").read_text() == "old"
    assert os.path.isdir(os.getcwd())


@pytest.mark.parametrize("failing_call", range(9))  # the first only tries whether renames work
def test_an_export_in_the_working_directory_comes_back_if_a_rename_fails(tmp_path, monkeypatch, failing_call):
    write(tmp_path, SMALL, "old", 1)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.chdir(tmp_path)
    effects = [mock.DEFAULT] * 20
    effects[failing_call] = OSError(errno.EIO, "Input/output error")
    with mock.patch("os.rename", wraps=os.rename, side_effect=effects), pytest.raises(zckpt.CheckpointError):
        write(tmp_path, NEWER, "new", 1)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_cache_of_the_hub_is_not_written_to(tmp_path):
    with pytest.raises(zckpt.CheckpointError, match="would pass for the published model"):
        write(tmp_path / "models--org--name/snapshots/0123", SMALL)
    assert not os.listdir(tmp_path)


def test_an_adapter_that_stays_in_the_folder_is_named(tmp_path, caplog):
    (tmp_path / "adapter_config.json").write_text("{}")
    write(tmp_path, SMALL)
    assert "apply on top of the new weights" in caplog.text


def test_a_configuration_comes_back_if_the_weights_cannot_follow_it(tmp_path):
    (tmp_path / "config.json").write_text("old")
    seen = []

    def full_for_weights(_source, target):
        if not target.endswith(".safetensors"):
            return mock.DEFAULT
        seen.append((tmp_path / "config.json").read_text())
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        mock.patch("os.link", wraps=os.link, side_effect=full_for_weights),
        mock.patch("os.rename", wraps=os.rename, side_effect=full_for_weights),
        pytest.raises(zckpt.CheckpointError, match="No space"),
    ):
        write(tmp_path, SMALL)
    assert seen[-1] != "old"
    assert os.listdir(tmp_path) == ["config.json"]
    assert (tmp_path / "config.json").read_text() == "old"
