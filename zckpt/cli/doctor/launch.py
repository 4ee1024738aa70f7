"""Which rank this process is, from the variables that torchrun, srun and mpirun set."""

import os
from dataclasses import dataclass

from zckpt.errors import UsageError

# The innermost launcher comes first: torchrun and mpirun may themselves run under srun.
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


@dataclass(frozen=True)
class Launch:
    """How this process was started."""

    rank: int
    size: int
    local_rank: int | None
    #: Where the ranks meet, if the environment says so.
    address: str | None
    port: int | None
    #: How many tasks Slurm's job has, which may be more than were started as ranks.
    tasks: int

    @staticmethod
    def from_environment() -> "Launch":
        """Raises UsageError if the variables contradict one another."""
        rank, size = _number(*_RANK), _number(*_SIZE)
        tasks = _number("SLURM_NTASKS") or 1
        if size is None:
            # A batch script is a single process, though it has SLURM_NTASKS, and a SLURM_PROCID of 0.
            size = tasks if rank else 1
        if rank is None and size > 1:
            raise UsageError(f"The world size is {size}, but RANK is not set. Set it, or start this with torchrun.")
        rank = rank or 0
        if rank >= size:
            raise UsageError(f"This is rank {rank}, but the world size is {size}. Set RANK and WORLD_SIZE to match.")
        port = _number("MASTER_PORT") if size > 1 else None
        if port is not None and not 0 < port < 1 << 16:
            raise UsageError(f"MASTER_PORT is {port}. Set it to a free port, such as 29500.")
        address = os.environ.get("MASTER_ADDR") or None
        return Launch(rank, size, _number(*_LOCAL_RANK), address, port, tasks)

    @property
    def speaks_when_cut_off(self) -> bool:
        """Whether to explain a failure that no other rank may know of: one on each machine does, and rank 1 for 0."""
        return self.rank == 1 or not self.local_rank


def _number(*names: str) -> int | None:
    """The value of the first of these variables that is set."""
    for name in names:
        text = os.environ.get(name, "").strip()
        if text.isdecimal():
            return int(text)
        if text and text != "-1":  # which some trainers set in a process that is alone
            raise UsageError(f"{name} is {text!r}. Set it to a whole number, or unset it.")
    return None
