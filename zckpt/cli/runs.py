"""`zckpt ls`, `zckpt prune` and `zckpt gather`: the commands that work on a directory of checkpoints."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from zckpt.cli import signals
from zckpt.cli.info import summary
from zckpt.cli.terminal import Result, progress
from zckpt.cli.text import Line, Page, count, paragraph, size, table
from zckpt.cli.values import assignments, cut
from zckpt.engine.chunks.source import Source
from zckpt.engine.reader.display import natural_key
from zckpt.engine.reader.lazy_values import metadata_of
from zckpt.engine.run.steps.directory import MAX_LOOKS, Run, reason_set_aside, step_name
from zckpt.engine.run.steps.planner import RemovalPlan, plan_removal
from zckpt.engine.run.steps.retention import Retention
from zckpt.engine.save.request import step_of
from zckpt.engine.saved.node_folder import is_node_folder
from zckpt.engine.tier.gathering.choosing import choose_step
from zckpt.engine.tier.gathering.holdings import Holding, NodeFolder
from zckpt.engine.tier.gathering.merging import gather
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, UsageError
from zckpt.storage import locate
from zckpt.storage.base import Storage
from zckpt.threads import run_all, thread_count

_HEADER = ["checkpoint", "step", "ranks", "tensors", "size", "created (UTC)", "parts here"]
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class _Listed:
    """One checkpoint of a listing. Its manifest is not kept: a run may have thousands."""

    name: str
    path: str
    problem: str | None = None
    #: The figures of its manifest, as in the JSON output.
    figures: dict[str, Any] = field(default_factory=dict)
    metadata: str = ""
    #: Only in a node's folder.
    holding: Holding | None = None

    @property
    def set_aside(self) -> str | None:
        return reason_set_aside(self.name)

    def data(self) -> dict[str, Any]:
        place = {"name": self.name, "path": self.path, "set_aside": self.set_aside, "problem": self.problem}
        if self.holding:
            return place | self.figures | asdict(self.holding)
        return place | self.figures


def list_run(path: str) -> Result:
    """`zckpt ls`: every checkpoint directly inside a directory, whatever its name."""
    directory = _directory(path)
    node, ledger_problem = _node_at(directory)
    found, unfinished = _list(directory, node)
    in_use = [one for one in found if not one.set_aside]
    problems = [one.problem for one in in_use if one.problem]
    absent = node.absent([one.name for one in found]) if node else []
    if ledger_problem:
        problems.append(ledger_problem)

    def data() -> dict[str, Any]:
        listing: dict[str, Any] = {
            "path": directory.url,
            "checkpoints": [one.data() for one in found],
            "unfinished": unfinished,
        }
        if node:
            steps = [entry.step for entry in node.ledger.steps]
            listing["node"] = {"directory": node.ledger.directory, "steps": steps, "absent": absent}
        if ledger_problem:
            listing["problem"] = ledger_problem
        return listing

    def lines(page: Page) -> Iterator[Line]:
        yield from _table(in_use, page)
        if not found:
            yield from paragraph(f"There are no checkpoints in {directory.url}.", page)
        for one in found:
            if one.set_aside:
                yield (f"Set aside: {one.name}", "yellow")
        if node:
            yield from _node_notes(in_use, absent, page)
        if unfinished:
            who = "the next save" if node else "`zckpt prune`"
            text = f"{count(len(unfinished), 'unfinished attempt')}; {who} clears those that were abandoned."
            yield from paragraph(text, page, "yellow")
        for problem in problems:
            yield from paragraph(problem, page, "red", "- ", "  ")

    return Result(data, lines, 1 if problems else 0)


def _node_at(directory: Storage) -> tuple[NodeFolder | None, str | None]:
    """The node's folder that this is, if it is one; and what is wrong with a ledger there."""
    try:
        return NodeFolder.at(directory), None
    except CheckpointError as error:
        return None, str(error)


def _node_notes(found: list[_Listed], absent: list[int], page: Page) -> Iterator[Line]:
    text = "This is one node's folder. `zckpt gather` makes an ordinary checkpoint of all nodes' folders."
    yield from paragraph(text, page)
    for one in found:
        if one.holding and not one.holding.acknowledged:
            text = f"{one.name} is not in this node's ledger: it was never acknowledged, or was rolled back."
            yield from paragraph(text, page, "yellow")
    for step in absent:
        yield from paragraph(f"Step {step} is in the ledger, and this node has nothing of it.", page, "yellow")


def _directory(path: str) -> Storage:
    directory = locate(path)
    if not directory.remote and not os.path.isdir(directory.url):
        raise CheckpointNotFoundError(f"There is no directory at {directory.url}. Check the path.")
    if directory.holds_checkpoint():
        raise UsageError(f"{directory.url} is a checkpoint. Name the directory that holds it, or use `zckpt info`.")
    return directory


