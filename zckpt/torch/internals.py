"""The private APIs of torch's modules, optimizers, tensors and groups.

`tests/torch/test_internals.py` fails if torch changes one. DCP's private side is in `dcp_frames`, and that of torch's
file formats in their converters.
"""

import contextlib
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def loaded(module: str, name: str) -> tuple[type, ...]:
    """A class for isinstance, without importing it: while its module is not loaded, nothing can be an instance."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if isinstance(found, type) else ()


def group_store(group: dist.ProcessGroup) -> dist.Store:
    """The key-value store through which a group's ranks found one another."""
    return dist.distributed_c10d._get_process_group_store(group)


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    """How long the group's collectives wait."""
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            timeout: timedelta = group._get_backend(device).options._timeout
            return timeout
    return dist.default_pg_timeout


def local_tensor(dtensor: Any) -> torch.Tensor:
    """`to_local` without autograd's overhead."""
    local = dtensor._local_tensor
    if isinstance(local, loaded("torch.distributed._functional_collectives", "AsyncCollectiveTensor")):
        local = local.wait()  # type: ignore[attr-defined]
    assert isinstance(local, torch.Tensor)
    return local


def split_factor(placement: object) -> int | None:
    """For a strided shard, the number of pieces that the axis is cut into first; None for other placements."""
    strided = loaded("torch.distributed.tensor.placement_types", "_StridedShard")
    return int(placement.split_factor) if isinstance(placement, strided) else None  # type: ignore[attr-defined]


#: Before 2.10, `distribute_tensor` cuts an uneven strided shard in one way, and `full_tensor` undoes another.
DEFINES_UNEVEN_STRIDED_SHARDS = torch.__version__ >= "2.10"


def is_sharded_tensor(value: object) -> bool:
    """Whether the value is a ShardedTensor, the predecessor of DTensor that FSDP1 uses."""
    return isinstance(value, loaded("torch.distributed._shard.sharded_tensor.api", "ShardedTensor"))


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, with every name of a shared module."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """A module's own parameters, by attribute."""
    return module._parameters


def buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    """A module's own buffers by attribute, whether they are saved or not."""
    return module._buffers


def own_tensor(module: nn.Module, attribute: str) -> torch.Tensor | None:
    """The parameter or buffer that a module itself has under this name, if any."""
    for held in (module._parameters, module._buffers):
        if attribute in held:
            return held[attribute]
    return None


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's own parameters and buffers, by attribute."""
    members = (*module._parameters.items(), *module._buffers.items())
    return {attribute: tensor for attribute, tensor in members if tensor is not None}


def module_versions(state_dict: Any) -> Mapping[str, Any]:
    """What each module's `_load_from_state_dict` is told about the code that saved it, by the module's path."""
    return getattr(state_dict, "_metadata", None) or {}


def set_module_versions(state_dict: Any, versions: Mapping[str, Any]) -> None:
    """Attach versions to an OrderedDict, as `state_dict` does."""
    state_dict._metadata = versions


#: The ending of the key under which a module saves what `get_extra_state` gives.
EXTRA_STATE = nn.modules.module._EXTRA_STATE_KEY_SUFFIX
#: The attributes under which wrappers hold the real module.
WRAPPED_ATTRIBUTES = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# Their hooks rename keys, reshard as `state_dict` just has, or follow parameters that were replaced.
_IDLE_HOOKS = ("torch.distributed.fsdp._fully_shard.", "torch.distributed.algorithms._checkpoint.")
_STOCK_LOADS = (nn.Module._load_from_state_dict, nn.modules.batchnorm._NormBase._load_from_state_dict)


def _function_of(method: Any) -> Any:
    return getattr(method, "__func__", None)


def _has_real_hook(hooks: Mapping[int, Any]) -> bool:
    return bool(hooks) and not all(
        str(getattr(one, "__module__", "")).startswith(_IDLE_HOOKS) for one in hooks.values()
    )


def overrides(module: nn.Module, method: str) -> bool:
    """Whether a module has its own version of one of Module's methods."""
    return _function_of(getattr(module, method)) is not getattr(nn.Module, method)


def customizes_saving(module: nn.Module) -> bool:
    """Whether `state_dict` may list anything else for this module than its own tensors and its extra state."""
    return (
        overrides(module, "state_dict")
        or overrides(module, "_save_to_state_dict")
        or _has_real_hook(module._state_dict_hooks)
    )


def customizes_loading(module: nn.Module, *, is_root: bool = True) -> bool:
    """Whether `load_state_dict` may do more to this module than copy each tensor into its own.

    torch calls that method on the root alone, so an override of it counts only there.
    """
    return (
        (is_root and overrides(module, "load_state_dict"))
        or _function_of(module._load_from_state_dict) not in _STOCK_LOADS
        or _has_real_hook(module._load_state_dict_pre_hooks)
        or _has_real_hook(module._load_state_dict_post_hooks)
    )


def has_older_versions(module: nn.Module) -> bool:
    """Whether the module's own load may convert what an earlier version of it saved."""
    return module._version > 1 and not is_norm(module) and customizes_loading(module)


@contextlib.contextmanager
def last_load_hooks(
    modules: Iterable[nn.Module], before_copy: Callable[..., None], root: nn.Module, at_end: Callable[..., None]
) -> Iterator[None]:
    """Give the modules a load pre-hook, and the root a post-hook, that run after all of their own.

    The hooks lie in a layer over the modules' own dicts, so that one of those may still remove itself as it runs.
    """
    added = [(vars(module), "_load_state_dict_pre_hooks", before_copy) for module in modules]
    added.append((vars(root), "_load_state_dict_post_hooks", at_end))
    for attributes, name, hook in added:
        attributes[name] = ChainMap({"zckpt": hook}, attributes[name])
    try:
        yield
    finally:
        for attributes, name, _ in added:
            registered_meanwhile, attributes[name] = attributes[name].maps
            del registered_meanwhile["zckpt"]
            attributes[name].update(registered_meanwhile)


