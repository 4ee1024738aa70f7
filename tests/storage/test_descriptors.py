"""A forked child keeps none of our descriptors, and all of its own."""

import contextlib
import json
import os
import tempfile
import threading

import numpy as np
import pytest

import zckpt
from tests.support.disk import Disk, skip_fsync
from zckpt.storage import locate
from zckpt.storage.descriptors import Descriptor
from zckpt.storage.remote.spool import Spool

pytestmark = [
    pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]


def open_below(folder):
    paths = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            paths.append(os.readlink(f"/proc/self/fd/{fd}"))
    return sorted(path for path in paths if path.startswith(str(folder)))


def in_a_child(question):
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.write(writing, json.dumps(question()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as answer:
        data = answer.read()
    os.waitpid(child, 0)
    return json.loads(data)


def test_no_moment_of_a_save_or_a_read_leaves_a_child_a_descriptor(tmp_path, monkeypatch):
    state = {"large": np.ones(1 << 16)}
    held, inherited, preadv = set(), set(), os.preadv

    def fork():
        now = set(open_below(tmp_path))
        if now - held:
            held.update(now)
            inherited.update(in_a_child(lambda: open_below(tmp_path)))

    class Forking(Disk):
        def handle(self, call, perform):
            if call.name in ("write", "fsync", "unlink"):
                fork()
            return perform()

    zckpt.save(tmp_path / "c", state)
    monkeypatch.setenv("ZCKPT_THREADS", "1")
    monkeypatch.setattr("zckpt.storage.local.sink._SYNC_THREADS", 1)
    monkeypatch.setattr("zckpt.storage.local.flusher._BATCH_SECONDS", 1e9)
    monkeypatch.setattr(os, "preadv", lambda *arguments: fork() or preadv(*arguments))
    with Forking(tmp_path).watching():
        zckpt.save(tmp_path / "c", state, overwrite=True)
    zckpt.load(tmp_path / "c", state)
    assert inherited == set()
    for kind in ("/lock", "/data/arrays/large/c.0", "/data/manifest.json", "trash", "/c/arrays/large/c.0"):
        assert any(kind in path for path in held)


def test_a_child_keeps_no_spool(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with contextlib.closing(Spool()) as spool:
        spool.get("key", lambda: memoryview(b"kept"))
        assert open_below(tmp_path)
        assert in_a_child(lambda: open_below(tmp_path)) == []
        assert spool.get("key", None) == b"kept"


def test_a_child_neither_unlocks_nor_aborts_its_parents_attempt(tmp_path):
    attempt = locate(tmp_path / "c").begin("0" * 32, overwrite=False)
    in_a_child(attempt.abort)
    locate(tmp_path).sweep()
    assert (tmp_path / attempt.ticket).is_dir()
    attempt.abort()
    assert os.listdir(tmp_path) == []


def test_a_child_that_closes_ours_again_keeps_the_file_that_got_its_number(tmp_path):
    def reuse_the_number():
        os.dup2(os.open(os.devnull, os.O_RDONLY), number)
        ours.close()
        return os.readlink(f"/proc/self/fd/{number}")

    with Descriptor.open(str(tmp_path), os.O_RDONLY) as ours:
        number = ours.fd
        assert in_a_child(reuse_the_number) == os.devnull


@pytest.mark.parametrize("call", ["open", "close"])
def test_a_fork_waits_for_a_thread_that_is_opening_or_closing(tmp_path, monkeypatch, call):
    """The thread pauses just after its open, or just before its close, when the file is open and not listed."""
    real, paused, forked = getattr(os, call), threading.Event(), threading.Event()

    def pause():
        paused.set()
        forked.wait(0.2)

    def slow(*arguments):
        if threading.current_thread() is not thread:
            return real(*arguments)
        if call == "close":
            pause()
        result = real(*arguments)
        if call == "open":
            pause()
        return result

    thread = threading.Thread(target=lambda: Descriptor.open(str(tmp_path), os.O_RDONLY).close())
    monkeypatch.setattr(os, call, slow)
    thread.start()
    paused.wait()
    inherited = in_a_child(lambda: open_below(tmp_path))
    forked.set()
    thread.join()
    assert inherited == []


def test_a_child_can_save_while_its_parent_is_saving(tmp_path, monkeypatch):
    skip_fsync(monkeypatch)
    state = {str(number): np.full(3, number) for number in range(100)}

    def save_and_verify():
        zckpt.save(tmp_path / "child", {"w": np.ones(3)})
        return zckpt.verify(tmp_path / "child").ok

    pending = zckpt.async_save(tmp_path / "parent", state)
    assert in_a_child(save_and_verify)
    pending.result()
    assert zckpt.verify(tmp_path / "parent").ok
