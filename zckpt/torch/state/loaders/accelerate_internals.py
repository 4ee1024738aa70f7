"""The private side of Accelerate's prepared loaders, and of the torch loader and sampler inside one.

A prepared loader counts its batches only in a local variable of its running `__iter__`. A RandomSampler keeps its seed
the same way. `tests/integrations/test_accelerate.py` fails if either changes.
"""

import gc
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import RandomSampler

from zckpt.errors import UnsupportedValueError
from zckpt.torch import internals

_MODULE = "accelerate.data_loader"
_NEEDED = ("base_dataloader", "gradient_state", "iteration", "skip_batches", "use_stateful_dataloader")


def is_prepared_loader(value: object) -> bool:
    """By its real type, since its `__class__` is that of the loader inside it."""
    return issubclass(type(value), internals.loaded(_MODULE, "DataLoaderShard")) or is_dispatcher(value)


def is_dispatcher(loader: object) -> bool:
    """Whether rank 0 reads all batches, and sends the others theirs."""
    return issubclass(type(loader), internals.loaded(_MODULE, "DataLoaderDispatcher"))


def is_seedable(sampler: object) -> bool:
    """Whether the sampler's order follows from its `initial_seed` and the epoch."""
    return isinstance(sampler, internals.loaded(_MODULE, "SeedableRandomSampler"))


def require_known(loader: Any) -> None:
    """Refuse a loader of a version of Accelerate that works differently."""
    for name in _NEEDED:
        if name not in vars(loader):
            raise _changed(name)


def _changed(name: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"this version of Accelerate's loaders has no {name!r}, which zckpt needs. Use Accelerate 1.16, or a "
        "StatefulDataLoader that is not prepared."
    )


def set_real_class(loader: Any, cls: type) -> None:
    """Assign `__class__`, past the property that hides it."""
    vars(object)["__class__"].__set__(loader, cls)


def reads_data(loader: Any) -> bool:
    """Whether this rank's own sampler decides any batches."""
    return not is_dispatcher(loader) or bool(loader.state.process_index == 0)


def batches_per_step(loader: Any) -> int:
    """How many batches of the inner loader make one of the prepared one."""
    if not is_dispatcher(loader) or loader.split_batches or loader.submesh_tp:
        return 1
    return int(loader.state.num_processes)


def was_left_early(loader: Any) -> bool:
    """Whether a pass has begun and not ended, as after `break`."""
    return any(one is loader for one in loader.gradient_state.dataloader_references)


def index_sampler(base: Any) -> Any:
    """What a torch loader takes the indices of each batch from."""
    return base._index_sampler


def set_index_sampler(base: Any, sampler: Any) -> None:
    """Replace it, also for persistent workers."""
    vars(base)["sampler" if base.batch_sampler is None else "batch_sampler"] = sampler
    if base._iterator is not None:
        base._iterator._index_sampler = sampler


def has_unused_iterator(base: Any) -> bool:
    """Preparing a stateful loader starts it, and its first pass uses that iterator."""
    return bool(getattr(base, "_initial_iter_for_state_dict", False))


def has_resting_workers(base: Any) -> bool:
    """Whether the next pass reuses persistent workers, and so draws no seed for new ones."""
    return bool(base.persistent_workers and base._iterator is not None and not has_unused_iterator(base))


def drop_iterator(base: Any) -> None:
    """Have the next pass of a torch or torchdata loader start a new iterator."""
    base._iterator = None
    mark_iterator_used(base)


def mark_iterator_used(base: Any) -> None:
    """Have the next pass treat the loader's iterator as that of an earlier one."""
    if has_unused_iterator(base):
        base._initial_iter_for_state_dict = False


def as_finished(state: dict[str, Any]) -> dict[str, Any]:
    """torchdata's state, marked so that the next pass begins anew."""
    return state | {"_iterator_finished": True}


def running_pass(loader: Any) -> Any:
    """The generator of a pass that a loop is in the middle of; None if there is none. This searches the heap."""
    codes = [vars(cls)["__iter__"].__code__ for cls in type(loader).__mro__ if _has_own_iter(cls)]
    generators = [one for one in gc.get_referrers(loader) if isinstance(one, types.GeneratorType)]
    passes = [one for one in generators if one.gi_code in codes and one.gi_suspended]
    # A script may still hold an iterator through which it looked at a first batch.
    return max(passes, key=lambda one: batches_taken(loader, one), default=None)


def _has_own_iter(cls: Any) -> bool:
    return cls.__module__ == _MODULE and "__iter__" in vars(cls)


def batches_taken(loader: Any, running: Any) -> int:
    """How many batches a running pass has handed out."""
    variables = running.gi_frame.f_locals
    if "batch_index" not in variables:
        raise _changed("batch_index")
    return int(variables["batch_index"] + 1 - loader.skip_batches)


def batches_before_break(loader: Any) -> int | None:
    """The same for a pass that a loop has left. Only a stateful loader that is not dispatching still knows."""
    if not loader.use_stateful_dataloader or is_dispatcher(loader):
        return None
    state = loader.state_dict()
    if "_snapshot" in state:
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"] - loader.skip_batches)
    return int(state["_num_yielded"] - loader.skip_batches)


class Shuffling(NamedTuple):
    """A RandomSampler in the middle of its pass."""

    sampler: Any
    #: The seed that torch's drew, if it has no generator.
    seed: int | None = None
    #: The state from which torchdata's began.
    state: Any = None


def running_shuffle(base: Any, running: Any) -> Shuffling | None:
    """The RandomSampler behind the latest pass. None if there is none, or it has given out its last index."""
    stack, seen = [running if base._iterator is None else base._iterator], set()
    while stack:
        one = stack.pop()
        if isinstance(one, types.GeneratorType) and one.gi_code is RandomSampler.__iter__.__code__ and one.gi_frame:
            variables = one.gi_frame.f_locals
            return Shuffling(variables["self"], seed=variables.get("seed"))
        if isinstance(one, internals.loaded("torchdata.stateful_dataloader.sampler", "_StatefulRandomSamplerIterator")):
            return Shuffling(one.sampler, state=one.generator_state)  # type: ignore[attr-defined]
        for inner in _iterators_in(one):
            if id(inner) not in seen:
                seen.add(id(inner))
                stack.append(inner)
    return None


def _iterators_in(iterator: Any) -> list[Any]:
    if hasattr(iterator, "_sampler_iter"):
        return [iterator._sampler_iter]
    held = vars(iterator).values() if hasattr(iterator, "__dict__") else gc.get_referents(iterator)
    return [one for one in held if isinstance(one, Iterator)]
