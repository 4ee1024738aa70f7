"""A run with a local tier. Each step is saved on the nodes' disks, and some are copied on to shared storage.

| A step | Goes to the directory and its mirror | Stays on the nodes |
|---|---|---|
| Every `durable_every`-th, the job's last, a restored one | Yes | While it is among the newest `keep` |
| A multiple of `keep_every` | Yes | Also until the directory has it |
| The best by `keep_best` | Yes | Also while it is the best |
| Any other | No | While it is among the newest `keep` |

`durable` starts the copies, and says what changes if shared storage does not keep up.
"""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence

from zckpt.engine.load.protocol import LoadRequest
from zckpt.engine.ranks.failures import require_same, sendable
from zckpt.engine.ranks.patience import work_patiently
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import log
from zckpt.engine.run.places import Places, TeamOn, require_newest
from zckpt.engine.run.restoring import Restored, all_steps, roll_back
from zckpt.engine.run.steps.directory import Run
from zckpt.engine.run.steps.retention import Retention
from zckpt.engine.run.tiered.durable import PATIENCE_SECONDS, DurableCopies, scores_of
from zckpt.engine.run.tiered.recovery import ON_NODES, Recovery
from zckpt.engine.save import background
from zckpt.engine.save.planned import Planned, Stored
from zckpt.engine.save.request import SaveRequest, check_step
from zckpt.engine.save.unseen import warn_without_raising
from zckpt.engine.state.adapter import Runtime
from zckpt.engine.tier.ledger import Entry, Ledger
from zckpt.engine.tier.restoring.repair import stop_repair, wait_for_repair
from zckpt.engine.tier.saving.protocol import LocalSave, require_unlisted, save_locally
from zckpt.engine.tier.saving.room import Keeping
from zckpt.engine.tier.tier import LocalTier
from zckpt.errors import CheckpointError, CheckpointNotFoundError, UsageError
from zckpt.format.manifest import Manifest
from zckpt.storage.base import Storage
from zckpt.storage.local.storage import LocalStorage
from zckpt.threads import run_within


