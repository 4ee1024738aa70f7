"""Which checkpoint some nodes' folders stand for. The ruling ledger decides, as it does for a restore."""

from collections.abc import Sequence
from dataclasses import dataclass

from zckpt.engine.chunks.source import Source
from zckpt.engine.save.request import step_name
from zckpt.engine.saved.node_folder import is_node_folder
from zckpt.engine.tier.ledger import LEDGER, Ledger, choose, read_ledger
from zckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedVersionError,
    UsageError,
)
from zckpt.storage.base import Storage


@dataclass(frozen=True)
class Chosen:
    """One step, in each folder that may have some of its files."""

    step: int
    sources: list[Source]
    #: The acknowledged steps before it.
    earlier: list[int]
    #: A sentence for each thing that was passed over.
    notes: list[str]


def choose_step(folders: Sequence[Storage], step: int | None) -> Chosen:
    """The given step, or else the newest that is acknowledged. The run's directory may be one of the `folders`."""
    ledger, notes = _ruling_ledger(folders)
    if ledger is None:
        if step is None:
            raise CheckpointNotFoundError(
                f"None of the folders has a usable {LEDGER}, which tells the run's steps. Name the folders that were "
                f"given as `local`, or name the step with --step. {' '.join(notes[:2])}".rstrip()
            )
        notes.append(f"There is no ledger to tell whether step {step} was acknowledged, or was rolled back.")
        return _find(folders, step, None, [], notes)
    steps = [entry.step for entry in ledger.steps]
    if not steps:
        raise CheckpointNotFoundError("The run's ledger lists no step. If the run has a directory, look there.")
    wanted = steps[-1] if step is None else step
    if wanted not in steps:
        raise CheckpointNotFoundError(
            f"The run's ledger does not list step {wanted}: it was never acknowledged, or was rolled back or rotated "
            f"away. The newest steps are {steps[-10:]}. A step in the run's directory is whole, and needs no gathering."
        )
    return _find(folders, wanted, ledger.id_of(wanted), steps[: steps.index(wanted)], notes)


def _ruling_ledger(folders: Sequence[Storage]) -> tuple[Ledger | None, list[str]]:
    on_nodes: dict[str, Ledger] = {}
    in_directory = None
    notes = []
    for folder in folders:
        try:
            ledger = read_ledger(folder)
        except (CorruptCheckpointError, OSError) as error:
            notes.append(f"Cannot read the ledger of {folder.url}: {error}")
            continue
        if ledger and in_directory is None and not is_node_folder(folder):
            in_directory = ledger
        elif ledger:
            on_nodes[folder.url] = ledger
    ruling = choose(on_nodes, in_directory)
    if ruling:
        notes += [f"{url} has the ledger of another run." for url, one in on_nodes.items() if one.run != ruling.run]
    return ruling, notes


def _find(
    folders: Sequence[Storage], step: int, checkpoint_id: str | None, earlier: list[int], notes: list[str]
) -> Chosen:
    sources: list[Source] = []
    without_manifest = []
    for folder in folders:
        place = folder.child(step_name(step))
        try:
            source = Source.open(place)
        except CheckpointNotFoundError:
            notes.append(f"{folder.url} has nothing of step {step}.")
        except UnsupportedVersionError:
            raise
        except CheckpointError as error:
            notes.append(f"Cannot use the manifest in {place.url}: {error}")
            without_manifest.append(place)
        else:
            if checkpoint_id in (None, source.manifest.id):
                sources.append(source)
            else:
                notes.append(f"{place.url} is not used: it is of another run, or was rolled back.")
    if not sources:
        raise CorruptCheckpointError(f"None of the folders has the manifest of step {step}. {remedy(earlier)}")
    if len({source.manifest.id for source in sources}) > 1:
        raise UsageError(f"The folders hold different checkpoints as step {step}. Name only those of one run.")
    # Every byte is checked against the manifest's digests, so it does no harm to look there too.
    sources += [Source(place, sources[0].raw) for place in without_manifest]
    return Chosen(step, sources, earlier, notes)


def remedy(earlier: Sequence[int]) -> str:
    """What to do about a step that cannot be made whole."""
    other_step = f", or gather an earlier step with --step {earlier[-1]}" if earlier else ""
    return f"Add the folders of more nodes, or the run's directory{other_step}."
