"""The folders `checkpoint-N` of a run. Only rank 0 changes them.

Trainer, its subclasses and callbacks all write small files into such a folder, before and after a save begins. A zckpt
checkpoint appears at once and never changes, so it lies one level down:

    checkpoint-500/trainer_state.json
    checkpoint-500/zckpt/

`zckpt/` is made first, and stays empty until the commit. So a step that was cut short is never taken for one that
Trainer itself wrote.
"""

import json
import re
import secrets
from pathlib import Path

from zckpt.engine.results import log
from zckpt.storage import locate

TRAINER_STATE = "trainer_state.json"
_STEP = re.compile(r"checkpoint-([0-9]+)")
#: What Trainer's own checkpoints and `save_model` have of a model and its optimizer.
_STOCK_FILES = re.compile(
    r"(adapter_)?model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?"
    r"|pytorch_model.*|optimizer(\.pt|\.bin|_[0-9]+)|scheduler\.pt|scaler\.pt|rng_state(_[0-9]+)?\.pth"
    r"|global_step[0-9]+|latest"  # DeepSpeed's
)


def checkpoint_in(folder: Path) -> Path:
    """Where the zckpt checkpoint of a step lies."""
    return folder / "zckpt"


def is_ours(folder: Path) -> bool:
    """Whether zckpt began this step, as opposed to Trainer itself."""
    return checkpoint_in(folder).is_dir() or _is_committed(folder)


def is_finished(folder: Path) -> bool:
    """Whether the save of this step came to its end. It may have been damaged since."""
    if is_ours(folder):
        return _is_committed(folder)
    return read_trainer_state(folder) is not None  # Trainer writes that file last


def _is_committed(folder: Path) -> bool:
    return locate(checkpoint_in(folder), None).committed().is_occupied()


def read_trainer_state(folder: Path) -> bytes | None:
    """The contents of trainer_state.json; None if it is missing, or is no JSON."""
    try:
        text = (folder / TRAINER_STATE).read_bytes()
        json.loads(text)
    except (FileNotFoundError, ValueError):
        return None
    return text


def steps_in(run: Path) -> list[Path]:
    """The folders of a run's steps, finished or not, the lowest step first."""
    found = [path for path in run.glob("checkpoint-*") if _STEP.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=number)


def finished_steps_after(folder: Path) -> list[Path]:
    """The finished steps of the same run with a higher number, the lowest first."""
    return [step for step in steps_in(folder.parent) if number(step) > number(folder) and is_finished(step)]


def base_for(folder: Path) -> str | None:
    """The last of our checkpoints up to this step, as a path from the run's folder. None if there is none."""
    for step in reversed(steps_in(folder.parent)):
        if number(step) <= number(folder) and _is_committed(step):
            return str(checkpoint_in(Path(step.name)))
    return None


def number(folder: Path) -> int:
    """The step of a folder checkpoint-N."""
    return int(folder.name.removeprefix("checkpoint-"))


def prepare(folder: Path) -> None:
    """Make a step's folder ready for a save. An earlier zckpt checkpoint in it stays until the new one commits."""
    checkpoint = locate(checkpoint_in(folder), None)
    if checkpoint.is_occupied() and not checkpoint.holds_checkpoint():
        checkpoint.remove()  # so damaged that a save would not recognize it, and would refuse to replace it
    if not is_ours(folder):
        checkpoint_in(folder).mkdir(parents=True)
    # `from_pretrained` would take an earlier run's weights for this step's.
    for path in folder.iterdir():
        if not _STOCK_FILES.fullmatch(path.name):
            continue
        if path.is_dir():
            locate(path, None).remove()
        else:
            path.unlink()


def withdraw_trainer_state(folder: Path) -> bool:
    """If a save replaces a checkpoint, remove its trainer_state.json until the commit. Returns whether it did.

    After a kill, the new file would lie beside the old weights. A missing one is restored from the checkpoint's copy.
    """
    if not _is_committed(folder):
        return False
    (folder / TRAINER_STATE).unlink()
    return True


def put_back_trainer_state(folder: Path, text: str) -> None:
    """Undo `withdraw_trainer_state` once the new checkpoint has committed."""
    try:
        (folder / TRAINER_STATE).write_bytes(text.encode())
    except OSError as error:  # the save itself has succeeded, and a resume restores the file
        log.warning("Could not write %s: %s", folder / TRAINER_STATE, error)


def disown(folder: Path) -> None:
    """Once Trainer itself has saved into a step, remove what an earlier run of ours left, which would be preferred."""
    if checkpoint_in(folder).exists():
        locate(checkpoint_in(folder), None).remove()


def set_aside(folder: Path) -> None:
    """Rename a damaged step, so that it neither counts nor is tried again. `push_to_hub` ignores the new name."""
    name = f"_damaged-{folder.name}-{secrets.token_hex(4)}"
    try:
        locate(folder, None).rename(name)
    except OSError as error:  # a read-only run can still be resumed from
        log.warning("Could not set %s aside: %s", folder, error)
    else:
        log.warning("Set a damaged checkpoint aside as %s", name)


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Once `newest` has committed, remove the oldest steps until `limit` are left. It and the `best` always stay.

    As in Trainer, age goes by the time of writing, so a run that starts over replaces the steps of the one before.
    """
    if limit is None or limit <= 0:
        return
    try:
        for folder in _surplus(newest, limit, best):
            locate(folder, None).remove()
        locate(newest.parent, None).sweep()
    except OSError as error:  # the save itself has succeeded
        log.warning("Could not remove old checkpoints from %s: %s", newest.parent, error)


def _surplus(newest: Path, limit: int, best: str | None) -> list[Path]:
    """Unfinished folders go first, but only for the limit's sake too: one may be a user's own export."""
    kept = {newest.name}
    if best is not None:
        kept.add(Path(best).name)
    steps = steps_in(newest.parent)
    finished = [folder for folder in steps if is_finished(folder)]
    finished.sort(key=lambda folder: folder.stat().st_mtime_ns)
    abandoned = [folder for folder in steps if folder not in finished and number(folder) < number(newest)]
    counted = abandoned + finished
    too_many = max(0, len(counted) - limit)
    return [folder for folder in counted if folder.name not in kept][:too_many]
