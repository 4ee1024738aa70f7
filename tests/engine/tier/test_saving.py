import collections
import itertools
import shutil
import signal

import pytest

import zckpt
from tests.engine.tier.jobs import (
    error_of,
    files_in,
    folders_in,
    listed,
    names,
    require_checkpoint,
    require_step,
    state_of,
)
from tests.support.ranks import on_ranks
from zckpt.engine.run.trainers import TrainerManager
from zckpt.engine.tier import files
from zckpt.storage.local import sink

pytest.importorskip("torch")


def test_each_file_lies_on_as_many_nodes_as_there_are_copies(tmp_path):
    places = "abac"  # the first node has two ranks, which are not neighbours
    kinds = {"plain": {}, "packed": {"packed": True, "compression": "zstd"}, "three": {"local_copies": 3}}

    def job(rank):
        files._MESSAGE_BYTES = 10_000  # so that files begin and end inside messages
        for kind, options in kinds.items():
            with zckpt.CheckpointManager(None, keep=2, local=tmp_path / kind / places[rank], **options) as run:
                for step in (1, 2, 3):
                    run.save(step, state_of(step, rank, 4))
            assert run.steps() == [2, 3]

    on_ranks(4, job)
    for kind, options in kinds.items():
        nodes, copies = [tmp_path / kind / name for name in "abc"], options.get("local_copies", 2)
        assert [(listed(node), folders_in(node)) for node in nodes] == [([2, 3], names(2, 3))] * 3
        counts = collections.Counter(key for node in nodes for key in files_in(node / "step_00000003"))
        assert counts.pop("manifest.json") == 3
        assert set(counts.values()) == {copies}
        for survivors in itertools.combinations(nodes, 4 - copies):
            require_step(3, survivors, tmp_path / "laid")


@pytest.mark.parametrize("packed", [False, True])
def test_an_incremental_save_links_the_copies_too_unless_they_are_damaged(tmp_path, packed):
    def unchanged_files(rank, old, new):
        inodes = {path.stat().st_ino for path in files_in(tmp_path / str(rank) / names(old)[0]).values()}
        found = files_in(tmp_path / str(rank) / names(new)[0]).values()
        return [path for path in found if path.stat().st_ino in inodes and path.stat().st_size > 10_000]

    def job(rank):
        options = {"local": tmp_path / str(rank), "incremental": True, "packed": packed, "background": False}
        with zckpt.CheckpointManager(None, **options) as run:
            for step in (1, 2, 3):
                run.save(step, state_of(step, rank, 2))
            shared = unchanged_files(rank, 2, 3)
            for path in shared if rank else []:
                path.write_bytes(bytes(path.stat().st_size))
            run.save(4, state_of(4, rank, 2))
            return len(shared), len(unchanged_files(rank, 3, 4))

    # The second node's own file is written anew, and so is sent. Its damaged copy of the other's is sent again too.
    assert on_ranks(2, job) == [(2, 1), (2, 0)]
    require_step(4, [tmp_path / "1"], tmp_path / "laid")


def test_sigterm_to_one_rank_brings_the_step_to_the_directory_whether_or_not_it_was_saved_already(tmp_path):
    def job(rank):
        for last in (2, 3):
            options = {"durable_every": 100, "every_steps": 2, "save_on_sigterm": True}
            with zckpt.CheckpointManager(tmp_path / f"run{last}", local=tmp_path / f"{last}-{rank}", **options) as run:
                run.save(2, state_of(2, rank, 2))
                if rank == 1:
                    signal.raise_signal(signal.SIGTERM)
                run.save(last, state_of(last, rank, 2))
                assert run.should_stop
                run.wait()
                require_checkpoint(tmp_path / f"run{last}" / names(last)[0], last)

    on_ranks(2, job)


def alone(directory, local, **options):
    return zckpt.CheckpointManager(directory, local=local, local_copies=1, background=False, **options)


