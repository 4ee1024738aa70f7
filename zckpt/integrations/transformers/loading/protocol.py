"""`load_pretrained`: what `from_pretrained` does, for a model that exists already and may be sharded."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from msgspec import Struct
from torch import nn
from transformers import PreTrainedModel

import zckpt
from zckpt.engine.load.match.findings import some
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import LoadReport, warn
from zckpt.engine.save import background
from zckpt.errors import StateMismatchError, UnsupportedValueError, UsageError
from zckpt.integrations.transformers.loading import internals
from zckpt.integrations.transformers.loading.plan import KEEP_ROWS, Plan, make_plan
from zckpt.integrations.transformers.loading.recipes import Saved
from zckpt.integrations.transformers.loading.skeleton import Skeleton
from zckpt.integrations.transformers.loading.source import ENTRY, Pretrained, open_pretrained, require_unquantized
from zckpt.plan.boxes import slices, volume
from zckpt.storage import Path, StorageOptions
from zckpt.torch import internals as torch_internals
from zckpt.torch.runtime import TorchRuntime
from zckpt.torch.state.modules.entries import Entries
from zckpt.torch.state.modules.meta import real_device
from zckpt.torch.state.modules.swapping import give_memory
from zckpt.torch.state.modules.tree import ModuleTree
from zckpt.torch.tensors import frameworks
from zckpt.torch.tensors.describe import is_dtensor
from zckpt.torch.tensors.placements import local_boxes


class _Gaps(Struct, frozen=True):
    """How the model and the file differ, for one rank or for all."""

    missing: list[str]
    mismatched: list[str]
    unused: list[str]
    #: For the values that are drawn at random. None if there are none.
    seed: int | None


def load_pretrained(
    model: nn.Module,
    name_or_folder: Path,
    device: Any = "cpu",
    *,
    revision: str | None = None,
    subfolder: str = "",
    ignore_mismatched_sizes: bool = False,
    group: Any = None,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
) -> LoadReport:
    """Load pretrained weights into a transformers model, in place. Every rank of `group` must call this.

    Each rank reads only its share. The model keeps its dtype, and its parameters their identity and ties. Buffers that
    are never saved are computed anew. Weights that the checkpoint lacks, such as a new head, are initialized alike on
    all ranks, with a warning. After any error but `PartialLoadError`, the model is as it was.

    Args:
        model: A `PreTrainedModel`. It may be on the meta device, sharded by FSDP2 or tensor parallelism, and wrapped.
        name_or_folder: A name on the Hugging Face hub, a folder or URL with a model's files, or a checkpoint in any
            format that has an entry `model`.
        device: Where the tensors that are on the meta device get their memory. The others stay where they are.
        revision: The branch, tag or commit on the hub.
        subfolder: Where the model's files lie in the repository or folder.
        ignore_mismatched_sizes: Initialize the weights that the checkpoint has in another shape, and do not refuse.
        group: As for `zckpt.load`.
        timeout: As for `zckpt.load`.
        storage_options: As for `zckpt.load`.

    Raises:
        StateMismatchError: The checkpoint is of another model, or has two different values for a tied weight.
        UnsupportedValueError: The weights are quantized, or need a conversion that zckpt cannot follow.
        CheckpointError: As from `zckpt.load`.

    Example:
        >>> with torch.device("meta"):
        ...     model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
        >>> load_pretrained(fully_shard(model), name, device="cuda")
    """
    background.wait_until_idle()
    team = Team(TorchRuntime().communicator(group, timeout))

    def survey() -> tuple[ModuleTree, Skeleton, Pretrained, Plan]:
        tree = _tree_of(model)
        entries = {str(name): value for name, value in Entries(tree, (ENTRY,)).values.items()}
        skeleton = Skeleton(tree)
        source = open_pretrained(name_or_folder, revision, subfolder, storage_options)
        return tree, skeleton, source, make_plan(skeleton, entries, source, ignore_sizes=ignore_mismatched_sizes)

    tree, skeleton, source, plan = team.prepare("survey the weights", survey)
    gaps = team.vote("survey the weights", lambda: _own_gaps(plan), _common_gaps, ballot=_Gaps, decision=_Gaps)
    left_out = [f"{ENTRY}/{name}" for name in (*plan.missing, *plan.mismatched)]
    with _advice_on_ties(), contextlib.ExitStack() as undo:

        def initialize() -> dict[str, torch.Tensor]:
            values = skeleton.initial_values([*plan.missing, *plan.mismatched, *plan.unsaved], gaps.seed or 0)
            on_meta = {id(tensor): tensor for tensor in map(skeleton.originals.__getitem__, values) if tensor.is_meta}
            give_memory(list(on_meta.values()), model.modules(), real_device(device), undo)
            return values

        values = team.each("initialize", initialize)
        report = zckpt.load(
            source.location,
            {ENTRY: model},
            reshard=True,
            exclude=left_out,
            cast=True,
            derive=functools.partial(_derive, plan, f"{ENTRY}/" if source.is_state else ""),
            device=device,
            group=group,
            timeout=timeout,
            storage_options=storage_options,
        )
        undo.pop_all()
    for name, value in values.items():
        _copy_share(skeleton.originals[name], value)
    _take_settings(tree.by_clean[""].module, source, plan)
    return _with_gaps(report, skeleton, gaps, [*source.doubts, *plan.doubts])


def _tree_of(model: nn.Module) -> ModuleTree:
    """Refuses a model whose tensors cannot be those of a file."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"model is a {type(model).__name__}. Pass a PreTrainedModel, and then the name or folder.")
    tree = ModuleTree(model)
    inner = tree.by_clean[""].module
    if any(cls.__module__.startswith("peft.") for module in model.modules() for cls in type(module).__mro__):
        raise UsageError("The model has PEFT adapters. Load the pretrained weights first, and add the adapters then.")
    if not isinstance(inner, PreTrainedModel):
        raise UsageError(
            f"model is a {type(inner).__name__}, and not a PreTrainedModel. Pass the transformers model in it, or use "
            "zckpt.load."
        )
    if any(torch_internals.is_fsdp1(member.module) for member in tree.members):
        raise UnsupportedValueError("The model is inside FSDP1. Load it before it is wrapped, or use fully_shard.")
    if any(map(frameworks.is_placeholder, model.parameters())):
        raise UnsupportedValueError(
            "DeepSpeed's ZeRO-3 has partitioned the model. Load it before that, or use zckpt.load(folder, "
            "{'engine': engine})."
        )
    require_unquantized(getattr(inner.config, "quantization_config", None), "The model")
    extra_files = internals.extra_weight_files(inner.config)
    if extra_files:
        raise UnsupportedValueError(
            f"{type(inner).__name__} also takes weights from {some(extra_files)}, which zckpt does not read. "
            "Use from_pretrained."
        )
    return tree


