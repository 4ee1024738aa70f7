"""Watch, and fail, the system calls that touch a folder. Nothing here knows which ones zckpt makes, or when."""

import contextlib
import errno
import os
import threading
from dataclasses import dataclass

import numpy as np
import pytest

import zckpt
from zckpt.storage.local import caches, syscalls

WRITES = ("write", "writev", "pwrite", "pwritev", "ftruncate", "posix_fallocate")
SYNCS = ("fsync", "fdatasync")
_ON_DESCRIPTORS = (*WRITES, *SYNCS, "close")
_ON_PATHS = ("open", "mkdir", "rename", "replace", "link", "unlink", "rmdir", "chmod", "listdir", "scandir")


@dataclass
class Call:
    name: str
    path: str
    args: tuple


class Disk:
    """Inside `watching`, each call under `root` goes through `handle`, one at a time."""

    def __init__(self, root):
        self.root = os.path.realpath(root)
        self._paths = {}
        self._lock = threading.RLock()
        self._is_inside = False

    def handle(self, call, perform):
        return perform()

    @contextlib.contextmanager
    def watching(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in (*_ON_DESCRIPTORS, *_ON_PATHS):
                if hasattr(os, name):
                    patch.setattr(os, name, self._wrap(name, getattr(os, name)))
            patch.setattr(syscalls, "exchange", self._wrap("exchange", syscalls.exchange))
            yield self

    def _wrap(self, name, real):
        def wrapper(*args, **options):
            with self._lock:
                path = None if self._is_inside else self._path(name, args, options)
                if path is not None:
                    return self._dispatch(Call(name, path, args), lambda *other: real(*(other or args), **options))
            return real(*args, **options)

        return wrapper

    def _path(self, name, args, options):
        if not args or isinstance(args[0], int):
            return self._paths.get(args[0]) if args else None
        path = os.path.join(self._paths.get(options.get("dir_fd"), ""), os.fsdecode(args[name == "link"]))
        return path if f"{path}/".startswith(f"{self.root}/") else None

    def _dispatch(self, call, perform):
        self._is_inside = True
        try:
            result = self.handle(call, perform)
        finally:
            self._is_inside = False
            if call.name == "close":
                del self._paths[call.args[0]]
        if call.name == "open":
            self._paths[result] = call.path
        return result


class FaultyDisk(Disk):
    """Strikes at call number `at`. With the fault "crash" the process is gone from then on, so no call has effect."""

    def __init__(self, root, fault, at):
        super().__init__(root)
        self._fault, self._left = fault, at
        self.struck = None

    def handle(self, call, perform):
        self._left -= 1
        if self._left == -1:
            self.struck = call
            if call.name == "write":
                perform(call.args[0], memoryview(call.args[1])[: len(call.args[1]) // 2])
        elif not (self.struck and self._lasts(call)):
            return perform()
        if call.name == "close":
            perform()  # the descriptor goes, whatever close reports
        code = errno.ENOSPC if self._fault == "ENOSPC" else errno.EIO
        raise OSError(code, os.strerror(code))

    def _lasts(self, call):
        needs_space = call.name in (*WRITES, *SYNCS, "mkdir", "link") or (
            call.name == "open" and call.args[1] & os.O_CREAT
        )
        return self._fault == "crash" or (self._fault == "ENOSPC" and needs_space)


def without_exchange(monkeypatch):
    """As on NFS, Lustre and macOS."""
    monkeypatch.setattr(syscalls, "exchange", lambda *_: False)


def state_at(version):
    """Every entry tells its version, so that a mix of two shows."""
    return {"model": {"w": np.arange(6.0) + version}, "bias": np.full(3, version, np.int32), "version": version}


def version_of(state):
    expected = state_at(state["version"])
    np.testing.assert_array_equal(state["model"]["w"], expected["model"]["w"])
    np.testing.assert_array_equal(state["bias"], expected["bias"])
    return state["version"]


def version_at(path):
    """The version of the whole checkpoint at `path`; None if nothing at all is there. Half of one fails the test."""
    state = state_at(-1)
    try:
        zckpt.load(path, state)
    except zckpt.CheckpointNotFoundError:
        assert not os.path.lexists(path)
        return None
    assert zckpt.verify(path).problems == []
    return version_of(state)


def versions_in(directory):
    """The steps of a run, each of which must be whole and hold its own version."""
    steps = [int(name[5:]) for name in sorted(os.listdir(directory)) if name.startswith("step_")]
    assert [version_at(f"{directory}/step_{step:08d}") for step in steps] == steps
    assert zckpt.CheckpointManager(directory).steps() == steps
    return steps


def skip_fsync(monkeypatch):
    """For tests that save hundreds of times. Calls are still seen, and a page cache shows the same either way."""
    for name in SYNCS:
        monkeypatch.setattr(os, name, lambda fd: None, raising=False)
    monkeypatch.setattr(syscalls, "start_writeback", lambda *_: None)
    monkeypatch.setattr(caches, "may_be_cached", lambda _: False)  # tmpfs is treated as NFS is, and ext4 is not
