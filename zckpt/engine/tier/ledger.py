"""The ledger: a small sealed file that says which steps a run has acknowledged on its nodes.

Every node's folder has it, and so has the run's directory if there is one. A node that was away holds an old one, or
one of another run, so `choose` finds the one that *rules*. A step's folder on a node counts only if the ruling ledger
lists the id of its manifest. The ledger says nothing against a step in the directory: those all count.
"""

import secrets
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

import msgspec
from msgspec import Struct, structs

from zckpt.errors import CheckpointError, CorruptCheckpointError, UnsupportedVersionError, UsageError
from zckpt.format.digests import sha256
from zckpt.storage.base import Storage, WrongSizeError

LEDGER = "zckpt-ledger.json"
_MAX_BYTES = 64 << 20
_VERSION = 1
# Of earlier jobs, and of steps that were passed over.
_MOST_REMEMBERED = 256


class Entry(Struct, frozen=True):
    """An acknowledged step."""

    step: int
    #: The `id` in its manifest.
    id: str
    #: The metric of `keep_best` by its name, if the step has it.
    metrics: dict[str, float] = {}


class Ledger(Struct, frozen=True):
    """One version of a run's ledger."""

    #: Random, and the same for the life of the run.
    run: str
    #: The URL of the run's directory; None if it has none.
    directory: str | None
    #: Raised by each job before it changes anything.
    epoch: int = 0
    #: Raised by each change within a job.
    sequence: int = 0
    #: Ascending.
    steps: tuple[Entry, ...] = ()
    #: How many steps the run has acknowledged since it began, or was cleared.
    saves: int = 0
    #: Whether it has ever been rolled back to before its first step.
    was_cleared: bool = False
    #: For each of the jobs that led to this one, the age of its last ledger that the next job knew of.
    forebears: tuple[tuple[int, int], ...] = ()
    #: Acknowledged steps that a restore could not make whole. They count no more, but are never deleted.
    passed_over: tuple[Entry, ...] = ()

    @staticmethod
    def of_new_run(directory: str | None) -> "Ledger":
        """A ledger without steps."""
        return Ledger(secrets.token_hex(16), directory)

    @property
    def age(self) -> tuple[int, int]:
        """Of two ledgers of one run, the later has the greater."""
        return self.epoch, self.sequence

    def id_of(self, step: int) -> str | None:
        """The id of an acknowledged step; None for any other."""
        return next((entry.id for entry in self.steps if entry.step == step), None)

    def has_missed(self, older: "Ledger") -> bool:
        """Whether an older ledger of the run has a step that this one never knew of, as when a cluster was split."""
        if older.run != self.run or not older.steps or older.steps[-1] in self.steps:
            return False
        known_sequences = dict([*self.forebears, self.age])
        return older.sequence > known_sequences.get(older.epoch, 0)

    def for_new_job(self, directory: str | None, latest: tuple[int, int] | None = None) -> "Ledger":
        """With a new epoch. That follows the clock where it can, which orders jobs that had no node in common.

        `latest` is the age of the last ledger that the job has seen on a disk or sent out, if that is not this one.
        """
        latest = latest or self.age
        epoch = max(self.epoch + 1, latest[0] + 1, time.time_ns() // 1000)
        forebears = (*self.forebears, latest)[-_MOST_REMEMBERED:]
        return structs.replace(self, directory=directory, epoch=epoch, sequence=0, forebears=forebears)

    def without(self, steps: Iterable[int]) -> "Ledger":
        """The next version, which lacks these steps."""
        gone = set(steps)
        staying = tuple(entry for entry in self.steps if entry.step not in gone)
        return structs.replace(self, sequence=self.sequence + 1, steps=staying)

    def passing_over(self, ids: Collection[str | None]) -> "Ledger":
        """The next version, in which the steps with these ids are passed over. This one, if it lists none of them."""
        entries = [entry for entry in self.steps if entry.id in ids]
        if not entries:
            return self
        passed_over = (*self.passed_over, *entries)[-_MOST_REMEMBERED:]
        return structs.replace(self.without(entry.step for entry in entries), passed_over=passed_over)

    def up_to(self, step: int) -> "Ledger":
        """The next version, which lacks the steps after this one."""
        return self.without(entry.step for entry in self.steps if entry.step > step)

    def adding(self, entry: Entry) -> "Ledger":
        """The next version, which has a new step as its newest."""
        return structs.replace(self, sequence=self.sequence + 1, steps=(*self.steps, entry), saves=self.saves + 1)


class _Envelope(Struct):
    version: int
    #: Of the bytes of `ledger`, as they stand in the file.
    sha256: str
    ledger: msgspec.Raw


def read_ledger(folder: Storage) -> Ledger | None:
    """The ledger in a node's folder or a run's directory; None if there is none.

    Raises CorruptCheckpointError if it is damaged, and OSError if it cannot be read.
    """
    url = f"{folder.url}/{LEDGER}"
    try:
        envelope = msgspec.json.decode(folder.read(LEDGER, _MAX_BYTES), type=_Envelope)
        if sha256(bytes(envelope.ledger)) != envelope.sha256:
            raise CorruptCheckpointError(f"{url} does not match its own digest.")
        if envelope.version != _VERSION:
            raise UnsupportedVersionError(f"{url} has version {envelope.version}. Upgrade zckpt.")
        return msgspec.json.decode(envelope.ledger, type=Ledger)
    except FileNotFoundError:
        return None
    except (msgspec.MsgspecError, ValueError, RecursionError, WrongSizeError) as error:
        raise CorruptCheckpointError(f"{url} is damaged: {error}.") from error


def write_ledger(folder: Storage, ledger: Ledger) -> None:
    """Replace the ledger, atomically and durably."""
    body = msgspec.json.encode(ledger)
    folder.put(LEDGER, msgspec.json.encode(_Envelope(_VERSION, sha256(body), msgspec.Raw(body))) + b"\n")


def choose(
    on_nodes: Mapping[str, Ledger], in_directory: Ledger | None, directory: str | Literal[False] | None = False
) -> Ledger | None:
    """The ruling ledger, which is the newest of the run that is meant. None if that run has none yet.

    `on_nodes` has ledgers by the names of their folders. The directory's ledger tells which run is meant. Failing that,
    the URL of the `directory` does, or None for a run that has none; False leaves the choice open.

    Raises CheckpointError if nothing tells which of several runs is meant.
    """
    if in_directory is not None:
        return _newest([in_directory, *(one for one in on_nodes.values() if one.run == in_directory.run)])
    by_run: dict[str, list[Ledger]] = {}
    for one in on_nodes.values():
        by_run.setdefault(one.run, []).append(one)
    # A run that never acknowledged a step, as when a job was killed while it began one, has nothing to lose.
    runs = [newest for newest in map(_newest, by_run.values()) if newest.saves or newest.was_cleared]
    meant = [one for one in runs if directory is False or one.directory == directory]
    if len(meant) > 1:
        raise CheckpointError(
            f"The local folders hold {len(meant)} different runs, and nothing tells which is meant: "
            f"{'; '.join(_describe(one, on_nodes) for one in meant[:4])}. Empty the folders of those that are not."
        )
    if meant:
        return meant[0]
    for one in runs:
        # Two directories are two runs. Where one is missing, it may as well be the same run with another argument.
        if one.saves and (one.directory is None or directory is None):
            raise UsageError(
                f"The local folders hold a run that was saved with directory={one.directory!r}, and this manager has "
                f"directory={directory!r}: {_describe(one, on_nodes)}. To continue that run, pass the same. For a new "
                "run, empty those folders or choose another `local`."
            )
    return None


def _newest(ledgers: Iterable[Ledger]) -> Ledger:
    return max(ledgers, key=lambda one: one.age)


def _describe(ledger: Ledger, on_nodes: Mapping[str, Ledger]) -> str:
    names = [name for name, one in on_nodes.items() if one.run == ledger.run]
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return f"steps {[entry.step for entry in ledger.steps][-3:]} in {', '.join(names[:4])}{more}"
