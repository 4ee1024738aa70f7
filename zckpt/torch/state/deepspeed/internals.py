"""All that zckpt knows of the insides of DeepSpeed's engine and optimizers.

DeepSpeed wraps a torch optimizer, the *base*, and gives it *masters* in place of the model's parameters:

| Wrapper | Used for | A master is |
|---|---|---|
| `DeepSpeedZeroOptimizer` | ZeRO-1 and -2 | This rank's part of a group's parameters, laid end to end |
| `BF16_Optimizer` | ZeRO-1 with bfloat16 weights and float32 gradients | The same |
| `DeepSpeedZeroOptimizer_Stage3` | ZeRO-3 | This rank's part of each parameter of a sub-group, padded |
| `FP16_Optimizer` | Stage 0 in 16 bits | All of a group's parameters, laid end to end |
| `FP16_UnfusedOptimizer` | Stage 0 in 16 bits | One parameter |
| `DeepSpeedZeRoOffload` | ZeRO-3 without an optimizer | There are none |
"""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zckpt.engine.state.wrappers import FlatShard
from zckpt.errors import UnsupportedValueError
from zckpt.torch.internals import loaded

_ZERO_2 = "DeepSpeedZeroOptimizer"
_ZERO_3 = "DeepSpeedZeroOptimizer_Stage3"
_ZERO_3_ALONE = "DeepSpeedZeRoOffload"
_BFLOAT16 = "BF16_Optimizer"
_FUSED = "FP16_Optimizer"
_UNFUSED = "FP16_UnfusedOptimizer"
_WITH_MASTERS = (_ZERO_2, _ZERO_3, _BFLOAT16, _FUSED, _UNFUSED)

#: The attributes of an engine that count its progress.
COUNTERS = ("global_steps", "global_samples", "skipped_steps")
#: The attributes of a dynamic loss scaler that change in training. The others come from the configuration.
SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Fragment(NamedTuple):
    """The `length` elements of a parameter from `start` on, which lie at `offset` in a flat tensor of this rank."""

    param: torch.Tensor
    shape: tuple[int, ...]
    start: int
    length: int
    offset: int

    def cut(self, flat: torch.Tensor) -> FlatShard:
        """Those elements in a master, or in any tensor that is laid out like it."""
        local = flat.detach().view(-1)[self.offset : self.offset + self.length]
        return FlatShard(local, shape=self.shape, start=self.start)


class Master(NamedTuple):
    """A tensor that the base optimizer steps, in its group number `group`."""

    tensor: torch.Tensor
    group: int
    #: One for each of its parameters. It is empty if other ranks have all of the parameter.
    fragments: list[Fragment]


@contextlib.contextmanager
def _private_names() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        version = getattr(sys.modules.get("deepspeed"), "__version__", "")
        raise UnsupportedValueError(
            f"DeepSpeed {version} lacks something that zckpt relies on: {error}. zckpt is tested with DeepSpeed 0.20. "
            "Install that, or use the engine's save_checkpoint and load_checkpoint."
        ) from error


def is_engine(value: object) -> bool:
    """Whether the value is what `deepspeed.initialize` makes of a model."""
    return isinstance(value, loaded("deepspeed.runtime.engine", "DeepSpeedEngine"))


def _wrapper_name(engine: Any) -> str | None:
    """None if the engine has a plain torch optimizer, or none at all."""
    cls = type(engine.optimizer)
    is_wrapper = any(one.__name__ in ("DeepSpeedOptimizer", _ZERO_3_ALONE) for one in cls.__mro__)
    return cls.__name__ if is_wrapper else None


@_private_names()
def partitions_weights(engine: Any) -> bool:
    """Whether the model's parameters are placeholders, as under ZeRO-3."""
    return bool(engine.zero_optimization_partition_weights())


