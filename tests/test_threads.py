import threading

import pytest

import zckpt
from zckpt.threads import run_all, thread_count


def test_items_run_at_once_and_results_keep_their_order():
    together = threading.Barrier(3, timeout=60)
    assert run_all(lambda item: (together.wait(), item * 2)[1], range(6), 3) == [0, 2, 4, 6, 8, 10]


def test_an_error_is_raised_only_when_no_thread_is_busy():
    together, failed, finished = threading.Barrier(2, timeout=60), threading.Event(), []

    def work(item):
        together.wait()
        if threading.current_thread() is threading.main_thread():
            failed.set()
            raise KeyboardInterrupt
        failed.wait()
        threading.Event().wait(0.05)
        finished.append(item)

    with pytest.raises(KeyboardInterrupt):
        run_all(work, range(2), 2)
    assert len(finished) == 1


def test_the_thread_count_can_be_set(monkeypatch):
    monkeypatch.setenv("ZCKPT_THREADS", "3")
    assert thread_count() == 3
    monkeypatch.setenv("ZCKPT_THREADS", "0")
    with pytest.raises(zckpt.CheckpointError, match="ZCKPT_THREADS"):
        thread_count()
