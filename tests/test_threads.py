import threading

import pytest

import zckpt
from zckpt import threads
from zckpt.threads import is_cancelled, run_all, thread_count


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


def test_work_learns_that_it_was_cancelled_also_from_an_outer_call():
    together, seen = threading.Barrier(3, timeout=60), []

    def wait_for_the_failure(_):
        seen.append(is_cancelled())
        together.wait()
        while not is_cancelled():
            threading.Event().wait(0.001)

    def work(item):
        if item == "waits":
            run_all(wait_for_the_failure, range(2), 2)
        else:
            together.wait()
            raise OSError("failed")

    with pytest.raises(OSError, match="failed"):
        run_all(work, ["waits", "fails"], 2)
    assert seen == [False, False]
    assert not is_cancelled()


def test_the_thread_count_can_be_set(monkeypatch):
    monkeypatch.setenv("ZCKPT_THREADS", "3")
    assert thread_count() == 3
    monkeypatch.setenv("ZCKPT_THREADS", "0")
    with pytest.raises(zckpt.CheckpointError, match="ZCKPT_THREADS"):
        thread_count()


@pytest.mark.parametrize(
    ("launched", "on_machine", "on_cores", "cores", "expected"),
    [
        ("", 0, 0, 40, (1, 8)),
        ("8", 0, 0, 40, (8, 5)),
        ("", 8, 8, 40, (8, 5)),
        ("", 8, 1, 6, (8, 6)),
        ("8", 2, 2, 40, (8, 5)),
    ],
    ids=["alone", "torchrun", "srun", "srun with bound cores", "a subgroup"],
)
def test_a_rank_takes_its_share_of_the_machine(monkeypatch, launched, on_machine, on_cores, cores, expected):
    monkeypatch.delenv("ZCKPT_THREADS", raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", launched)
    monkeypatch.setattr(threads, "_counted", threads._Neighbours())
    monkeypatch.setattr(threads, "own_cores", lambda: list(range(cores)))
    threads.note_neighbours(on_machine=on_machine, on_cores=on_cores)
    assert (threads.local_ranks(), thread_count()) == expected
