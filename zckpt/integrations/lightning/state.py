"""Lightning's checkpoint dict as the state of a save or a load on all ranks.

| Entry | In the state |
|---|---|
| `state_dict` | The module itself or, if a hook has changed the dict, its tensors |
| `optimizer_states` | The optimizers themselves, which zckpt stores by parameter name |
| The generators and the loaders' states | Each rank's own, under `PER_RANK`, with the mesh that they belong to |
| The position of an `ElasticSampler` | Also under `PER_RANK`, but one for all ranks and any mesh |
| All others | Rank 0's, as with Lightning's own strategy. The other ranks add only their shards of tensors. |
"""

import glob
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from torch import nn

from zckpt.engine.load.match.classes.supply import Supply
from zckpt.engine.results import warn
from zckpt.engine.state.adapter import Adapter
from zckpt.engine.state.holders import Holder
from zckpt.engine.state.wrappers import PerRank, RngState
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node, entries
from zckpt.integrations.lightning import framework
from zckpt.integrations.lightning.resuming import SavedData
from zckpt.torch.adapters import lightning_values
from zckpt.torch.adapters.lightning_io import PER_RANK, storable
from zckpt.torch.runtime import TorchRuntime
from zckpt.torch.state.adapter import TorchAdapter
from zckpt.torch.state.modules.entries import Entries
from zckpt.torch.state.modules.tree import ModuleTree
from zckpt.torch.tensors.describe import is_dtensor
from zckpt.torch.tensors.memory import tensors_in

MODEL = "state_dict"
OPTIMIZERS = "optimizer_states"


def entries_of_model(model: nn.Module) -> dict[Any, Any]:
    """A model's `state_dict`, without the names of wrappers. Nothing is copied or gathered."""
    return dict(Entries(ModuleTree(model).unwrapped(), (MODEL,)).values)


def to_save(checkpoint: dict[str, Any], rank: int, mesh: list[int], position: dict[str, Any] | None) -> dict[str, Any]:
    """This rank's state for a save. The checkpoint loses the states of its loaders."""
    loaders = PerRank(framework.take_loader_states(checkpoint))
    own = {"mesh": mesh, "position": position, "rng": RngState(), "loaders": loaders}
    state = storable(checkpoint)
    if rank != 0:
        state = _shards_in(state) | {key: state[key] for key in (MODEL, OPTIMIZERS) if key in state}
    return state | {PER_RANK: own}


def _shards_in(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Only the entries that lead to a sharded tensor, such as a callback's average of the weights."""
    found = {}
    for key, value in mapping.items():
        if any(map(is_dtensor, tensors_in(value))):
            found[key] = _shards_in(value) if isinstance(value, dict) else value
    return found


class Outline(Struct, frozen=True):
    """What all ranks must know of a checkpoint before they can load it."""

    keys: list[str]
    keys_with_classes: list[str]
    #: The entries of `state_dict` that only the checkpoint or only the model has.
    unmatched: list[str]
    #: None where the checkpoint has no per-rank values, as with `CheckpointIO`.
    mesh: list[int] | None


def outline_of(saved: dict[Any, Node], model: nn.Module) -> Outline:
    """From the top-level entries in the manifest."""
    unmatched = entries_of_model(model).keys() ^ (entries(saved.get(MODEL)) or {}).keys()
    mesh = (entries(saved.get(PER_RANK)) or {}).get("mesh")
    return Outline(list(saved), lightning_values.keys_with_classes(saved), sorted(map(str, unmatched)), mesh)


def to_load(
    outline: Outline, model: nn.Module, optimizers: Sequence[Any], mesh: list[int], classes: Supply
) -> dict[str, Any]:
    """The state for a load. Without optimizers, as for validation, it has nothing that only training needs."""
    state: dict[str, Any] = dict.fromkeys(key for key in outline.keys if key not in (OPTIMIZERS, PER_RANK))
    state |= {key: lightning_values.Entry(classes) for key in outline.keys_with_classes if key in state}
    state[MODEL] = model
    if not optimizers:
        return state
    state[OPTIMIZERS] = list(optimizers)
    if outline.mesh is not None:
        state[PER_RANK] = {"mesh": None, "position": None}
    if outline.mesh == mesh:
        state[PER_RANK] |= {"rng": RngState(), "loaders": PerRank(None)}
    return state


def to_exclude(outline: Outline, state: dict[str, Any], is_strict: bool) -> list[str]:
    """Patterns for what a load into `state` passes over."""
    paths: list[Keys] = [(key,) for key in outline.keys if key not in state]
    if PER_RANK in state:
        paths += [(PER_RANK, key) for key in ("rng", "loaders") if key not in state[PER_RANK]]
    if not is_strict:
        paths += [(MODEL, name) for name in outline.unmatched]
    return [glob.escape(name_of(keys)) for keys in paths]


def loaded(state: dict[str, Any]) -> dict[str, Any]:
    """What Lightning has yet to restore, once the model, the optimizers and the generators are loaded."""
    values = lightning_values.values_of(state)
    return {key: value for key, value in values.items() if key not in (MODEL, OPTIMIZERS, PER_RANK)}


def saved_data(state: dict[str, Any], mesh: list[int]) -> SavedData:
    """What a load has given this rank of its training loaders. Warns of what another mesh cannot have."""
    own = state.get(PER_RANK)
    if own is None:
        return SavedData(None, None)
    if own["mesh"] == mesh:
        return SavedData(list(own["loaders"].value), None)
    lost = "the random generators"
    if own["position"] is None:
        lost += " and the data loaders' states"
    warn(
        f"The checkpoint was saved with the data- and tensor-parallel sizes {own['mesh']}, and they are now "
        f"{mesh}. So {lost} are not restored."
    )
    return SavedData(None, own["position"])


def is_unchanged(found: object, original: Mapping[Any, Any]) -> bool:
    """Whether hooks have left a `state_dict` with the very values that it had."""
    if not isinstance(found, dict) or found.keys() != original.keys():
        return False
    return all(found[name] is value for name, value in original.items())


class SavingRuntime(TorchRuntime):
    """For the save of one model's checkpoint."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def adapter(self, world_size: int) -> Adapter:
        """An adapter that knows the parameters' names, even if the state has only some of the model's tensors."""
        return _SavingAdapter(world_size, self._model)


class _SavingAdapter(TorchAdapter):
    def __init__(self, world_size: int, model: nn.Module) -> None:
        super().__init__(world_size)
        self._model = model

    def scan(self, value: Any, keys: Keys) -> None:
        if not keys:
            super().scan(self._model, (MODEL,))
        super().scan(value, keys)

    def holder(self, value: Any) -> Holder | None:
        """Refuses other modules, as among the hyperparameters: they would come back as dicts."""
        if isinstance(value, nn.Module) and value is not self._model:
            return None
        return super().holder(value)
