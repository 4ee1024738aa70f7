"""`zckpt ls` and `zckpt prune`."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from zckpt.cli import signals
from zckpt.cli.info import summary
from zckpt.cli.terminal import Result, progress
from zckpt.cli.text import Line, Page, count, paragraph, size, table
from zckpt.cli.values import assignments, cut
from zckpt.engine.chunks.source import Source
from zckpt.engine.run.directory import SET_ASIDE, Run
from zckpt.engine.run.prune import plan_pruning
from zckpt.engine.run.retention import Retention
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, UsageError
from zckpt.storage import locate
from zckpt.storage.base import Storage
from zckpt.threads import run_all, thread_count


@dataclass(frozen=True)
class _Listed:
    """No manifest is kept: a run may have thousands."""

    record: dict[str, Any]
    metadata: str = ""


def _directory(path: str) -> Storage:
    directory = locate(path)
    if not directory.remote and not os.path.isdir(directory.url):
        raise CheckpointNotFoundError(f"There is no directory at {directory.url}. Check the path.")
    if directory.holds_checkpoint():
        raise UsageError(f"{directory.url} is a checkpoint. Name the directory that holds it, or use `zckpt info`.")
    return directory


def _look(directory: Storage, name: str) -> _Listed | None:
    place = directory.child(name)
    aside = SET_ASIDE.fullmatch(name)
    record: dict[str, Any] = {"name": name, "path": place.url, "set_aside": aside and aside[1], "problem": None}
    try:
        if not place.holds_checkpoint():
            return None
        manifest = Source.open(place).manifest
    except (CheckpointError, OSError) as error:
        if isinstance(error, CheckpointNotFoundError) and not isinstance(error, CorruptCheckpointError):
            return None  # rotated away meanwhile
        if isinstance(error, OSError) and not name.startswith("step_"):
            return None  # such as lost+found
        return _Listed(record | {"problem": str(error)})
    record |= summary(manifest) | {"tensor_count": len(manifest.tensors)}
    return _Listed(record, " ".join(assignments(manifest.metadata, manifest, rounded=True)))


def _natural(name: str) -> list[tuple[int, str]]:
    return [(len(part) if at % 2 else 0, part) for at, part in enumerate(re.split("0*([0-9]+)", name))]


def list_run(path: str) -> Result:
    directory = _directory(path)
    # Listed in this order, so that an attempt which begins meanwhile cannot pass for a checkpoint.
    children, unfinished = directory.children(), directory.unfinished()
    names = sorted(set(children) - set(unfinished), key=_natural)
    looked = run_all(lambda name: _look(directory, name), names, thread_count(remote=directory.remote))
    found = [one for one in looked if one]
    records = [one.record for one in found]
    problems = [one["problem"] for one in records if one["problem"] and not one["set_aside"]]

    def lines(page: Page) -> Iterator[Line]:
        yield from _listing([one for one in found if not one.record["set_aside"]], page)
        if not found:
            yield from paragraph(f"There are no checkpoints in {directory.url}.", page)
        yield from [(f"Set aside: {one['name']}", "yellow") for one in records if one["set_aside"]]
        if unfinished:
            text = f"{count(len(unfinished), 'unfinished attempt')}; `zckpt prune` clears those that were abandoned."
            yield from paragraph(text, page, "yellow")
        for problem in problems:
            yield from paragraph(problem, page, "red", "- ", "  ")

    data = {"path": directory.url, "checkpoints": records, "unfinished": unfinished}
    return Result(lambda: data, lines, 1 if problems else 0)


def _listing(found: list[_Listed], page: Page) -> list[Line]:
    rows: list[list[str]] = []
    for one in found:
        record = one.record
        if record["problem"]:
            rows.append([record["name"], "", "", "", "", "unreadable"])
            continue
        # A run's names say the step already.
        step = "" if record["step"] is None or record["name"] == f"step_{record['step']:08d}" else str(record["step"])
        created = record["created"][:16].replace("T", " ")
        counts = [str(record["world_size"]), f"{record['tensor_count']:,}", size(record["bytes"])]
        rows.append([record["name"], step, *counts, created])
    header = ["checkpoint", "step", "ranks", "tensors", "size", "created (UTC)"]
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    room = max(12, (page.width or 200) - sum(max(map(len, column)) + 2 for column in columns))
    with_metadata = [[*row, cut(one.metadata, room, page)] for row, one in zip(rows, found, strict=True)]
    return table([*header, "metadata"], with_metadata, "<>>>><<", page)


def prune_run(path: str, retention: Retention, dry_run: bool) -> Result:
    run = Run(directory := _directory(path))
    with progress("Verifying") as report:
        plan = plan_pruning(run, retention, report)
    before = unfinished = directory.unfinished()
    if not dry_run:
        with signals.leaving("Each checkpoint is either whole or gone. Run the same command again to finish."):
            directory.sweep()
            for step in plan.doomed:
                run.remove(step)
        unfinished = directory.unfinished()
    cleared = [name for name in before if name not in unfinished]

    def data() -> dict[str, Any]:
        steps = {"removed": plan.doomed, "kept": plan.kept}
        damaged = [{"step": step, "problem": problem} for step, problem in plan.damaged.items()]
        attempts = {"cleared": cleared, "unfinished": unfinished}
        return {"path": directory.url, "dry_run": dry_run, **steps, "damaged": damaged, **attempts}

    def lines(page: Page) -> Iterator[Line]:
        gone = ("would remove" if dry_run else "removed", "yellow")
        fates = dict.fromkeys(plan.doomed, gone) | dict.fromkeys(plan.kept, ("keep" if dry_run else "kept", ""))
        for step, (fate, style) in sorted((fates | dict.fromkeys(plan.damaged, ("damaged", "red"))).items()):
            yield [(fate.ljust(len(gone[0]) + 2), style), run.at(step).url.rpartition("/")[2]]
        for step, problem in plan.damaged.items():
            yield from paragraph(f"Step {step} stays, and does not count as kept: {problem}", page, "red", "- ", "  ")
        text = f"{'Would remove' if dry_run else 'Removed'} {count(len(plan.doomed), 'checkpoint')}"
        text += f" and {count(len(cleared), 'abandoned attempt')}" if cleared else ""
        text += f"; {len(plan.kept):,} {'would stay' if dry_run else 'kept'}."
        if unfinished and dry_run:
            text += f" Of {count(len(unfinished), 'unfinished attempt')}, those that were abandoned would be cleared."
        elif unfinished:
            text += f" Left {count(len(unfinished), 'unfinished attempt')} that may still be running."
        yield from paragraph(text, page)

    return Result(data, lines, 1 if plan.damaged else 0)
