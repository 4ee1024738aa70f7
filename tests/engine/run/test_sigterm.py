import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.disk import state_at, versions_in
from zckpt import CheckpointManager

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
FORK = multiprocessing.get_context("fork")


def test_a_forked_child_dies_of_sigterm_however_soon_it_comes(tmp_path):
    with CheckpointManager(tmp_path / "a", save_on_sigterm=True) as run:
        with CheckpointManager(tmp_path / "b", save_on_sigterm=True):
            for _ in range(5):
                child = FORK.Process(target=time.sleep, args=(30,))
                child.start()
                child.terminate()
                child.join()
                assert child.exitcode == -signal.SIGTERM
        signal.raise_signal(signal.SIGTERM)
        run.save(1, state_at(1))
        assert run.should_stop


def test_a_forked_child_has_the_programs_handler_until_it_uses_the_manager(tmp_path, sigterms):
    def train():
        signal.raise_signal(signal.SIGTERM)
        assert not run.save(1, state_at(1))
        signal.raise_signal(signal.SIGTERM)
        assert run.save(2, state_at(2))
        assert (sigterms, run.should_stop) == (["SIGTERM"], True)

    with CheckpointManager(tmp_path, every_steps=9, save_on_sigterm=True) as run:
        child = FORK.Process(target=train)
        child.start()
        child.join()
    assert (child.exitcode, versions_in(tmp_path)) == (0, [2])


@pytest.mark.parametrize("closed_first", [0, 1])
def test_two_managers_both_hear_sigterm_and_may_close_in_any_order(tmp_path, sigterms, closed_first):
    runs = [CheckpointManager(tmp_path / name, every_steps=9, save_on_sigterm=True) for name in "ab"]
    signal.raise_signal(signal.SIGTERM)
    assert [run.save(1, state_at(1)) for run in runs] == [True, True]
    runs.pop(closed_first).close()
    signal.raise_signal(signal.SIGTERM)
    assert runs[0].save(2, state_at(2))
    runs[0].close()
    assert sigterms == []
    signal.raise_signal(signal.SIGTERM)
    assert sigterms == ["SIGTERM"]


def test_a_handler_that_is_set_later_stays_and_ours_swallows_nothing_once_it_is_put_back(tmp_path, sigterms):
    with CheckpointManager(tmp_path, save_on_sigterm=True):
        ours = signal.signal(signal.SIGTERM, lambda *_: sigterms.append("framework"))
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, ours)
    signal.raise_signal(signal.SIGTERM)
    assert sigterms == ["framework", "SIGTERM"]


def test_another_thread_may_close_the_manager(tmp_path, sigterms):
    run = CheckpointManager(tmp_path, save_on_sigterm=True)
    with ThreadPoolExecutor() as pool:
        pool.submit(run.close).result()
    signal.raise_signal(signal.SIGTERM)
    assert sigterms == ["SIGTERM"]