@_private_names()
def unsupported_feature(engine: Any) -> str | None:
    """What the engine uses that puts its state elsewhere than this module expects, if anything."""
    wrapper, name = engine.optimizer, _wrapper_name(engine)
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    is_zero_3 = partitions_weights(engine)
    has_autotp = hasattr(engine, "autotp_size") and engine.autotp_size() > 1  # older versions cannot train with it
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 or (name is not None and has_autotp),
        "MoE layers": engine.has_moe_layers,
        f"the optimizer {name}": name not in (None, _ZERO_3_ALONE, *_WITH_MASTERS),
        "Muon": name and any(group.get("use_muon") for group in getattr(wrapper, "param_groups", ())),
        "NVMe offload": any(one is not None and one.device == "nvme" for one in offloads),
        "partial offload": name == _ZERO_3 and wrapper.offload_optimizer and wrapper.partial_offload != 1,
        "hpZ": is_zero_3 and engine.zero_hpz_partition_size() > 1,
        "quantized frozen weights": is_zero_3 and engine.zero_quantized_nontrainable_weights(),
        "offload_states() without reload_states()": getattr(wrapper, "offloaded_states", None),
    }
    return next((feature for feature, is_used in features.items() if is_used), None)


@_private_names()
def base_optimizer(engine: Any) -> Any:
    """The optimizer that has the moments and the groups. None if the engine was made without one."""
    if engine.basic_optimizer is None:
        return None
    return engine.optimizer.optimizer if _wrapper_name(engine) in _WITH_MASTERS else engine.optimizer


@_private_names()
def masters(engine: Any) -> list[Master]:
    """This rank's masters, in the order of their groups. Empty if the base steps the model's own parameters."""
    wrapper, name = engine.optimizer, _wrapper_name(engine)
    found = []
    if name == _ZERO_2:
        # A parameter's `_hp_mapping` would not do: it ignores the order that `round_robin_gradients` gives.
        for at, flat in enumerate(wrapper.single_partition_of_fp32_groups):
            params = wrapper.round_robin_bit16_groups[at]
            starts = _starts(params)
            if hasattr(wrapper, "parameter_alignment"):  # older versions leave no gaps
                starts = wrapper.round_robin_bit16_offsets[at]
            found.append(_part_of_group(flat, at, params, starts, dist.get_rank(wrapper.real_dp_process_group[at])))
    elif name == _BFLOAT16:
        for at, flat in enumerate(wrapper.fp32_groups_flat_partition):
            params = wrapper.bf16_groups[at]
            found.append(_part_of_group(flat, at, params, _starts(params), wrapper.dp_rank))
    elif name == _ZERO_3:
        for at, flat in enumerate(wrapper.fp32_partitioned_groups_flat):
            params = wrapper.fp16_groups[at]
            offsets = _starts([param.ds_tensor for param in params])
            found.append(Master(flat, wrapper.sub_group_to_group_id[at], list(map(_partition, params, offsets))))
    elif name == _FUSED:
        for at, (flat, params) in enumerate(zip(wrapper.fp32_groups_flat, wrapper.fp16_groups, strict=True)):
            found.append(_part_of_group(flat, at, params, _starts(params), 0))
    elif name == _UNFUSED:
        for at, (copies, params) in enumerate(zip(wrapper.fp32_groups, wrapper.fp16_groups, strict=True)):
            found += [_part_of_group(copy, at, [param], [0], 0) for copy, param in zip(copies, params, strict=True)]
    return found