def test_what_is_not_the_runs_own_is_moved_aside_and_never_deleted(tmp_path):
    with alone(tmp_path / "first", tmp_path / "local") as run:
        run.save(5, state_of(5, 0, 1))
    with alone(tmp_path / "second", tmp_path / "local") as run, pytest.warns(RuntimeWarning, match="another run"):
        run.save(1, state_of(1, 0, 1))
    (aside,) = (tmp_path / "local").glob("other-run-*")
    assert (listed(aside), listed(tmp_path / "local")) == ([5], [1])
    require_checkpoint(aside / "step_00000005", 5)

    zckpt.save(tmp_path / "plain" / "step_00000009", state_of(9, 0, 1))
    with alone(None, tmp_path / "plain") as run, pytest.warns(RuntimeWarning, match="were moved to"):
        run.save(1, state_of(1, 0, 1))
    require_checkpoint(next((tmp_path / "plain").glob("other-run-*/step_00000009")), 9)


def test_a_job_that_another_has_overtaken_changes_nothing(tmp_path):
    first, second = alone(None, tmp_path), alone(None, tmp_path)
    first.save(1, state_of(1, 0, 1))
    second.save(2, state_of(2, 0, 1))
    assert "Another job" in error_of(lambda: first.save(3, state_of(3, 0, 1)))
    assert (listed(tmp_path), folders_in(tmp_path)) == ([1, 2], names(1, 2))


def test_saves_go_on_while_the_directory_is_down_and_the_last_reaches_it_afterwards(tmp_path):
    with alone(tmp_path / "mount" / "run", tmp_path / "local") as run:
        run.save(1, state_of(1, 0, 1))
        run.wait()
        shutil.move(tmp_path / "mount", tmp_path / "away")
        (tmp_path / "mount").touch()
        with pytest.warns(RuntimeWarning, match="Saves go on"):
            run.save(2, state_of(2, 0, 1))
        assert "Step 2 was saved on the nodes, but not copied" in error_of(run.wait)
        (tmp_path / "mount").unlink()
        shutil.move(tmp_path / "away", tmp_path / "mount")
    require_checkpoint(tmp_path / "mount" / "run" / "step_00000002", 2)


def test_the_error_for_steps_without_a_ledger_names_the_node_that_has_them(tmp_path):
    with alone(None, tmp_path / "old") as run:
        run.save(5, state_of(5, 0, 1))
    (tmp_path / "old/zckpt-ledger.json").unlink()

    def job(rank):
        run = zckpt.CheckpointManager(None, local=tmp_path / ["new", "old"][rank])
        with pytest.raises(zckpt.CorruptCheckpointError, match=r"/old \(rank 1\) holds step 5"):
            run.restore({})

    on_ranks(2, job)


def test_a_run_whose_steps_were_all_dropped_starts_afresh(tmp_path):
    with alone(None, tmp_path) as run:
        run.save(5, state_of(5, 0, 1))
    TrainerManager(None, local=tmp_path, local_copies=1).drop_after(-1)
    with alone(None, tmp_path) as run:
        assert run.restore(state_of(0, 0, 1)) is None
        run.save(1, state_of(1, 0, 1))
    assert run.steps() == [1]
    assert folders_in(tmp_path) == names(1)


@pytest.mark.parametrize(
    ("directory", "options", "text"),
    [
        (None, {}, "`local` if no storage is shared"),
        ("run", {"durable_every": 5}, "Pass `local` too"),
        ("run", {"local": "run"}, "the directory or the mirror itself"),
        ("run", {"local": "disk", "local_copies": 0}, "local_copies is 0"),
        ("run", {"local": "disk", "durable_every": None}, "durable_every is None"),
        (None, {"local": "disk", "mirror": "run"}, "no directory"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(directory, options, text):
    assert text in error_of(lambda: zckpt.CheckpointManager(directory, **options))


def test_a_node_never_holds_more_steps_than_keep(tmp_path, monkeypatch):
    finish, seen = sink.LocalSink.finish, []

    def look_and_finish(self):
        seen.append(len(folders_in(tmp_path)))
        finish(self)

    monkeypatch.setattr(sink.LocalSink, "finish", look_and_finish)
    with alone(None, tmp_path, keep=2) as run:
        for step in (1, 2, 3, 4):
            run.save(step, state_of(step, 0, 1))
    assert seen == [1, 2, 2, 2]
