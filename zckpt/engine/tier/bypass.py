"""A manager without `local`, in the directory of a run that has steps on its nodes.

It sees only the directory's copy of the ledger. That is enough to say what it misses, and to tell the nodes what it has
done: a ledger of a new epoch rules over theirs when they are next used.
"""

import contextlib

from zckpt.engine.save.unseen import warn_without_raising
from zckpt.engine.tier.folder import ledger_in
from zckpt.engine.tier.ledger import read_ledger, write_ledger
from zckpt.errors import CorruptCheckpointError, UnsupportedVersionError
from zckpt.storage.base import Storage


def warn_of_later_steps(directory: Storage, restored: int | None) -> None:
    """After a restore of the directory's newest step, or of none."""
    with contextlib.suppress(UnsupportedVersionError):
        ledger = ledger_in(directory)
        if ledger and ledger.steps and (restored is None or restored < ledger.steps[-1].step):
            warn_without_raising(
                f"The run in {directory.url} has saved up to step {ledger.steps[-1].step} on its nodes' own disks, "
                "which this manager does not see. Pass `local` to continue from there. A save without it gives up "
                "those steps."
            )


def give_up_after(directory: Storage, step: int) -> None:
    """Make the nodes' steps after this one count no more. Raises OSError."""
    try:
        ledger = read_ledger(directory)
    except (CorruptCheckpointError, UnsupportedVersionError) as error:
        warn_without_raising(f"{error} Empty the nodes' folders before this run is given `local` again.")
        return
    if ledger is not None:  # even if it lists no later step, since the nodes' own may be newer
        write_ledger(directory, ledger.up_to(step).for_new_job(ledger.directory, ledger.age))