def _list(directory: Storage, node: NodeFolder | None) -> tuple[list[_Listed], list[str]]:
    """The checkpoints, and the names of the unfinished attempts. Where rotation took them all, look again."""
    children = directory.children()
    for _ in range(MAX_LOOKS):
        # After the children, so that an attempt which begins meanwhile cannot pass for a checkpoint.
        unfinished = directory.unfinished()
        names = sorted(set(children) - set(unfinished), key=natural_key)
        threads = thread_count(remote=directory.remote)
        looked_at = run_all(lambda name: _look_at(directory, name, node), names, threads)
        found = [one for one in looked_at if one]
        if found:
            break
        earlier, children = children, directory.children()
        if children == earlier:
            break
    return found, unfinished


def _look_at(directory: Storage, name: str, node: NodeFolder | None) -> _Listed | None:
    """None for what is no checkpoint, or has just been rotated away."""
    place = directory.child(name)
    try:
        if not place.holds_checkpoint():
            return None
        manifest = Source.open(place).manifest
        holding = node.holding(name, manifest) if node else None
    except OSError as error:
        if not name.startswith("step_"):  # such as lost+found
            return None
        return _Listed(name, place.url, problem=str(error))
    except CheckpointError as error:
        if isinstance(error, CheckpointNotFoundError) and not place.holds_checkpoint():
            return None
        return _Listed(name, place.url, problem=str(error))
    figures = summary(manifest) | {"tensor_count": len(manifest.state_tensors())}
    metadata = " ".join(assignments(manifest.metadata, manifest, rounded=True))
    return _Listed(name, place.url, figures=figures, metadata=metadata, holding=holding)


def _table(found: list[_Listed], page: Page) -> list[Line]:
    rows = [_cells(one) for one in found]
    # The metadata gets the width that the other columns leave. An empty column is not shown.
    columns = [column for column in zip(_HEADER, *rows, strict=True) if any(column[1:])]
    used = sum(max(map(len, column)) + 2 for column in columns)
    room = max(12, (page.width or 200) - used)
    for row, one in zip(rows, found, strict=True):
        row.append(cut(one.metadata, room, page))
    return table([*_HEADER, "metadata"], rows, "<>>>><><", page)


def _cells(one: _Listed) -> list[str]:
    if one.problem:
        return [one.name, "", "", "", "", "unreadable", ""]
    figures = one.figures
    step = ""
    if figures["step"] is not None and one.name != step_name(figures["step"]):  # else the name says it already
        step = str(figures["step"])
    created = figures["created"][:16].replace("T", " ")
    here = f"{len(one.holding.parts_here)} of {one.holding.part_count}" if one.holding else ""
    tensors = f"{figures['tensor_count']:,}"
    return [one.name, step, str(figures["world_size"]), tensors, size(figures["bytes"]), created, here]


@dataclass(frozen=True, kw_only=True)
class _Pruned:
    """What `prune` did, or would do."""

    path: str
    dry_run: bool
    plan: RemovalPlan
    #: Why each of these could not be removed.
    unremovable: dict[int, str]
    #: Checkpoints whose names are not those of steps.
    ignored: list[str]
    cleared: list[str]
    unfinished: list[str]

    @property
    def removed(self) -> list[int]:
        return [step for step in self.plan.remove if step not in self.unremovable]

    def data(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "dry_run": self.dry_run,
            "removed": self.removed,
            "kept": self.plan.keep,
            "damaged": [{"step": step, "problem": fault.problem} for step, fault in self.plan.faulty.items()],
            "unremovable": [{"step": step, "problem": problem} for step, problem in self.unremovable.items()],
            "ignored": self.ignored,
            "cleared": self.cleared,
            "unfinished": self.unfinished,
        }

    def lines(self, page: Page) -> Iterator[Line]:
        yield from self._fates()
        for step, fault in self.plan.faulty.items():
            text = f"Step {step} stays, and does not count as kept: {fault.problem}"
            yield from paragraph(text, page, "red", "- ", "  ")
        for step, problem in self.unremovable.items():
            yield from paragraph(f"Step {step} could not be removed: {problem}", page, "red", "- ", "  ")
        if self.ignored:
            names = ", ".join(self.ignored[:_NAMES_SHOWN])
            if len(self.ignored) > _NAMES_SHOWN:
                names += ", ..."
            text = f"Ignored {count(len(self.ignored), 'checkpoint')} ({names}), since `prune` handles only names like "
            yield from paragraph(f"{text}step_00001000.", page, "yellow")
        yield from paragraph(self._totals(), page)

    def _fates(self) -> Iterator[Line]:
        removed, kept = ("would remove", "keep") if self.dry_run else ("removed", "kept")
        fates = dict.fromkeys(self.removed, (removed, "yellow"))
        fates |= dict.fromkeys(self.plan.keep, (kept, ""))
        fates |= dict.fromkeys(self.plan.faulty, ("damaged", "red"))
        fates |= dict.fromkeys(self.unremovable, ("failed", "red"))
        for step, (fate, style) in sorted(fates.items()):
            yield [(fate.ljust(len(removed) + 2), style), step_name(step)]

    def _totals(self) -> str:
        removed, kept = ("Would remove", "would stay") if self.dry_run else ("Removed", "kept")
        text = f"{removed} {count(len(self.removed), 'checkpoint')}"
        if self.cleared:
            text += f" and {count(len(self.cleared), 'abandoned attempt')}"
        if self.plan.keep or not self.ignored:  # else "0 would stay" would be untrue
            text += f"; {len(self.plan.keep):,} {kept}"
        attempts = count(len(self.unfinished), "unfinished attempt")
        if self.unfinished and self.dry_run:
            return f"{text}. Of {attempts}, those that were abandoned would be cleared."
        if self.unfinished:
            return f"{text}. Left {attempts} that may still be running."
        return f"{text}."


