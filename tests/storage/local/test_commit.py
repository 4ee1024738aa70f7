"""Paths as people give them, what may be replaced, and whose attempts are cleaned up."""

import errno
import os
import shutil
import stat
import subprocess
import time

import pytest

import zckpt
from tests.support.disk import Disk, state_at, version_at, without_exchange
from zckpt.storage import base, locate
from zckpt.storage.local import attempts, syscalls

NAME = "my rún #1 100%"


@pytest.mark.parametrize(
    "spell",
    [
        lambda path: f"{path}/",
        lambda path: f"~/{NAME}",
        lambda path: f"./{NAME}",
        lambda path: f"{path}/../{NAME}/.",
        lambda path: path.as_uri(),
        lambda path: path.as_uri().replace("file://", "FILE://localhost"),
        lambda path: path / "manifest.json",
        lambda path: path.with_name("link"),
    ],
    ids=["slash", "home", "relative", "dots", "url", "localhost", "manifest", "symlink"],
)
def test_each_spelling_of_a_path_names_the_same_checkpoint(tmp_path, monkeypatch, spell):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(NAME)
    path = spell(tmp_path / NAME)
    zckpt.save(path, state_at(1))
    zckpt.save(path, state_at(2), overwrite=True)
    assert version_at(path) == version_at(tmp_path / NAME) == 2
    assert sorted(os.listdir(tmp_path)) == ["link", NAME]
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("", "not a path"),
        (None, "not a path"),
        ("a\0b", "not a path"),
        ("ftp://localhost/a", "unknown scheme"),
        ("file://relative/a", "names a host"),
        ("s3:/bucket/a", "lost a slash"),
        ("x" * 201, "bytes long"),
    ],
)
def test_a_path_that_cannot_work_is_refused_with_the_cause(tmp_path, monkeypatch, path, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=cause):
        zckpt.save(path, state_at(1))
    assert os.listdir(tmp_path) == []


def test_a_relative_path_is_fixed_before_async_save_returns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    future = zckpt.async_save("ckpt", state_at(1))
    monkeypatch.chdir(tmp_path.parent)
    future.result()
    assert version_at(tmp_path / "ckpt") == 1


@pytest.mark.parametrize("command", ["cp -r a/ckpt b", "tar -C a -cf - ckpt | tar -C b -xf -"])
def test_copies_with_stray_files_load(tmp_path, command):
    zckpt.save(tmp_path / "a" / "ckpt", state_at(1))
    for folder, _, _ in os.walk(tmp_path / "a"):
        open(f"{folder}/.DS_Store", "w").close()
    (tmp_path / "b").mkdir()
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    shutil.rmtree(tmp_path / "a")
    assert version_at(tmp_path / "b" / "ckpt") == 1


