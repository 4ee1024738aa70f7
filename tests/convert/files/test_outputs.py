import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import zckpt
from tests.convert.samples import FOREIGN, files_below
from zckpt.convert import run_conversion
from zckpt.convert.files import outputs
from zckpt.storage.local import attempts, syscalls


@pytest.fixture
def sources(tmp_path):
    for number in (1, 2):
        zckpt.save(tmp_path / f"source{number}", {"a": np.full(4, number), "b": np.full(4, number)})
    (tmp_path / "target").mkdir()
    return tmp_path / "source1", tmp_path / "source2", tmp_path / "target/out"


def number_in(path):
    zckpt.convert(path, back := path.parents[1] / "back", overwrite=True)
    return zckpt.open(back)["b"][0]


@pytest.mark.parametrize("to", ["zckpt", *FOREIGN])
def test_only_overwrite_replaces(sources, to):
    first, second, out = sources
    zckpt.convert(first, out, to=to, dtype="float32")
    with pytest.raises(zckpt.CheckpointExistsError, match="overwrite"):
        zckpt.convert(second, out, to=to, dtype="float32")
    assert number_in(out) == 1
    zckpt.convert(second, out, to=to, dtype="float32", overwrite=True)
    zckpt.convert(out, out, to=to, dtype="float16", overwrite=True)
    assert number_in(out) == 2
    assert os.listdir(out.parent) == ["out"]


@pytest.mark.parametrize("to", FOREIGN)
def test_a_zckpt_checkpoint_is_never_replaced_by_a_foreign_one(sources, to):
    before = files_below(sources[0])
    with pytest.raises(zckpt.CheckpointExistsError, match="never replaced"):
        zckpt.convert(sources[0], sources[0], to=to, overwrite=True)
    assert files_below(sources[0]) == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("to", ["zckpt", *FOREIGN])
def test_an_interrupt_leaves_everything_as_it_was(sources, to, exists):
    first, second, out = sources
    if exists:
        zckpt.convert(first, out, to=to)
    before = files_below(out.parent)

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_conversion(second, out, to=to, dtype="float32", overwrite=True, progress=interrupt)
    assert files_below(out.parent) == before


@pytest.mark.parametrize("to", FOREIGN)
def test_a_failed_fsync_publishes_nothing(sources, monkeypatch, to):
    def fail(fd):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(syscalls, "sync_file", fail)
    with pytest.raises(zckpt.CheckpointError, match="No space left"):
        zckpt.convert(sources[0], sources[2], to=to)
    assert not os.listdir(sources[2].parent)


def test_a_file_that_appears_meanwhile_stands(sources):
    first, _, out = sources
    with pytest.raises(zckpt.CheckpointExistsError):
        run_conversion(first, out, to="npz", progress=lambda *_: out.write_text("theirs"))
    assert files_below(out.parent) == {"out": b"theirs"}


def test_a_sweep_from_another_machine_spares_a_running_conversion(sources, monkeypatch):
    first, _, out = sources

    def sweep(*_):
        with monkeypatch.context() as patch:
            patch.setattr(syscalls, "try_lock", lambda _: True)  # as where locks hold within one machine only
            patch.setattr(attempts, "_machine", lambda: b"another")
            attempts.sweep(str(out.parent))

    run_conversion(first, out, to="npz", progress=sweep)
    assert os.listdir(out.parent) == ["out"]


def test_the_next_conversion_removes_what_a_killed_one_left(sources):
    first, _, out = sources
    script = f"""
import os
from zckpt.convert import run_conversion
run_conversion({str(first)!r}, {str(out)!r}, to="hf", progress=lambda done, _: done and os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    (left,) = os.listdir(out.parent)
    assert left.startswith(".")
    zckpt.convert(first, out, to="hf")
    assert os.listdir(out.parent) == ["out"]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_keeps_the_users_files_and_loses_its_old_shards(sources, monkeypatch, can_exchange):
    first, second, out = sources
    if not can_exchange:
        monkeypatch.setattr(syscalls, "exchange", lambda *_: False)
    (out / "tokenizer").mkdir(parents=True)
    (out / "tokenizer/model.safetensors").write_text("theirs")
    (out / "config.json").write_text("{}")
    theirs = files_below(out)
    zckpt.convert(first, out, to="hf", max_shard_size=1)
    assert len(files_below(out)) == len(theirs) + 3
    zckpt.convert(second, out, to="hf", overwrite=True)
    after = files_below(out)
    del after["model.safetensors"]
    assert after == theirs
    assert number_in(out) == 2
    assert os.listdir(out.parent) == ["out"]


def bytes_at(path):
    return files_below(path) if path.is_dir() else path.read_bytes()


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("to", ["zckpt", *FOREIGN])
def test_a_link_is_replaced_and_its_target_stays(sources, tmp_path, monkeypatch, to, can_exchange):
    first, second, out = sources
    if not can_exchange:
        monkeypatch.setattr(syscalls, "exchange", lambda *_: False)
    zckpt.convert(first, blob := tmp_path / "blob", to=to)
    before = bytes_at(blob)
    out.symlink_to("../blob")
    with pytest.raises(zckpt.CheckpointExistsError):
        zckpt.convert(second, out, to=to)
    zckpt.convert(second, out, to=to, overwrite=True)
    assert (out.is_symlink(), number_in(out), os.listdir(out.parent)) == (False, 2, ["out"])
    assert bytes_at(blob) == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(("to", "name"), [("hf", ""), ("safetensors", "model.safetensors")])
def test_a_blob_in_the_hubs_cache_is_never_rewritten(sources, tmp_path, link, to, name):
    first, second, out = sources
    zckpt.convert(first, blob := tmp_path / "blob", to="safetensors")
    before = blob.read_bytes()
    out.mkdir()
    link(blob, out / "model.safetensors")
    zckpt.convert(second, out / name, to=to, overwrite=True)
    assert (number_in(out), blob.read_bytes()) == (2, before)


def test_a_link_to_a_missing_blob_is_replaced_too(sources, tmp_path):
    first, _, out = sources
    out.symlink_to(tmp_path / "blob")
    zckpt.convert(first, out, to="npz", overwrite=True)
    assert (number_in(out), (tmp_path / "blob").exists()) == (1, False)


def test_the_successor_of_a_linked_folder_has_its_other_files(sources, tmp_path):
    first, second, out = sources
    zckpt.convert(first, snapshot := tmp_path / "cache/snapshot", to="hf")
    (tmp_path / "cache/blob").write_text("{}")
    (snapshot / "config.json").symlink_to("../blob")
    out.symlink_to(snapshot)
    zckpt.convert(second, f"{out}/", to="hf", overwrite=True)
    assert (number_in(out), number_in(snapshot), (out / "config.json").read_text()) == (2, 1, "{}")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_an_output_open(tmp_path):
    with outputs.new_file(str(tmp_path / "out"), overwrite=False) as file:
        file.write(b"once")
        child = os.fork()
        if child == 0:
            os._exit(os.path.exists(f"/dev/fd/{file.fileno()}"))
        assert os.waitpid(child, 0)[1] == 0
    assert (tmp_path / "out").read_bytes() == b"once"
