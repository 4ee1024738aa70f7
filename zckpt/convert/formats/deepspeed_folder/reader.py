"""Read a DeepSpeed checkpoint as `model`, `optim`, `lr_scheduler`, `loss_scaler`, counters and `client_state`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from zckpt.convert.files.inputs import Folder, interpreting
from zckpt.convert.formats.deepspeed_folder import names, weights
from zckpt.convert.formats.deepspeed_folder.names import FileNames
from zckpt.convert.formats.deepspeed_folder.rank_files import RankFile, is_same, mixed, or_refused, read_files
from zckpt.convert.formats.deepspeed_folder.wrappers import without_wrappers
from zckpt.convert.formats.deepspeed_folder.zero import KIND, ZeroState
from zckpt.convert.formats.torch_file.pickles import contents_of
from zckpt.convert.request import ReadOptions
from zckpt.convert.state.contents import Contents, RankValues, Refused, log
from zckpt.errors import UnsupportedValueError
from zckpt.torch.state.deepspeed.internals import COUNTERS, SCALER_STATE

#: The entries of a model file that are state, and need no rebuilding.
_PLAIN_STATE = ("lr_scheduler", "data_sampler", "random_ltd", *COUNTERS)
#: The entries that describe the checkpoint, and are the same in all model files of a save.
_DESCRIPTION = ("param_shapes", "frozen_param_shapes", "dp_world_size", "mp_world_size", "ds_version")
#: All that DeepSpeed puts into a model file. The rest is the client's.
_OWN_KEYS = (
    *_PLAIN_STATE,
    *_DESCRIPTION,
    *("module", "optimizer", "buffer_names", "shared_params", "frozen_param_fragments", "ds_config"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
    *("sparse_tensor_module_names", "csr_tensor_module_names"),
)


def read(folder: Folder, options: ReadOptions) -> Contents:
    """The checkpoint in a tag's folder, or the latest one in its parent."""
    folder = names.tag_folder(folder)
    found = names.file_names(folder)
    (first,) = read_files(folder, [found.model[0]], options, "module")
    with interpreting(first.path, KIND):
        _refuse_variants(first)
        first = without_wrappers(first)
        files = [first]
        if found.optim or found.is_zero_3 or first.values.get("param_shapes"):
            names.require_ranks(folder, found, first.values["dp_world_size"])
            files += _other_model_files(folder, found, first, options)
            state = _zero_state(folder, found, files, options)
        else:
            state = _state_without_zero(first)
        for key in _PLAIN_STATE:
            if first.values.get(key) is not None:
                state[key] = or_refused(first.values[key], first.path)
        state["model"].update({name: or_refused(value, first.path) for name, value in state["model"].items()})
        state["client_state"] = client_state = _client_state(files)
    varies_by_rank = any(isinstance(value, RankValues) for value in client_state.values())
    step = state.get("global_steps")
    return dataclasses.replace(
        contents_of(state),
        step=step if isinstance(step, int) else None,
        world_size=len(files) if varies_by_rank else 1,
        format="deepspeed",
    )


def _refuse_variants(file: RankFile) -> None:
    """Those that the names of the files have not given away."""
    values = file.values
    config = values.get("ds_config")
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    zero = zero if isinstance(zero, dict) else {}
    offloads = [zero.get(key) or {} for key in ("offload_optimizer", "offload_param")]
    variants = {
        "MoE layers": "num_experts" in values,
        "pipeline parallelism": values["module"] is None,
        "tensor parallelism": values.get("mp_world_size") not in (None, 1),
        "MiCS": (zero.get("mics_shard_size") or 0) > 0,
        "NVMe offload": any(offload.get("device") == "nvme" for offload in offloads),
        "SuperOffload": offloads[0].get("super_offload"),
        "ZenFlow": zero.get("zenflow") is not None,
        "the layout of DeepSpeed 0.5 or earlier": isinstance(values.get("param_shapes"), dict),
    }
    for variant, is_used in variants.items():
        if is_used:
            raise names.unsupported(file.path, variant)


