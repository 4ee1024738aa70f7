import os

import pytest

from tests.cli.doctor.runs import environment
from zckpt.cli.doctor.launch import Launch
from zckpt.errors import UsageError


def launch_with(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", environment(**dict(word.split("=") for word in variables.split())))
    return Launch.from_environment()


@pytest.mark.parametrize(
    ("variables", "rank", "size"),
    [
        ("", 0, 1),
        ("LOCAL_RANK=-1 MASTER_PORT=any", 0, 1),
        ("RANK=5 WORLD_SIZE=16 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=2", 5, 16),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=8", 0, 4),
        ("SLURM_PROCID=3 WORLD_SIZE=4", 3, 4),
        ("SLURM_PROCID=3 SLURM_NTASKS=4", 3, 4),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 MASTER_ADDR=127.0.0.1", 0, 1),
        ("OMPI_COMM_WORLD_RANK=7 OMPI_COMM_WORLD_SIZE=8 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", 7, 8),
    ],
)
def test_the_innermost_launcher_tells_the_rank(monkeypatch, variables, rank, size):
    launch = launch_with(monkeypatch, variables)
    assert (launch.rank, launch.size) == (rank, size)


@pytest.mark.parametrize(
    "variables", ["WORLD_SIZE=2", "RANK=2 WORLD_SIZE=2", "RANK=one", "RANK=0 WORLD_SIZE=2 MASTER_PORT=70000"]
)
def test_variables_that_make_no_sense_are_refused(monkeypatch, variables):
    with pytest.raises(UsageError):
        launch_with(monkeypatch, variables)