def prune_run(path: str, retention: Retention, dry_run: bool) -> Result:
    """`zckpt prune`: remove the steps that the manager's rotation would, and abandoned attempts."""
    directory = _directory(path)
    if is_node_folder(directory):
        raise UsageError(
            f"{directory.url} is one node's folder of a local tier, whose steps the manager removes on all nodes "
            "together. Set its `keep`, or prune the run's directory. If this is that directory and it has been moved, "
            "save to it once at its new place first."
        )
    run = Run(directory)
    _require_metric(run, retention)
    with progress("Verifying") as report:
        plan = plan_removal(run, retention, progress=report)
    unfinished_before = unfinished = directory.unfinished()
    unremovable = {}
    if not dry_run:
        with signals.leaving("Each checkpoint is either whole or gone. Run the same command again to finish."):
            directory.sweep()
            for step in plan.remove:
                try:
                    run.remove(step)
                except OSError as error:
                    unremovable[step] = str(error)
        unfinished = directory.unfinished()
    pruned = _Pruned(
        path=directory.url,
        dry_run=dry_run,
        plan=plan,
        unremovable=unremovable,
        ignored=sorted(run.other_checkpoints(), key=natural_key),
        cleared=[name for name in unfinished_before if name not in unfinished],
        unfinished=unfinished,
    )
    return Result(pruned.data, pruned.lines, 1 if plan.faulty or unremovable else 0)


def _require_metric(run: Run, retention: Retention) -> None:
    """A slip in `--keep-best` must not cost the best checkpoint: some step must have the key, and only as a number."""
    if retention.keep_best is None:
        return
    steps = run.steps()
    keys: set[object] = set()
    for step in steps:
        try:
            metadata = metadata_of(Source.open(run.at(step)))
        except (CorruptCheckpointError, CheckpointNotFoundError):
            continue
        retention.score(metadata)
        keys.update(metadata)
    if steps and retention.keep_best not in keys:
        raise UsageError(
            f"No checkpoint in {run.directory.url} has {retention.keep_best!r} in its metadata, so none is best. "
            f"The keys are {sorted(key for key in keys if isinstance(key, str))[:20]}."
        )


def gather_step(folders: list[str], dst: str, *, step: int | None, overwrite: bool) -> Result:
    """`zckpt gather`: one ordinary checkpoint from the folders of a run's nodes."""
    places = {place.url: place for place in map(_node_folder, folders)}
    destination = locate(dst)
    if step_of(os.path.basename(destination.url)) is not None and is_node_folder(destination.parent()):
        raise UsageError(
            f"{destination.url} is the place of a step in a node's folder, which the manager's next save may delete. "
            "Choose another destination."
        )
    chosen = choose_step(list(places.values()), step)
    left = f"Nothing half-written is left at {destination.url}. Run the same command again to resume."
    with signals.leaving(left), progress("Gathering") as report:
        damaged = gather(chosen, destination, overwrite=overwrite, progress=report)

    def data() -> dict[str, Any]:
        return {"dst": destination.url, "step": chosen.step, "damaged": damaged, "notes": chosen.notes}

    def lines(page: Page) -> Iterator[Line]:
        for note in [*chosen.notes, *(f"Read around damage in {url}" for url in damaged)]:
            yield from paragraph(note, page, "yellow", "- ", "  ")
        held = size(chosen.sources[0].manifest.tensor_bytes())
        yield from paragraph(f"Gathered and verified step {chosen.step} ({held}): {destination.url}", page)

    return Result(data, lines)


def _node_folder(path: str) -> Storage:
    try:
        return _directory(path)
    except UsageError:
        if not locate(path).holds_checkpoint():
            raise
        raise UsageError(f"{path} is one step. Name the node's folder that holds it, and use --step.") from None