def _own_gaps(plan: Plan) -> _Gaps:
    seed = None
    if plan.missing or plan.mismatched:
        seed = int(torch.randint(2**62, (), device="cpu"))
    return _Gaps(plan.missing, plan.mismatched, sorted(plan.unused), seed)


def _common_gaps(every: list[_Gaps]) -> _Gaps:
    """The stages of a pipeline each have a part of the model, so a tensor is unused only if it is on all ranks."""
    return _Gaps(
        missing=list(dict.fromkeys(name for gaps in every for name in gaps.missing)),
        mismatched=list(dict.fromkeys(name for gaps in every for name in gaps.mismatched)),
        unused=sorted(set.intersection(*(set(gaps.unused) for gaps in every))),
        seed=next((gaps.seed for gaps in every if gaps.seed is not None), None),
    )


@contextlib.contextmanager
def _advice_on_ties() -> Iterator[None]:
    """Say how to untie weights that differ in the file, as Flan-T5's do.

    `from_pretrained` unties them itself. Here FSDP2, DDP and any optimizer would not know the new parameter.
    """
    remedy = (
        "Give the second a parameter of its own before you shard the model or make an optimizer, as in: "
        "model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))"
    )
    try:
        yield
    except StateMismatchError as error:
        error.args = (str(error).replace("Untie them, or exclude one.", remedy),)
        raise


def _derive(plan: Plan, prefix: str, saved: Saved) -> Mapping[str, Any]:
    made = {recipe: recipe.make(saved) for recipe in dict.fromkeys(plan.recipes.values())}  # once for tied names
    return {prefix + name: made[recipe] for name, recipe in plan.recipes.items()}


@torch.no_grad()
def _copy_share(target: Any, whole: torch.Tensor) -> None:
    """Give a tensor of the model this rank's part of the values. No rank talks to another."""
    if not is_dtensor(target):
        target.copy_(whole)
        return
    mesh, local = target.device_mesh, torch_internals.local_tensor(target)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return
    for box, place in local_boxes(tuple(target.shape), mesh.shape, coordinate, target.placements):
        if volume(box):
            local[slices(place)] = whole[slices(box)]


def _take_settings(model: Any, source: Pretrained, plan: Plan) -> None:
    if source.generation_config is not None and model.can_generate():
        model.generation_config = source.generation_config
    if not source.is_state:
        internals.remember_rules(model, plan.rules)


def _with_gaps(report: LoadReport, skeleton: Skeleton, gaps: _Gaps, doubts: list[str]) -> LoadReport:
    """Warn of the gaps, and put them into the report of the load, which was told to pass over them."""
    missing, unused = map(sorted, internals.worth_a_warning(skeleton.model, gaps.missing, gaps.unused))
    model, warnings = type(skeleton.model).__name__, list(doubts)
    if missing:
        warnings.append(f"{report.path} lacks {some(missing)}. They are newly initialized: train this {model} first.")
    if gaps.mismatched:
        warnings.append(
            f"{report.path} has {some(gaps.mismatched)} in another shape. They are newly initialized. {KEEP_ROWS}"
        )
    if unused:
        warnings.append(
            f"{report.path} has {some(unused)}, for which {model} has no place. That is to be expected only if the "
            "weights are for another task."
        )
    for text in warnings:
        warn(text)
    return dataclasses.replace(
        report,
        missing=tuple(f"{ENTRY}/{name}" for name in missing),
        unexpected=tuple(f"{ENTRY}/{name}" for name in unused),
        mismatched=tuple(f"{ENTRY}/{name}" for name in gaps.mismatched),
        skipped=(),
        warnings=(*report.warnings, *warnings),
    )
