import errno
import os
import threading

import numpy as np
import pytest

import zckpt
from zckpt.storage.local import flusher, syscalls

STATE = {str(at): np.full(1 << 16, at) for at in range(12)}


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(flusher, "_BATCH_BYTES", 1 << 20)


def hold_the_end_until_a_flush(monkeypatch, on_flush):
    sync, finish, flushed = syscalls.sync_file, flusher.Flusher.finish, threading.Event()

    def spy(fd):
        if threading.current_thread().name == "zckpt-flush":
            flushed.set()
            on_flush()
        sync(fd)

    monkeypatch.setattr(syscalls, "sync_file", spy)
    monkeypatch.setattr(flusher.Flusher, "finish", lambda self: (flushed.wait(60), finish(self)))
    return flushed


def test_files_are_flushed_while_others_are_written_and_none_stays_open(tmp_path, monkeypatch):
    flushed = hold_the_end_until_a_flush(monkeypatch, lambda: None)
    before = len(os.listdir("/dev/fd"))
    zckpt.save(tmp_path / "c", STATE)
    assert flushed.is_set()
    assert len(os.listdir("/dev/fd")) <= before
    assert zckpt.verify(tmp_path / "c").ok


def test_a_failed_early_fsync_fails_the_save_though_the_last_ones_succeed(tmp_path, monkeypatch):
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    hold_the_end_until_a_flush(monkeypatch, fail)
    with pytest.raises(zckpt.CheckpointError, match=r"Input/output error.*arrays"):
        zckpt.save(tmp_path / "c", STATE)
    assert not list(tmp_path.iterdir())