class TieredRun(Places):
    """`Places` describes the methods."""

    def __init__(
        self, local: Run, runs: Sequence[Run], retention: Retention, team_on: TeamOn, *, copies: int, durable_every: int
    ) -> None:
        """`runs` is the directory, followed by its mirror, as far as there are any."""
        _require_separate(local.directory, runs)
        self.home = local.directory
        self._tier = LocalTier(local.directory, runs[0].directory if runs else None, copies)
        self._runs = runs
        self._retention = retention
        self._team_on = team_on
        self._is_incremental = local.is_incremental
        self._durable_every = durable_every
        self._copies = DurableCopies(self._tier, local, runs, retention, team_on, durable_every)
        #: The last step that this job has saved or restored, and so knows to be whole.
        self._whole_step: int | None = None
        #: The run's newest step, until `secure_newest` has seen to it.
        self._unsecured: Entry | None = None
        self._has_checked_job = False
        self._may_be_repairing = True

    def steps(self) -> list[int]:
        return sorted({*self._tier.steps(), *all_steps(self._runs)})

    def agreed_steps(self) -> list[int]:
        """As `steps`, but on all ranks together, so that a node that is new or was away has the same answer."""
        team = self._team_on("main")
        self._tier.look(team)
        listed = _steps_of(self._tier.ledger)
        return team.lead("list the steps", lambda: sorted({*listed, *all_steps(self._runs)}), decision=list[int])

    def prepare(self, request: SaveRequest, step: int, previous_step: int | None, *, is_last: bool) -> SaveRequest:
        tier = self._tier
        start_copies = self._copies.prepare(is_last=is_last)

        def check_destination() -> None:
            self._copies.warn_of_failures()
            require_unlisted(tier, tier.ledger, step)
            if previous_step is None:
                for run in self._runs:
                    with contextlib.suppress(OSError):  # a directory that is down does not stop a save
                        run_within(functools.partial(require_newest, run, step), PATIENCE_SECONDS)

        def store(team: Team, planned: Planned) -> Stored:
            self._finish_repair(team)
            keeping = Keeping(self._surplus, self._copies.wait_for_room)
            save = LocalSave(
                tier=tier, step=step, metrics=metrics, keeping=keeping, is_incremental=self._is_incremental
            )
            stored = save_locally(save, team, planned)
            assert tier.ledger is not None
            self._whole_step, self._unsecured = step, tier.ledger.steps[-1]
            start_copies(team)
            return stored

        metrics = self._metrics(request)
        return dataclasses.replace(request, path=tier.at(step), check_destination=check_destination, store=store)

    def wait(self) -> None:
        wait_for_repair(self.home)
        self._copies.wait()

    def secure_newest(self) -> None:
        newest, self._unsecured = self._unsecured, None
        if newest is not None:
            self._copies.secure(newest)

    def restore(self, runtime: Runtime, request: LoadRequest, step: int | None) -> Restored | None:
        team = self._team_on("main")
        self._require_same_options(team)
        self._whole_step = None
        self._has_checked_job = False  # the nodes may be others by now
        self._may_be_repairing = True
        restored = self._recovery(team, runtime, request).run(step)
        if self._unsecured and _entry(self._tier.ledger, self._unsecured.step) != self._unsecured:
            self._unsecured = None
        if restored is None:
            return None
        report, entry = restored.report, _entry(self._tier.ledger, restored.loaded.step)
        if entry is not None and restored.loaded.place == ON_NODES:
            if not (report.skipped or report.unexpected or report.mismatched or report.padded):  # all was verified
                self._whole_step = entry.step
            self._copies.catch_up(team, entry)
        return restored

    def inspect(self, runtime: Runtime, step: int, *, verify: bool) -> Manifest:
        """The manifest of a step. With `verify`, raises CorruptCheckpointError unless the step can be made whole."""
        request = LoadRequest(path=self.home, state={})
        return self._recovery(self._team_on("main"), runtime, request).inspect(step, verify=verify)

    def require_new(self, runtime: Runtime) -> list[str]:
        """For a run without steps: raise CorruptCheckpointError if it has had any. Returns warnings."""
        request = LoadRequest(path=self.home, state={})
        return self._recovery(self._team_on("main"), runtime, request).require_new()

    def _recovery(self, team: Team, runtime: Runtime, request: LoadRequest) -> Recovery:
        return Recovery(team, runtime, self._runs, request, self._tier, self._team_on("tier-reads"))

    def interrupt(self) -> None:
        stop_repair(self.home)

    def roll_back(self, runtime: Runtime, step: int) -> None:
        team = self._team_on("main")

        def require_step(steps: list[int]) -> None:
            require_same("the step", steps)
            if step not in known:
                raise CheckpointNotFoundError(f"The run in {self.home.url} has no step {step}. It has {known}.")

        known = self.agreed_steps()
        team.vote("roll back", lambda: check_step(step), require_step, ballot=int)
        if any(later > step for later in _steps_of(self._tier.ledger)):  # which cannot be brought back
            self.inspect(runtime, int(step), verify=True)
        self._drop_after(team, int(step))

    def drop_after(self, step: int) -> None:
        """As `roll_back`, but there need be no such step. With -1, the run has none afterwards."""
        team = self._team_on("main")
        self._tier.look(team)
        self._drop_after(team, step)

    def _drop_after(self, team: Team, step: int) -> None:
        """The directory goes first, since its steps count whatever the ledger says."""

        def newest_that_stays() -> int:
            staying = [one for one in all_steps(self._runs) if one <= step]
            if not staying:
                for run in self._runs:
                    for later in reversed(run.steps()):
                        run.set_aside(later, "rolled-back")
            return max(staying, default=-1)

        staying = team.lead("roll back", newest_that_stays, decision=int)
        if staying >= 0:
            roll_back(team, self._runs, staying)
        self._unsecured = None
        self._tier.roll_back(team, step, has_other_steps=staying >= 0)
        self._unsecured = _entry(self._tier.ledger, step)
        if self._whole_step != step:
            self._whole_step = None

    def meet(self) -> None:
        """Before a job's first save: find the nodes, compare the ranks' options, and warn of what is amiss."""
        team = self._team_on("main")
        is_known = self._tier.has_looked and len(self._tier.nodes.number_of) == team.size
        if is_known and self._has_checked_job:
            return
        background.wait_until_idle()  # another owner's save may be using the channel
        self._require_same_options(team)
        if not is_known:
            self._tier.look(team)
        self._has_checked_job = True
        self._warn_of_few_nodes(team.rank)

    def _require_same_options(self, team: Team) -> None:
        """These decide, on each rank alone, what it sends and when."""
        retention = self._retention
        options = [self._tier.copies, self._durable_every, retention.keep_every, retention.keep_best, retention.best]
        text = repr([*options, *(sendable(run.directory.url) for run in self._runs)])
        what = "local_copies, durable_every, keep_every, keep_best, best, directory or mirror"
        team.vote("compare options", lambda: text, functools.partial(require_same, what), ballot=str)

    def _warn_of_few_nodes(self, rank: int) -> None:
        nodes, copies = self._tier.nodes.all, self._tier.copies
        if len(nodes) < copies:
            warn_without_raising(
                f"The job has too few nodes for local_copies={copies}. Its ranks see {len(nodes)} distinct `local` in "
                f"all, and a file has no more copies than that. Run on more nodes, each with a folder of its own, or "
                f"pass local_copies={len(nodes)}."
            )
        elif copies > 1 and rank == 0 and len({node.machine for node in nodes}) == 1:
            log.warning("All local folders are on %s, so their copies do not outlast that machine.", nodes[0].host)

    def _metrics(self, request: SaveRequest) -> dict[str, float]:
        """The ledger's JSON holds no infinity, and the largest float does as well. The save refuses a bad metric."""
        name = self._retention.keep_best
        with contextlib.suppress(CheckpointError):
            if name and isinstance(request.metadata, Mapping) and self._retention.score(request.metadata) is not None:
                largest = math.nextafter(math.inf, 0)
                return {name: max(-largest, min(largest, float(request.metadata[name])))}
        return {}

    def _surplus(self, ledger: Ledger, incoming: int, is_short: bool) -> list[int]:
        """A step that is still being copied stays, unless a disk `is_short` of space and no other step can go."""
        if not ledger.steps or (incoming and ledger.steps[-1].step != self._whole_step):
            return []  # the older steps may be the only ones that load
        scores = scores_of(ledger, self._retention)
        ordinary = set(self._retention.surplus(scores, incoming))
        with_milestones = dataclasses.replace(self._retention, keep_every=None).surplus(scores, incoming)
        surplus = [step for step in with_milestones if step in ordinary or self._copies.is_safe(step)]
        still_read = self._copies.still_read(surplus)
        unread = [step for step in surplus if step not in still_read]
        return surplus if is_short and not unread else unread

    def _finish_repair(self, team: Team) -> None:
        """A save clears away attempts and old steps, in which the repair after a restore may still be at work."""
        if self._may_be_repairing:
            work_patiently(team, "finish the repair", lambda: wait_for_repair(self.home))
            self._may_be_repairing = False


def _require_separate(local: Storage, runs: Sequence[Run]) -> None:
    if not isinstance(local, LocalStorage):
        raise UsageError(f"local is {local.url}. It must be a folder on each node's own disk; a URL is the directory.")
    if any(_is_same_folder(local, run.directory) for run in runs):
        raise UsageError(
            f"local is the directory or the mirror itself, {local.url}. Choose a folder on the node's disk."
        )


def _is_same_folder(local: Storage, other: Storage) -> bool:
    """Also by way of a second mount. The nodes' rotation would delete the directory's steps."""
    if not isinstance(other, LocalStorage):
        return False
    with contextlib.suppress(OSError):
        return os.path.samefile(local.url, other.url)
    return local.url == other.url


def _steps_of(ledger: Ledger | None) -> list[int]:
    return [entry.step for entry in ledger.steps] if ledger else []


def _entry(ledger: Ledger | None, step: int) -> Entry | None:
    return next((entry for entry in ledger.steps if entry.step == step), None) if ledger else None
