import errno
import itertools
import os
import resource
import stat

import numpy as np
import pytest

import zckpt
from zckpt.storage.local import syscalls

STATE = {f"w{number}": np.full(3, number) for number in range(100)}


@pytest.fixture(autouse=True)
def few_descriptors(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (40, 40))


def test_more_files_than_may_stay_open_are_each_synced_once(tmp_path, monkeypatch):
    synced, held, before = [], [], len(os.listdir("/dev/fd"))

    def sync_file(fd):
        synced.append(os.fstat(fd).st_ino)
        held.append(len(os.listdir("/dev/fd")) - before)

    monkeypatch.setattr(syscalls, "sync_file", sync_file)
    zckpt.save(tmp_path / "c", STATE)
    files = [status.st_ino for path in tmp_path.rglob("*") if stat.S_ISREG((status := path.stat()).st_mode)]
    assert sorted(synced) == sorted(files)
    assert max(held) <= 40 < len(files)


def test_a_sync_that_fails_before_the_end_fails_the_save(tmp_path, monkeypatch):
    calls = itertools.count()

    def sync_file(fd):
        if next(calls) == 0:
            raise OSError(errno.EIO, "The disk failed")

    monkeypatch.setattr(syscalls, "sync_file", sync_file)
    with pytest.raises(zckpt.CheckpointError, match="The disk failed"):
        zckpt.save(tmp_path / "c", STATE)
    assert os.listdir(tmp_path) == []
