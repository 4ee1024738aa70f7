"""Which folder a run resumes from. Rank 0 looks, and all ranks get the same answer or the same error.

Trainer reads the step and the epoch from the folder long before there is an optimizer to load into, and cannot be told
otherwise later. So where there is a choice, a step is verified before Trainer hears of it.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import zckpt
from zckpt.engine.chunks.fetch import fetch, whole_chunk
from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import warn
from zckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError
from zckpt.integrations.local_steps import NO_STEP, LocalSteps, SavedStep
from zckpt.integrations.transformers.trainer import folders
from zckpt.integrations.transformers.trainer.contents import STATE_COPY
from zckpt.storage import locate


class Resumed(NamedTuple):
    """A step of zckpt's that a run resumes from."""

    #: What Trainer is given. It has trainer_state.json.
    folder: Path
    step: SavedStep


def newest_good_step(team: Team, run: Path, local: LocalSteps | None, *, prefer_local: bool) -> Path | SavedStep:
    """The highest step that is finished and intact: a folder in `run`, or a local step. Warns of each higher one.

    `prefer_local` decides between the two for one and the same step.
    """
    steps = team.lead("list the steps", lambda: _survey(run), decision=list[tuple[str, bool]])
    damaged: list[Path] = []
    problems: list[str] = []

    def newer_local_step(than: int) -> SavedStep | None:
        return local.resume(than, lambda step: step, verify_first=True) if local else None

    def pass_over_the_rest(chosen: object) -> None:
        # Only now: if nothing is intact, the next start must find the same steps and fail the same way.
        team.lead("set aside", lambda: _set_aside(damaged))
        for problem in problems:
            warn(f"Resuming from {chosen}, which is not the last step. {problem}")

    for name, is_finished in reversed(steps):
        folder = run / name
        number = folders.number(folder)
        step = newer_local_step(number - 1 if prefer_local else number)
        if step is not None:
            pass_over_the_rest(step.name)
            return step
        if not is_finished:
            problems.append(f"The save of {folder} did not finish.")
            continue
        try:
            _verify(team, folder)
        except (CorruptCheckpointError, CheckpointNotFoundError) as error:
            damaged.append(folder)
            problems.append(f"{folder} is damaged: {error}")
            continue
        pass_over_the_rest(folder)
        return folder
    step = newer_local_step(NO_STEP)
    if step is not None:
        pass_over_the_rest(step.name)
        return step
    if local and not damaged:
        local.require_none_lost()
    listing = "".join(f"\n  {problem}" for problem in problems)
    if damaged:
        raise CorruptCheckpointError(
            f"No checkpoint in {run} can be loaded:{listing}\nRepair one, or move them away to start from scratch."
        )
    raise UsageError(
        f"No valid checkpoint found in output directory ({run}).{listing}\n"
        "To start from scratch, leave out resume_from_checkpoint."
    )


def _survey(run: Path) -> list[tuple[str, bool]]:
    """The name of each step, and whether it is finished. Frees the space that killed saves have taken."""
    steps = folders.steps_in(run)
    for folder in steps:
        locate(folder, None).sweep()
    return [(folder.name, folders.is_finished(folder)) for folder in steps]


def _set_aside(damaged: list[Path]) -> None:
    for folder in damaged:
        folders.set_aside(folder)


def _verify(team: Team, folder: Path) -> None:
    """Raise if a load would find damage. The ranks share the reading. Trainer's own files have no checksums."""
    if is_ours(team, folder):
        team.each("verify a step", functools.partial(_verify_share, folder, team.rank, team.size))


def _verify_share(folder: Path, rank: int, size: int) -> None:
    source = Source.open(locate(folders.checkpoint_in(folder), None))
    source.load_parts({part.rank: f"the values of rank {part.rank}" for part in source.manifest.parts[rank::size]})
    reads = []
    for name in list(source.manifest.arrays())[rank::size]:
        for _, entry in source.entries(name):
            reads.extend(whole_chunk(source, name, entry))
    fetch(source, reads, "sha256", copy=False)


def is_ours(team: Team, folder: Path) -> bool:
    """Whether a step is zckpt's, and not one that Trainer itself wrote. Raises if it is zckpt's but unfinished."""
    return team.lead("look at a step", lambda: _is_ours_and_finished(folder), decision=bool)


def open_step(team: Team, folder: Path) -> bool:
    """Whether a step is zckpt's. If so, Trainer can rely on its trainer_state.json afterwards."""
    if not is_ours(team, folder):
        return False
    for text in team.lead("check trainer_state.json", lambda: _mend_trainer_state(folder), decision=list[str]):
        warn(text)
    return True


def refuse_our_step(resume_from: str | bool | None, run: Path, setup: str) -> None:
    """For a set-up with Trainer's own checkpoints, which would find no weights in a step of ours."""
    if not resume_from:
        return
    chosen = folders.steps_in(run)[-1:] if resume_from is True else [Path(resume_from)]
    for folder in filter(folders.is_ours, chosen):
        raise UsageError(
            f"{folder} is zckpt's, and a Trainer with {setup} cannot resume from it. Resume without that, or start a "
            "new run from its weights."
        )


def _is_ours_and_finished(folder: Path) -> bool:
    if locate(folder, None).holds_checkpoint():
        raise UsageError(
            f"{folder} is a bare zckpt checkpoint. Trainer resumes from a folder checkpoint-N, which has "
            f"{folders.TRAINER_STATE} and zckpt/ in it. To take only weights from it, use zckpt.load."
        )
    if not folders.is_ours(folder):
        return False
    if not folders.is_finished(folder):
        raise CheckpointNotFoundError(
            f"The save of {folder} did not finish. With resume_from_checkpoint=True, the last good step is taken."
        )
    return True


def _mend_trainer_state(folder: Path) -> list[str]:
    """Compare the file with the checkpoint's copy, which alone is durable and has a digest. Returns warnings."""
    path = folder / folders.TRAINER_STATE
    saved = zckpt.open(folders.checkpoint_in(folder)).state[STATE_COPY].encode()
    found = folders.read_trainer_state(folder)
    if found is None:
        path.write_bytes(saved)
        return [f"{path} was missing or damaged, and has been restored from the checkpoint's copy."]
    if found != saved:
        return [
            f"{path} has changed since it was saved, and is used as it is now. Unless you edited it, delete it: it is "
            "then restored from the checkpoint's copy."
        ]
    return []
