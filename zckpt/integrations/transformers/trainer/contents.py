"""What a step's checkpoint holds, and how that is loaded again.

| Entry | |
|---|---|
| `model` | All of it; under PEFT, only what the base model cannot supply |
| `optim`, `scheduler`, `scaler`, `rng` | Unless `save_only_model`. `scaler` only if there is one |
| `engine` | Under DeepSpeed, in place of `model` and `optim`, which it has inside it |
| `trainer_state` | The text of trainer_state.json, which has the step, the log and the callbacks' states |
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
import transformers

import zckpt
from zckpt.engine.chunks.source import Source
from zckpt.engine.results import warn
from zckpt.format.names import name_of
from zckpt.format.values import entries as entries_of
from zckpt.integrations.local_steps import SavedStep
from zckpt.integrations.transformers.trainer import folders
from zckpt.integrations.transformers.trainer.position import Batching
from zckpt.storage import locate
from zckpt.torch.adapters import partial
from zckpt.torch.state.deepspeed.internals import is_engine
from zckpt.torch.tensors.describe import is_dtensor

#: Text, since an array that grows would make each save plan anew, and each replica copy all of the state.
STATE_COPY = "trainer_state"
_RUNNING_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}


def state_to_save(trainer: transformers.Trainer, *, only_model: bool, with_embeddings: bool) -> dict[str, Any]:
    """This rank's state, to which rank 0 must add STATE_COPY. `with_embeddings` matters only under PEFT."""
    state = {_model_key(trainer): _model_to_save(trainer, with_embeddings)}
    if not only_model:
        state |= _training_objects(trainer)
        state["rng"] = zckpt.RngState()
    return state


def name_of_model(state: dict[str, Any]) -> str:
    """Where in a checkpoint of this state the model's entries lie."""
    return "engine/model" if "engine" in state else "model"


def metadata_to_save(state: dict[str, Any], batching: Batching | None) -> dict[str, Any]:
    """What a resume must know before it loads."""
    metadata: dict[str, Any] = {"entries": list(state)}
    if batching is not None:
        metadata["batching"] = dataclasses.asdict(batching)
    return metadata


def step_in(folder: Path) -> SavedStep:
    """The checkpoint in a folder checkpoint-N."""
    path = folders.checkpoint_in(folder)
    return SavedStep(str(folder), Source.open(locate(path, None)).manifest, functools.partial(zckpt.load, path))


def saved_batching(step: SavedStep) -> Batching | None:
    """How the run that saved a step cut its data."""
    fields = step.metadata.get("batching")
    if fields is None:
        return None
    return Batching(**fields)


def load_training(trainer: transformers.Trainer, step: SavedStep) -> None:
    """Load the model, the optimizer, the scheduler and the scaler: all of them, or after an error none."""
    entries = set(step.metadata["entries"])
    if entries.isdisjoint(["optim", "engine"]):
        load_model(trainer, step)
        warn(f"{step.name} was saved with save_only_model, so the optimizer and the learning rate schedule start anew.")
        return
    objects = _training_objects(trainer)
    unsaved = [name for name in objects if name not in entries | {"optim"}]
    state = {_model_key(trainer): _model_to_load(trainer, step)}
    state |= {name: value for name, value in objects.items() if name not in unsaved}
    others = [name for name in state if name != _model_key(trainer)]
    if "engine" in state:
        saved = entries_of((entries_of(step.manifest.state) or {}).get("engine")) or ["optim"]
        others += [f"engine/{name}" for name in saved if name != "model"]
    _load(step, state, *partial.part_to_load(step.metadata, name_of_model(state), others))
    for name in unsaved:
        warn(f"{step.name} has no {name} of this kind, so that starts anew.")


def load_model(trainer: transformers.Trainer, step: SavedStep) -> None:
    """Load the weights alone."""
    state = {_model_key(trainer): _model_to_load(trainer, step)}
    include, exclude = partial.part_to_load(step.metadata, name_of_model(state), others=[])
    if include is None and "engine" in state:
        include = ["engine/model"]
    _load(step, state, include, exclude)