def customizes_optimizer_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an override or a hook stands between the optimizer's state and its `state_dict`."""
    return bool(
        _function_of(optimizer.state_dict) is not torch.optim.Optimizer.state_dict
        or _function_of(optimizer.load_state_dict) is not torch.optim.Optimizer.load_state_dict
        or optimizer._optimizer_state_dict_post_hooks
        or optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )


def annealing_functions() -> dict[str, Callable[[float], float]]:
    """By strategy, the functions that SWALR has in its state before torch 2.10. Empty for a later torch."""
    swalr = torch.optim.swa_utils.SWALR
    if hasattr(swalr, "_set_anneal_func"):
        return {}
    return {"cos": swalr._cosine_anneal, "linear": swalr._linear_anneal}


def is_norm(module: nn.Module) -> bool:
    """Whether it is a normalization layer of the kind that can keep running statistics."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_fsdp1(module: nn.Module) -> bool:
    """Whether it is a FullyShardedDataParallel wrapper."""
    return isinstance(module, loaded("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"))


def wrapped_child(module: nn.Module) -> tuple[str, bool] | None:
    """For a wrapper, the attribute that holds the real module, and whether `state_dict` keys show it."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module", True
    if isinstance(module, loaded("torch._dynamo.eval_frame", "OptimizedModule")):
        return "_orig_mod", True
    wrapper = loaded("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper")
    if isinstance(module, wrapper):
        return "_checkpoint_wrapped_module", False
    return ("_fsdp_wrapped_module", False) if is_fsdp1(module) else None


@dataclass(frozen=True)
class FlatMember:
    """One original parameter inside an FSDP1 flat parameter, and this rank's elements of it."""

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    #: Where this rank's elements begin, in the original parameter and in the flat parameter's local shard.
    start: int
    offset: int
    length: int
    #: With `use_orig_params`, the parameter that the optimizer sees.
    param: nn.Parameter | None


def flat_members(module: nn.Module) -> Iterator[tuple[nn.Parameter, list[FlatMember]]]:
    """The flat parameter that an FSDP1 wrapper manages itself, if any, with its members."""
    if (handle := getattr(module, "_handle", None)) is None:
        return
    flat = handle.flat_param
    originals = flat._params or [None] * len(flat._shapes)
    yield (
        flat,
        [
            FlatMember(
                info.module,
                info.param_name,
                tuple(shape),
                shard.intra_param_start_idx or 0,
                shard.offset_in_shard or 0,
                shard.numel_in_shard or 0,
                param,
            )
            for info, shape, shard, param in zip(
                flat._param_infos, flat._shapes, flat._shard_param_infos, originals, strict=True
            )
        ],
    )


def flat_ties(module: nn.Module) -> list[tuple[tuple[nn.Module, str], tuple[nn.Module, str]]]:
    """In an FSDP1 wrapper's own flat parameter, the first and each later (module, attribute) of a tied member."""
    handle = getattr(module, "_handle", None)
    shared = handle.flat_param._shared_param_infos if handle else ()
    return [((info.prim_module, info.prim_param_name), (info.module, info.param_name)) for info in shared]


def has_stock_state(loader: Any) -> bool:
    """Whether a StatefulDataLoader's state is torchdata's, and not one that a subclass makes."""
    return bool(type(loader).state_dict.__module__.startswith("torchdata."))


def pending_loader_state(loader: Any) -> dict[str, Any] | None:
    """What an idle StatefulDataLoader will start from; None once it has started, or if a subclass has its own state.

    Asking an idle one for its `state_dict` would start it, and draw its seed from the global generator.
    """
    return (loader.next_iter_state or {}) if has_stock_state(loader) and loader._iterator is None else None


@dataclass(frozen=True)
class SamplerProgress:
    """The state of a sampler's iterator, and the number of batches that a loader has handed out since."""

    state: dict[str, Any]
    later_batches: int


def sampler_progress(state: Mapping[str, Any]) -> SamplerProgress | None:
    """From a StatefulDataLoader's state. None before a pass, and after its end."""
    if state.get("_iterator_finished", True):
        return None
    main = state["_snapshot"]["_main_snapshot"] if "_snapshot" in state else state
    outer = main["_sampler_iter_state"]  # a batch sampler's, if there is one
    return SamplerProgress(outer.get("sampler_iter_state", outer), state.get("_steps_since_snapshot", 0))


def has_ended(state: Mapping[str, Any]) -> bool:
    """Whether a StatefulDataLoader's state is that after the end of a pass."""
    return bool(state.get("_iterator_finished"))


def reset_loader(loader: Any) -> None:
    """Forget a load that no iterator has used yet, which loading an empty state does not."""
    loader.next_iter_state = None
    vars(loader).pop("_get_iterator", None)


def around_next_iterator(loader: Any, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """Have a StatefulDataLoader create its next iterator, and only that one, inside a context."""
    create = loader._get_iterator

    def once() -> Any:
        del loader._get_iterator
        with context():
            iterator = create()
            if iterator._finished:
                # A StatefulDistributedSampler takes up its saved position when it is first asked. Unless this
                # iterator asks, the next epoch begins at the end.
                next(iterator._sampler_iter, None)
            return iterator

    loader._get_iterator = once