def _other_model_files(folder: Folder, found: FileNames, first: RankFile, options: ReadOptions) -> list[RankFile]:
    files = read_files(folder, [found.model[rank] for rank in range(1, len(found.model))], options, "module")
    files = list(map(without_wrappers, files))
    for file in files:
        for key in (*COUNTERS, *_DESCRIPTION):
            if not is_same(file.values.get(key), first.values.get(key)):
                raise mixed(file.path, first.path, key)
    return files


def _zero_state(folder: Folder, found: FileNames, files: list[RankFile], options: ReadOptions) -> dict[str, Any]:
    """`files` are the model files."""
    first = files[0]
    in_order = [found.optim[rank] for rank in range(len(found.optim))]
    if not first.values.get("param_shapes"):
        raise mixed(f"{folder.path}/{in_order[0]}", first.path, "the ZeRO stage")
    zero = ZeroState(read_files(folder, in_order, options, "optimizer_state_dict"), first, is_zero_3=found.is_zero_3)
    _require_same_step(zero, first, {} if found.is_zero_3 else zero.files_that_fit(first.values["module"]))
    if found.is_zero_3:
        model = weights.from_partitions(files, zero.masters())
    else:
        model = weights.with_masters(first, zero.masters())
    state = {"model": model, "optim": zero.optimizer()}
    if zero.wrapper.get("dynamic_loss_scale"):
        scaler = zero.wrapper["loss_scaler"].state
        state["loss_scaler"] = {key: scaler[key] for key in SCALER_STATE if key in scaler}
    return state


def _require_same_step(zero: ZeroState, model: RankFile, fits: dict[str, bool]) -> None:
    """Raise if optimizer files are of another save than the model file. `fits` is what `files_that_fit` says.

    A job may change its weights by hand, or start its optimizer afresh. So where all files differ from the model file
    in just one of those ways, that is only a doubt.
    """
    unfit = [path for path, does_fit in fits.items() if not does_fit]
    applied = model.values.get("global_steps", 0) - model.values.get("skipped_steps", 0)
    has_other_step = zero.steps_taken() not in (None, applied)
    if unfit and (has_other_step or len(unfit) < len(fits)):
        raise mixed(unfit[0], model.path, "the weights")
    if unfit:
        log.warning("The weights in %s are not those of the masters beside it. The masters are read.", model.path)
    elif has_other_step and not fits:
        log.warning(
            "%s counts %s steps, and the optimizer beside it %s. Unless that was started afresh in the middle of the "
            "run, they are from different saves.",
            model.path,
            applied,
            zero.steps_taken(),
        )


def _state_without_zero(file: RankFile) -> dict[str, Any]:
    """Stage 0 has everything in the model file. Its optimizer's parameters go by number, as in torch."""
    state = {"model": file.values["module"]}
    optimizer = file.values.get("optimizer")
    if optimizer is None:
        return state
    if "param_groups" in optimizer:
        return state | {"optim": or_refused(optimizer, file.path)}
    log.warning("The float32 masters in %s have no names, so its 16-bit weights are read.", file.path)
    text = (
        f"{file.path} is from DeepSpeed's stage 0 in 16 bits, which does not say what its masters and moments belong "
        "to. Take only 'model'; or resume it in DeepSpeed, and save the engine with zckpt."
    )
    return state | {"optim": Refused(UnsupportedValueError(text))}


def _client_state(files: Sequence[RankFile]) -> dict[Any, Any]:
    """What the job gave `save_checkpoint`. Under ZeRO-3 each rank has saved its own."""
    keys = dict.fromkeys(key for file in files for key in file.values if key not in _OWN_KEYS)
    state: dict[Any, Any] = {}
    for key in keys:
        saved = {rank: file.values[key] for rank, file in enumerate(files) if key in file.values}
        first, *others = saved.values()
        own = {rank: or_refused(value, files[rank].path) for rank, value in saved.items()}
        refused = [value for value in own.values() if isinstance(value, Refused)]
        if refused:
            state[key] = refused[0]
        elif all(is_same(first, other) for other in others):
            state[key] = first
        else:
            state[key] = RankValues(len(files), own.copy)
    return state