def load_rng(step: SavedStep) -> None:
    """Give each rank its random numbers back. On another number of ranks they stay as they were seeded."""
    if "rng" in step.metadata["entries"]:
        _load(step, {"rng": zckpt.RngState()})


def _load(
    step: SavedStep,
    state: dict[str, Any],
    include: list[str] | None = None,
    exclude: list[str] | None = None,
) -> None:
    rename = None
    if "engine" in step.metadata["entries"]:  # the other way round, zckpt finds the engine by itself
        rename = {f"engine/{name}": name for name in ("model", "optim") if name in state}
    try:
        report = step.load(state, reshard=True, cast=True, include=include, exclude=exclude, rename=rename)
    except zckpt.StateMismatchError as error:
        error.add_note(
            "Trainer has no such options: it needs the model, the trainable parameters and the optimizer that saved "
            "the step. To go on with others, load the weights with zckpt.load, and train without "
            "resume_from_checkpoint."
        )
        raise
    if report.cast:
        warn(f"{len(report.cast)} tensors of {report.path}, such as {report.cast[0]}, were cast to this run's dtype.")


def _model_key(trainer: transformers.Trainer) -> str:
    return "engine" if is_engine(trainer.model_wrapped) else "model"


def _training_objects(trainer: transformers.Trainer) -> dict[str, Any]:
    """What is saved beside the model or the engine."""
    model: Any = trainer.model_wrapped
    objects = {"optim": trainer.optimizer, "scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
    if is_engine(model):
        del objects["optim"]
        if model.lr_scheduler is not None:
            del objects["scheduler"]
    return {name: value for name, value in objects.items() if value is not None}


def has_adapters(model: Any) -> bool:
    """True for a PeftModel, and for a model on which `add_adapter` was called."""
    return bool(getattr(model, "peft_config", None))


def _model_to_save(trainer: transformers.Trainer, with_embeddings: bool) -> Any:
    model: Any = trainer.model
    if not has_adapters(model):
        return trainer.model_wrapped  # through DDP, zckpt knows which ranks are replicas
    embeddings = set()
    if with_embeddings:
        layers = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
        embeddings = {id(parameter) for layer in layers for parameter in layer.parameters()}
    entries = {}
    for name, tensor in _tensors(model).items():
        is_wanted = _is_tuned(model, name, tensor) or id(tensor) in embeddings
        # Buffers may differ by rank, and DDP goes on with rank 0's.
        is_own = trainer.args.should_save or isinstance(tensor, torch.nn.Parameter) or is_dtensor(tensor)
        if is_wanted and is_own:
            entries[name] = tensor
    return entries


def _model_to_load(trainer: transformers.Trainer, step: SavedStep) -> Any:
    model = trainer.model
    if not has_adapters(model):
        return trainer.model_wrapped
    return {
        name: tensor
        for name, tensor in _tensors(model).items()
        if _is_tuned(model, name, tensor) or name_of(("model", name)) in step.manifest.tensors
    }


def _tensors(model: Any) -> dict[str, torch.Tensor]:
    """The model's own tensors, not copies, by names that are the same with and without torch.compile."""
    entries = model.state_dict(keep_vars=True)
    return {name.replace("_orig_mod.", ""): value for name, value in entries.items() if torch.is_tensor(value)}


def _is_tuned(model: Any, name: str, tensor: torch.Tensor) -> bool:
    """Whether training changes a tensor, or it belongs to an adapter. PEFT puts the adapter's name into its names."""
    parts = name.split(".")
    return tensor.requires_grad or parts[-1] in _RUNNING_STATISTICS or any(one in parts for one in model.peft_config)


def may_have_new_tokens(model: Any) -> bool:
    """Whether a PEFT model's frozen embeddings must be saved too, because the base model lacks some of their rows."""
    if not has_adapters(model) or not isinstance(getattr(model, "config", None), transformers.PreTrainedConfig):
        return False
    config = model.config
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    if vocabulary is None or not config.name_or_path:
        return False
    try:
        base = type(config).from_pretrained(config.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return True
    return bool(base.get_text_config().vocab_size != vocabulary)
