import errno
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import zckpt
from tests.support.disk import Disk, state_at, version_at
from zckpt.engine.save import background
from zckpt.engine.state.buffers import HostBuffer


class Gate(Disk):
    """Holds a background save up before it has read anything, and then lets it go on or fail."""

    def __init__(self, root, fails=False):
        super().__init__(root)
        self.opened, self._fails = threading.Event(), fails

    def handle(self, call, perform):
        if call.name == "mkdir":
            assert self.opened.wait(120)
            if self._fails:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
        return perform()


def fail_in_the_background(tmp_path):
    with Gate(tmp_path, fails=True).watching() as gate:
        future = zckpt.async_save(tmp_path / "failed", state_at(1))
        gate.opened.set()
        background.wait_until_idle()
    return future


def test_an_interrupt_before_the_thread_starts_does_not_block_later_saves(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("zckpt.engine.save.background.try_to_start", interrupt)
        with pytest.raises(KeyboardInterrupt):
            zckpt.async_save(tmp_path / "a", {"step": 1})
    zckpt.async_save(tmp_path / "b", {"step": 2}).result()
    assert zckpt.open(tmp_path / "b").state == {"step": 2}


def test_the_checkpoint_holds_the_state_as_it_was_at_the_call(tmp_path):
    def make(value):
        tied = np.full((4, 3), value, np.float32)
        arrays = {"a": tied, "b": tied, "turned": tied.T, "scalar": np.array(value), "none": np.zeros((0, 2))}
        own = zckpt.PerRank({"seen": [value], "w": np.full(2, value)})
        return arrays | {"big": np.full(2, value, ">i4"), "plain": {"list": [value], "set": {value}}, "own": own}

    for value in (1, 2):  # the second save reuses the plan and the buffers
        state, metadata = make(value), {"notes": [value]}
        with Gate(tmp_path).watching() as gate:
            future = zckpt.async_save(tmp_path / str(value), state, metadata=metadata)
            for array in (state["a"], state["scalar"], state["big"], state["own"].value["w"]):
                array[...] = 7
            for items in (state["plain"]["list"], state["own"].value["seen"], metadata["notes"]):
                items.append(7)
            state["plain"]["set"].add(7)
            state.clear()
            assert not future.done()
            assert not future.cancel()
            gate.opened.set()
            future.result()
        found, expected = make(0), make(value)
        assert zckpt.load(tmp_path / str(value), found).metadata == {"notes": [value]}
        np.testing.assert_equal(found.pop("own").value, expected.pop("own").value)
        np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_save_waits_for_the_one_in_flight_even_after_an_interrupted_wait(tmp_path, is_interrupted):
    with Gate(tmp_path).watching() as gate:
        first = zckpt.async_save(tmp_path / "1", state_at(1))
        if is_interrupted:
            old = signal.signal(signal.SIGUSR1, signal.default_int_handler)
            interrupt = threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                interrupt.start()
                zckpt.async_save(tmp_path / "2", state_at(2))
            signal.signal(signal.SIGUSR1, old)
        threading.Timer(0.2, gate.opened.set).start()
        second = zckpt.async_save(tmp_path / "2", state_at(2))
        assert first.done()
        second.result()
    assert (version_at(tmp_path / "1"), version_at(tmp_path / "2")) == (1, 2)


def test_a_load_waits_for_the_save_in_flight(tmp_path):
    zckpt.async_save(tmp_path / "ckpt", state_at(1))
    assert version_at(tmp_path / "ckpt") == 1


def test_a_callback_may_save_while_the_program_waits_to(tmp_path):
    with Gate(tmp_path).watching() as gate:
        future = zckpt.async_save(tmp_path / "1", state_at(1))
        future.add_done_callback(lambda _: zckpt.async_save(tmp_path / "2", state_at(2)))
        threading.Timer(0.2, gate.opened.set).start()
        zckpt.save(tmp_path / "3", state_at(3))
    assert [version_at(tmp_path / name) for name in "123"] == [1, 2, 3]


@pytest.mark.parametrize("caller", ["state_dict", "signal handler", "log handler"])
def test_a_save_inside_a_save_holds_its_own_values_and_so_does_the_outer(tmp_path, monkeypatch, caplog, caller):
    outer, inner = state_at(1), []

    def save_once(*_):
        if not inner:
            inner.append(None)
            inner[0] = zckpt.async_save(tmp_path / "inner", state_at(2))
            assert inner[0].done()  # so it needs no snapshot

    class Model:
        load_state_dict = None

        def state_dict(self):
            save_once()
            return state_at(1)["model"]

    if caller == "state_dict":
        outer["model"] = Model()
    elif caller == "signal handler":  # in the middle of the snapshot
        read = HostBuffer.read
        monkeypatch.setenv("ZCKPT_THREADS", "1")
        monkeypatch.setattr(HostBuffer, "read", lambda *args: (read(*args), signal.raise_signal(signal.SIGUSR1)))
    else:  # on the save's own thread
        caplog.set_level(logging.INFO, "zckpt")
        monkeypatch.setattr(caplog.handler, "handle", save_once)
    old = signal.signal(signal.SIGUSR1, save_once)
    try:
        zckpt.async_save(tmp_path / "outer", outer).result()
        inner[0].result()
    finally:
        monkeypatch.undo()
        signal.signal(signal.SIGUSR1, old)
    assert (version_at(tmp_path / "outer"), version_at(tmp_path / "inner")) == (1, 2)


@pytest.mark.parametrize("save", [zckpt.save, zckpt.async_save])
def test_an_error_that_nobody_took_is_raised_once_by_the_next_save(tmp_path, save):
    fail_in_the_background(tmp_path)
    with pytest.raises(zckpt.CheckpointError, match="Input/output"):
        save(tmp_path / "next", state_at(2))
    assert os.listdir(tmp_path) == []
    save(tmp_path / "next", state_at(2))
    assert version_at(tmp_path / "next") == 2


def test_an_error_taken_from_the_future_is_not_raised_again(tmp_path):
    with pytest.raises(zckpt.CheckpointError, match="Input/output"):
        fail_in_the_background(tmp_path).result()
    zckpt.save(tmp_path / "next", state_at(2))
    assert version_at(tmp_path / "next") == 2


def test_without_threads_the_save_runs_in_the_foreground(tmp_path, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert zckpt.async_save(tmp_path / "ckpt", state_at(1)).done()
    assert version_at(tmp_path / "ckpt") == 1


SCRIPT = """
import atexit, errno, multiprocessing, os, sys, threading, time
import numpy as np

def train():
    global log
    if HOW in ("end", "spawn"):
        log = open(sys.argv[1] + ".log", "w")  # never flushed
        atexit.register(print, "before the import", file=log if HOW == "end" else None)
    import zckpt
    real = os.mkdir

    def late_mkdir(*args):
        while threading.main_thread().is_alive() and HOW not in ("child", "spawn"):
            time.sleep(0.01)
        if FAILS:
            raise OSError(errno.EIO, "the disk is gone")
        real(*args)

    os.mkdir = late_mkdir
    zckpt.async_save(sys.argv[1], {"model": {"w": np.arange(6.0) + 1}, "bias": np.ones(3, np.int32), "version": 1})
    if HOW in ("end", "spawn"):
        atexit.register(print, "after the save", file=log if HOW == "end" else None)

HOW, FAILS = sys.argv[2], sys.argv[3] == "True"
if HOW == "atexit":
    atexit.register(train)
    import zckpt
elif HOW == "end":
    train()
elif __name__ == "__main__":
    child = multiprocessing.get_context("fork" if HOW == "child" else HOW).Process(target=train)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


@pytest.mark.parametrize(
    ("how", "fails"),
    [("end", False), ("end", True), ("atexit", False), ("child", False), ("child", True), ("spawn", True)],
)
def test_a_save_in_flight_at_exit_is_finished_or_fails_the_process(tmp_path, how, fails):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "job.py", tmp_path / "ckpt", how, str(fails)]
    environment = os.environ | {"PYTHONPATH": str(Path(zckpt.__file__).parents[1])}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)
    assert (done.returncode, "the disk is gone" in done.stderr) == (int(fails), fails), done.stderr
    assert version_at(tmp_path / "ckpt") == (None if fails else 1)
    if how in ("end", "spawn"):  # every exit handler has run once, and the program's open file was flushed
        assert (tmp_path / "ckpt.log").read_text() + done.stdout == "after the save\nbefore the import\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_there_is_one_copy_of_the_state_which_a_fork_does_not_share_and_close_frees(tmp_path):
    def megabytes(pid=None):
        return psutil.Process(pid).memory_info().rss >> 20

    background.release_memory()
    state = {"w": np.ones(96 << 20, np.uint8)}
    state["tied"] = state["w"]
    before = megabytes()
    with zckpt.CheckpointManager(tmp_path, 1) as run:
        for step in (1, 2):
            run.save(step, state)
        run.wait()
        assert 64 < megabytes() - before < 96 + 48
        if (child := os.fork()) == 0:
            time.sleep(200)
            os._exit(0)
        try:
            assert megabytes(child) < before + 48
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    assert megabytes() - before < 48