def test_a_read_only_run_restores_and_falls_back(tmp_path):
    class ReadOnly(Disk):
        """Modes would not stop root."""

        def handle(self, call, perform):
            if call.name in ("listdir", "scandir", "close") or (call.name == "open" and not call.args[1] & 3):
                return perform()
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    for step in (1, 2):
        zckpt.save(tmp_path / f"step_{step:08d}", state_at(step))
    (tmp_path / "step_00000002" / "manifest.json").unlink()
    (tmp_path / f".step_00000003.zckpt-{'0' * 32}").mkdir()
    with ReadOnly(tmp_path).watching(), pytest.warns(RuntimeWarning, match="damaged"):
        assert zckpt.CheckpointManager(tmp_path).restore(state_at(0)) == 1
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("file", ["ckpt", "ckpt/thesis.tex", "ckpt/manifest.json", "ckpt/zarr.json"])
def test_what_is_not_a_checkpoint_is_never_overwritten(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("{}")
    with pytest.raises(zckpt.CheckpointExistsError, match="not a checkpoint"):
        zckpt.save(tmp_path / "ckpt", state_at(1), overwrite=True)
    assert (tmp_path / file).read_text() == "{}"
    assert os.listdir(tmp_path) == ["ckpt"]


def test_an_empty_folder_is_taken_and_stays_private(tmp_path):
    (tmp_path / "ckpt").mkdir(0o700)
    for version in (1, 2):
        zckpt.save(tmp_path / "ckpt", state_at(version), overwrite=version == 2)
        assert (version_at(tmp_path / "ckpt"), stat.S_IMODE((tmp_path / "ckpt").stat().st_mode)) == (version, 0o700)


def test_an_overwrite_keeps_the_users_files_and_follows_no_link(tmp_path):
    path = tmp_path / "ckpt"
    zckpt.save(tmp_path / "other", state_at(5))
    zckpt.save(path, state_at(1))
    (path / "tokenizer").mkdir()
    (path / "tokenizer" / "vocab.txt").write_text("a b")
    (path / "tokenizer").chmod(0o700)
    for link in (path / "link", path / "arrays" / "link"):
        link.symlink_to(tmp_path / "other")
    zckpt.save(path, state_at(2), overwrite=True)
    assert (path / "tokenizer" / "vocab.txt").read_text() == "a b"
    assert (path / "tokenizer").stat().st_mode & 0o777 == 0o700
    assert (version_at(path), version_at(path / "link")) == (2, 5)


def leave_attempt(path, monkeypatch, machine):
    """What stays when a job on `machine` is killed."""
    with monkeypatch.context() as patch:
        patch.setattr(attempts, "_machine", lambda: machine)
        attempt = locate(path).begin("0" * 32, overwrite=True)
    attempt.abort(keep_files=True)
    return (path.parent / attempt.ticket).parent


@pytest.mark.parametrize("has_locks", [True, False])
def test_an_attempt_that_no_lock_speaks_for_goes_once_it_is_silent(tmp_path, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(syscalls, "try_lock", lambda _: None)
    folder = leave_attempt(tmp_path / "ckpt", monkeypatch, b"another" if has_locks else attempts._machine())
    locate(tmp_path).sweep()
    assert folder.exists()
    os.utime(folder / "lock", (0, time.time() - base.ABANDONED_SECONDS - 1))
    locate(tmp_path).sweep()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_live_attempt_is_never_cleaned_up(tmp_path, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(syscalls, "try_lock", lambda _: None)
        monkeypatch.setattr(base, "HEARTBEAT_SECONDS", 0.01)
    attempt = locate(tmp_path / "ckpt").begin("0" * 32, overwrite=False)
    monkeypatch.setattr(attempts, "_claims", {})  # as another process sees it
    lock = (tmp_path / attempt.ticket).with_name("lock")
    os.utime(lock, (0, 0))
    while not has_locks and lock.stat().st_mtime == 0:
        time.sleep(0.01)
    locate(tmp_path).sweep()
    zckpt.save(tmp_path / "ckpt", state_at(1))
    assert lock.exists()
    with pytest.raises(zckpt.CheckpointExistsError, match="Another job"):
        attempt.commit(b"{}")
    attempt.abort()
    assert (version_at(tmp_path / "ckpt"), os.listdir(tmp_path)) == (1, ["ckpt"])


def test_a_sweep_spares_its_own_process_where_locks_do_not_keep_it_out(tmp_path, monkeypatch):
    monkeypatch.setattr(syscalls, "try_lock", lambda _: True)
    attempt = locate(tmp_path / "ckpt").begin("0" * 32, overwrite=False)
    locate(tmp_path).sweep()
    assert (tmp_path / attempt.ticket).exists()
    attempt.abort()
    assert os.listdir(tmp_path) == []


def test_a_checkpoint_that_a_job_on_another_machine_left_moved_aside_still_counts(tmp_path, monkeypatch):
    without_exchange(monkeypatch)
    path = tmp_path / "ckpt"
    zckpt.save(path, state_at(1))
    path.rename(leave_attempt(path, monkeypatch, b"another") / "previous")
    assert version_at(path) == 1
    with pytest.raises(zckpt.CheckpointExistsError):
        zckpt.save(path, state_at(2))
    zckpt.save(path, state_at(3), overwrite=True)
    assert version_at(path) == 3
    shutil.rmtree(path)
    assert version_at(path) is None


def test_a_resumed_attempt_never_writes_through_a_link_into_a_checkpoint(tmp_path):
    zckpt.save(tmp_path / "source", state_at(1))
    source, target, key = locate(tmp_path / "source"), locate(tmp_path / "ckpt"), "arrays/bias/c.0"
    for _ in range(2):
        attempt = target.begin("0" * 32, overwrite=False)
        sink = target.join(attempt.ticket)
        assert sink.link(key, source, key)
        sink.write(key, [b"other bytes"])
        sink.close()
        attempt.abort(keep_files=True)
    assert version_at(tmp_path / "source") == 1