def _starts(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Where each tensor begins once all are laid end to end."""
    return list(itertools.accumulate((tensor.numel() for tensor in tensors), initial=0))[:-1]


def _part_of_group(
    flat: torch.Tensor, group: int, params: Sequence[torch.Tensor], starts: Sequence[int], part: int
) -> Master:
    """`flat` is part number `part` of equal parts of a row in which the parameters begin at `starts`."""
    begin = part * flat.numel()
    fragments = []
    for param, start in zip(params, starts, strict=True):
        first = max(start, begin)
        stop = min(start + param.numel(), begin + flat.numel())
        fragments.append(Fragment(param, tuple(param.shape), first - start, max(0, stop - first), first - begin))
    return Master(flat, group, fragments)


def _partition(param: Any, offset: int) -> Fragment:
    """This rank's part of a parameter under ZeRO-3, without its padding."""
    size = param.ds_tensor.numel()
    start = size * dist.get_rank(param.ds_process_group)
    length = max(0, min(size, param.ds_numel - start))
    return Fragment(param, tuple(param.ds_shape), start, length, offset)


@_private_names()
def partitioned_weights(engine: Any) -> dict[int, FlatShard]:
    """Under ZeRO-3, this rank's part of each parameter in the precision of training, by the parameter's id."""
    params = (param for param in engine.module.parameters() if hasattr(param, "ds_id"))
    return {id(param): _partition(param, 0).cut(param.ds_tensor) for param in params}


@_private_names()
def refresh_weights(engine: Any) -> None:
    """Make the model compute with the masters and partitions as they are now. All ranks must call this."""
    wrapper, name = engine.optimizer, _wrapper_name(engine)
    if name in (_ZERO_2, _BFLOAT16):
        wrapper.update_lp_params()
    elif name == _ZERO_3:
        wrapper.checkpoint_event_prologue()  # drops the gathered copies
        for rounded, flat in zip(
            wrapper.fp16_partitioned_groups_flat, wrapper.fp32_partitioned_groups_flat, strict=True
        ):
            rounded.data.copy_(flat.data)
        wrapper.checkpoint_event_epilogue()  # gathers the persistent parameters again
    elif name == _ZERO_3_ALONE:
        wrapper.partition_all_parameters()
    else:
        for master in masters(engine):
            for fragment in master.fragments:
                fragment.param.data.copy_(fragment.cut(master.tensor).local.view(fragment.shape))


@_private_names()
def require_refresh(engine: Any) -> None:
    """Look up the methods that end a load, so that a missing one is noticed while the engine is still unchanged."""
    needed = {
        _ZERO_2: ("update_lp_params", "_lazy_init_hp_params_optimizer_state"),
        _BFLOAT16: ("update_lp_params", "_lazy_init_hp_params_optimizer_state"),
        _ZERO_3: ("checkpoint_event_prologue", "checkpoint_event_epilogue", "fp16_partitioned_groups_flat"),
        _ZERO_3_ALONE: ("partition_all_parameters",),
    }
    for attribute in needed.get(_wrapper_name(engine) or "", ()):
        getattr(engine.optimizer, attribute)


@_private_names()
def relink_moments(engine: Any) -> None:
    """Point `safe_get_full_optimizer_state` and its like at the base optimizer's new tensors."""
    if _wrapper_name(engine) not in (_ZERO_2, _BFLOAT16):
        return
    wrapper = engine.optimizer
    wrapper._hp_optimizer_states_linked = False
    if any(wrapper.optimizer.state.values()):  # otherwise the first step links them
        wrapper._lazy_init_hp_params_optimizer_state()


@_private_names()
def pending_micro_batches(engine: Any) -> int:
    """How many have added to the gradients since the last optimizer step. 0 if the loop keeps that count itself."""
    if engine._is_gradient_accumulation_boundary is not None:
        return 0
    if hasattr(engine, "managed_gradient_accumulation") and not engine.managed_gradient_accumulation():
        return int(engine._unmanaged_backward_count)
    return int(engine.micro_steps % engine.gradient_accumulation_steps())


@_private_names()
def counters(engine: Any) -> dict[str, int]:
    """The values of `COUNTERS`."""
    return {name: getattr(engine, name) for name in COUNTERS}


@_private_names()
def dynamic_loss_scaler(engine: Any) -> Any:
    """The object that has the attributes `SCALER_STATE`. None unless the loss scale is dynamic."""
    wrapper, name = engine.optimizer, _wrapper_name(engine)
    if name in (_ZERO_2, _ZERO_3) and wrapper.loss_scaler.dynamic:
        return wrapper.loss_scaler
    if name not in (_FUSED, _UNFUSED):
        return None
    scaler = getattr(wrapper, "loss_scale_config", wrapper)  # in older versions the wrapper has the attributes
    return scaler if scaler.dynamic_loss_scale else None


@_private_names()
def loss_scaler_state(scaler: Any) -> dict[str, Any]:
    """The values of `SCALER_STATE`. At stage 0, older versions have no hysteresis."""
    names = [name for name in SCALER_STATE if name != "cur_hysteresis" or hasattr(scaler, name)]
    return {name: getattr(scaler, name) for name in names}


def autocast_scaler(engine: Any) -> Any:
    """The GradScaler that `torch_autocast` uses in float16, if there is one."""
    at_stage_0 = getattr(engine, "torch_autocast_z0_gradscaler", None)
    return at_stage_0 or getattr(engine.optimizer, "torch_autocast_gradscaler", None)
