import functools
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support import ranks


def _launch(size, function, arguments, options):
    """Forks the ranks from a process that has imported torchtitan, which takes seconds."""
    job = importlib.import_module("tests.integrations.torchtitan.job")
    ranks.CONTEXT = multiprocessing.get_context("fork")
    return ranks.outcomes(size, functools.partial(getattr(job, function), **options), *arguments)


@pytest.fixture(scope="package")
def launch():
    """Gives each rank's outcome of a function of `job`."""
    with ProcessPoolExecutor(1, ranks.CONTEXT) as pool:
        yield lambda size, function, *args, **options: pool.submit(_launch, size, function, args, options).result()


@pytest.fixture(scope="package")
def train(launch):
    """Gives each rank's states by step, and rank 0's warnings."""

    def run(size, folder, **options):
        outcomes = launch(size, "run", folder, **options)
        for outcome in outcomes:
            assert isinstance(outcome, tuple), getattr(outcome, "trace", outcome)
        return [states for states, _ in outcomes], outcomes[0][1]

    return run


@pytest.fixture(scope="package")
def unbroken(train, tmp_path_factory):
    """The folder and the states of a run on 2 ranks with torchtitan's own manager."""
    folder = tmp_path_factory.mktemp("unbroken")
    states, _ = train(2, folder, through_dcp=True)
    return folder / "checkpoint", states


@pytest.fixture(scope="package")
def finished(train, tmp_path_factory):
    """The folder of the same run with zckpt's manager."""
    folder = tmp_path_factory.mktemp("finished")
    train(2, folder, export_dtype="bfloat16")
    return folder
