"""The model of a ZeRO checkpoint: the entries of its model file, with the real values in place of the weights."""

import copy
from collections.abc import Sequence
from typing import Any

from zckpt.convert.files.inputs import interpreting
from zckpt.convert.formats.deepspeed_folder import pieces
from zckpt.convert.formats.deepspeed_folder.rank_files import RankFile, mixed
from zckpt.convert.formats.deepspeed_folder.zero import KIND
from zckpt.convert.formats.torch_file import part_of
from zckpt.convert.formats.torch_file.deepspeed import placeholder_names
from zckpt.convert.state.contents import Stored, log, some


def with_masters(file: RankFile, masters: dict[str, Stored]) -> dict[Any, Any]:
    """For ZeRO-1 and -2, whose model file has all entries. Tied ones are one tensor there."""
    module = file.values["module"]
    by_weight = {module[name]: master for name, master in masters.items() if isinstance(module.get(name), Stored)}
    model: dict[Any, Any] = copy.copy(module)  # with the versions of its modules
    for name, value in module.items():
        if isinstance(value, Stored) and value in by_weight:
            model[name] = by_weight[value]
    renamed = [name for name in masters if name not in module]
    if renamed:
        log.warning(
            "The masters of %s are not named like any entry in %s, since the model's own state_dict renames them. "
            "They keep those names, and the model's entries keep the precision of training.",
            some(renamed),
            file.path,
        )
    model.update(masters)
    return model


def from_partitions(files: Sequence[RankFile], masters: dict[str, Stored]) -> dict[Any, Any]:
    """For ZeRO-3, whose model files have a placeholder for each parameter. The buffers are rank 0's."""
    first = files[0]
    real = _frozen(files) | masters  # a parameter that was frozen in the middle of the run has both
    ties = first.values.get("shared_params") or {}
    real |= {name: real[source] for name, source in ties.items() if source in real}
    model: dict[Any, Any] = copy.copy(first.values["module"])
    model.update(real)
    lost = [name for name in placeholder_names(first.values) if name not in real]
    for name in lost:
        del model[name]
    unexplained = [name for name in lost if name not in ties]
    if unexplained:
        log.warning(
            "%s has only placeholders for %s, which are left out. DeepSpeed does not save a parameter that is neither "
            "frozen nor in the optimizer, and does not record the second name of a shared module.",
            first.path,
            some(unexplained),
        )
    return model


def _frozen(files: Sequence[RankFile]) -> dict[str, Stored]:
    """The parameters that are not trained. Each rank's part of one is a tensor in its model file."""
    found = {}
    for name, listed in (files[0].values.get("frozen_param_shapes") or {}).items():
        shape = tuple(listed)
        layout = pieces.side_by_side([shape], len(files))
        parts: list[Stored] = []
        for file in files:
            with interpreting(file.path, KIND):
                parts.append(file.values["frozen_param_fragments"][name])
                if parts[-1].shape != (layout.part_length,) or parts[-1].dtype != parts[0].dtype:
                    raise mixed(file.path, files[0].path, f"the size of {name!r}")
                part_of(parts[-1], 0, parts[-1].shape)  # it must be contiguous
        found[name] = pieces.joined(shape, layout.runs[0], parts)
    return found
