"""What a node's leader does to its folder, to bring it in line with the ruling ledger.

Only what is known to be the run's own is ever deleted. So before a folder first gets a run's ledger, the steps in it
that are not that run's are moved to `other-run-ID/`. So are those of a job that the ruling ledger never knew of. From
then on, a step that the ledger does not list is a leftover, unless a restore has passed it over: a node may have been
left out of that job by mistake, so it is moved to `passed-over-ID/`.
"""

import contextlib
import os
import secrets

from msgspec import structs

from zckpt.engine.chunks.source import Source
from zckpt.engine.results import log
from zckpt.engine.save.request import step_of
from zckpt.engine.save.unseen import warn_without_raising
from zckpt.engine.tier.ledger import LEDGER, Ledger, read_ledger, write_ledger
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.storage.base import Storage
from zckpt.storage.local import folders

OTHER_RUN = "other-run-"
PASSED_OVER = "passed-over-"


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
            if _keep_if_passed_over(local, name, ledger):
                continue
            warn_without_raising(f"Removing {local.child(name).url}: that step was rolled back, and saved again.")
            _remove(local.child(name))
    write_ledger(local, ledger)


def tidy(local: Storage, ledger: Ledger) -> None:
    """Delete the steps that the ledger does not list. Call this only once all nodes have that ledger."""
    listed = {entry.step for entry in ledger.steps}
    for name in local.children():
        is_leftover = step_of(name) is not None and step_of(name) not in listed
        if is_leftover and not _keep_if_passed_over(local, name, ledger):
            _remove(local.child(name))


def _keep_if_passed_over(local: Storage, name: str, ledger: Ledger) -> bool:
    """Whether the step was moved to a folder that has the same name on all nodes, and from which it can be gathered."""
    entries = [entry for entry in ledger.passed_over if entry.step == step_of(name)]
    if entries:
        found = _id_in(local.child(name))
        entries = [entry for entry in entries if found in (entry.id, None)]
    if not entries:
        return False
    place = local.child(PASSED_OVER + entries[-1].id[:8])
    if os.path.lexists(place.child(name).url):
        return False  # so this is a later step of that number, which has lost its manifest
    _move(local, [name], place, structs.replace(ledger, steps=(entries[-1],), passed_over=()))
    warn_without_raising(
        f"A restore could not make {name} whole, so this node's part of it was moved to {place.url}. It takes space "
        "there until you delete it. With the parts of nodes that were missing, `zckpt gather` may still make it whole."
    )
    return True


def remove_attempts(local: Storage) -> None:
    """Delete what unfinished saves have left. The job that holds the ledger is the only one that may still commit."""
    for name in local.unfinished():
        _remove(local.child(name))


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
    _move(local, names, place, their_ledger)
    whose = "are of another run, or of another branch of this one" if their_ledger else f"no readable {LEDGER} lists"
    warn_without_raising(
        f"{local.url} held steps that {whose}: {', '.join(names[-3:])}. They were moved to {place.url}, and take "
        "space there until you delete them."
    )


def _move(local: Storage, names: list[str], place: Storage, ledger: Ledger | None) -> None:
    folders.make_folders(place.url)
    if ledger is not None:
        write_ledger(place, ledger)
    for name in names:
        folders.rename(local.child(name).url, place.child(name).url)
    folders.make_durable(place.url)
    folders.make_durable(local.url)
