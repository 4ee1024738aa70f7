"""What a node's leader does to its folder, to bring it in line with the ruling ledger.

Only what is known to be the run's own is ever deleted. So before a folder first gets a run's ledger, the steps in it
that are not that run's are moved to `other-run-ID/`. So are those of a job that the ruling ledger never knew of. From
then on, a step that the ledger does not list is a leftover.
"""

import contextlib
import os
import secrets

from zckpt.engine.chunks.source import Source
from zckpt.engine.results import log
from zckpt.engine.save.request import step_of
from zckpt.engine.save.unseen import warn_without_raising
from zckpt.engine.tier.ledger import LEDGER, Ledger, read_ledger, write_ledger
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.storage.base import Storage
from zckpt.storage.local import folders

OTHER_RUN = "other-run-"
#: A file that only holds space. Old steps go after a new ledger, which a disk without a free byte could not take.
_RESERVE = ".zckpt-reserve"
_RESERVE_BYTES = 64 << 10


def ledger_in(local: Storage) -> Ledger | None:
    """The folder's ledger; None if it has none that can be read."""
    with contextlib.suppress(CorruptCheckpointError, OSError):
        return read_ledger(local)
    return None


def adopt(local: Storage, ledger: Ledger) -> None:
    """Give the ledger to a folder that may be new to the run, or have been away."""
    remove_attempts(local)  # a killed job may have left no room even for the ledger
    _take_over(local, ledger_in(local), ledger)


def catch_up(local: Storage, ledger: Ledger) -> None:
    """As `adopt`, for a job that only reads. Another may be saving here, so its attempts and later ledgers stay."""
    before = ledger_in(local)
    if before is None or before.run != ledger.run or before.age < ledger.age:
        local.sweep()
        _take_over(local, before, ledger)


def _take_over(local: Storage, before: Ledger | None, ledger: Ledger) -> None:
    is_foreign = before is not None and before.run != ledger.run
    ids = {entry.step: entry.id for entry in ledger.steps}
    unlisted, replaced = [], []
    for name in local.children():
        step = step_of(name)
        if step is None:
            continue
        if is_foreign or step not in ids:
            unlisted.append(name)
        elif _id_in(local.child(name)) not in (ids[step], None):  # without a manifest, its blocks may serve
            replaced.append(name)
    if before is not None and is_foreign and not before.saves:
        tidy(local, before)  # that run has acknowledged nothing
    elif before is None or is_foreign or ledger.has_missed(before):
        _set_aside(local, unlisted + replaced, before)
    else:
        for name in replaced:
            warn_without_raising(f"Removing {local.child(name).url}: that step was rolled back, and saved again.")
            _remove(local.child(name))
    write_ledger(local, ledger)


def tidy(local: Storage, ledger: Ledger) -> None:
    """Delete the steps that the ledger does not list. Call this only once all nodes have that ledger."""
    listed = {entry.step for entry in ledger.steps}
    for name in local.children():
        if step_of(name) is not None and step_of(name) not in listed:
            _remove(local.child(name))


def remove_attempts(local: Storage) -> None:
    """Delete what unfinished saves have left. The job that holds the ledger is the only one that may still commit."""
    for name in local.unfinished():
        _remove(local.child(name))


def hold_reserve(local: Storage) -> None:
    """Keep room for a ledger and the start of an attempt, if the disk has it to spare."""
    with contextlib.suppress(OSError):
        wanted = _reserve_bytes(local)
        has_enough = os.path.exists(local.child(_RESERVE).url) and local.size(_RESERVE) >= wanted - _RESERVE_BYTES // 2
        if not has_enough and not _has_less_than(local, 2 * wanted):
            local.put(_RESERVE, secrets.token_bytes(wanted))  # zeros take no room where a file system compresses


def release_reserve_if_full(local: Storage) -> None:
    """Before a ledger is written."""
    with contextlib.suppress(OSError):
        if _has_less_than(local, _reserve_bytes(local)):
            os.unlink(local.child(_RESERVE).url)


def _reserve_bytes(local: Storage) -> int:
    return _RESERVE_BYTES + local.size(LEDGER)


def _has_less_than(local: Storage, nbytes: int) -> bool:
    free = local.free_bytes()
    return free is not None and free < nbytes


def _remove(folder: Storage) -> None:
    """What cannot be removed costs only space."""
    try:
        folder.remove()
    except FileNotFoundError:
        pass
    except OSError as error:
        warn_without_raising(f"{folder.url} could not be removed, and keeps taking space: {error}")
    else:
        log.debug("removed %s", folder.url)


def _id_in(step: Storage) -> str | None:
    with contextlib.suppress(CheckpointError):
        return Source.open(step).manifest.id
    return None


def _set_aside(local: Storage, names: list[str], their_ledger: Ledger | None) -> None:
    """With their ledger the new place is that run's local folder, so the run can be gathered or continued from it."""
    if not names:
        return
    # The same name on all nodes, and again if this is cut short.
    place = local.child(OTHER_RUN + (their_ledger.run[:8] if their_ledger else secrets.token_hex(4)))
    if any(os.path.lexists(place.child(name).url) for name in names):
        place = local.child(OTHER_RUN + secrets.token_hex(4))
    folders.make_folders(place.url)
    if their_ledger is not None:
        write_ledger(place, their_ledger)
    for name in names:
        folders.rename(local.child(name).url, place.child(name).url)
    folders.make_durable(place.url)
    folders.make_durable(local.url)
    whose = "are of another run, or of another branch of this one" if their_ledger else f"no readable {LEDGER} lists"
    warn_without_raising(
        f"{local.url} held steps that {whose}: {', '.join(names[-3:])}. They were moved to {place.url}, and take "
        "space there until you delete them."
    )
