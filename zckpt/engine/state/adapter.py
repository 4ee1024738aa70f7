"""What the engine needs to know of the objects in a state. The base knows numpy; `zckpt.torch` adds torch."""

import contextlib
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from zckpt.engine.ranks.team import Communicator, Solo
from zckpt.engine.state.finish import Finish
from zckpt.engine.state.tensors import Tensor, describe_array, describe_shard
from zckpt.engine.state.wrappers import FlatShard, Shard
from zckpt.errors import UsageError
from zckpt.format.dtypes import numpy_dtype
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import Keys, name_of
from zckpt.format.registry import registration_of
from zckpt.format.values import Node, entries

if TYPE_CHECKING:
    from zckpt.engine.load.binder import Binder

# Most values of a state are of these types, and need no second look.
SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Holder:
    """An object that has state without being it: by default, one with `state_dict` and `load_state_dict`."""

    #: Whether each rank has its own, without being wrapped in PerRank.
    is_per_rank = False
    #: The key of a list in the contents to which each rank adds its own groups of "params".
    groups_key: str | None = None
    #: The name of the owner's class, if the checkpoint is to record it.
    class_name: str | None = None

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def contents(self) -> Any:
        return self.owner.state_dict()

    def restore(self, contents: Any) -> None:
        self.owner.load_state_dict(contents)

    def bind(self, binder: "Binder", node: Node, keys: Keys) -> Finish:
        """Plan a load from `node`, changing nothing yet. The result returns the contents to restore."""
        contents = self.contents()
        if isinstance(contents, dict) and entries(node) is None and binder.selection.takes(name := name_of(keys)):
            return binder.mismatch(None, name, "the state has an object whose state is a dict, the checkpoint has not")
        binder.adapter.scan(contents, keys)
        return binder.bind(contents, node, keys, "free")


class Accessors(Holder):
    """A holder whose two methods have other names."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._get, self._put = get, put

    def contents(self) -> Any:
        return self._get()

    def restore(self, contents: Any) -> None:
        self._put(contents)


class Adapter:
    """Lives for one save or load."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size

    def scan(self, value: Any, keys: Keys) -> None:
        """Look through a container before its members are described one by one."""

    def tensor(self, value: Any, name: str) -> Tensor | None:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Shard | FlatShard):
            return describe_shard(value, name, self.tensor)
        return describe_array(value, name)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor | Shard | FlatShard | np.ndarray)

    def is_distributed(self, tensor: Any) -> bool:
        """As the tensor's description would say, without the cost of making one."""
        return isinstance(tensor, Shard | FlatShard) or (isinstance(tensor, Tensor) and tensor.is_distributed)

    def holder(self, value: Any) -> Holder | None:
        if type(value) in SCALARS:
            return None
        if isinstance(value, Holder):
            return value
        if isinstance(value, random.Random):
            return Accessors(value.getstate, value.setstate)
        if isinstance(value, np.random.RandomState):
            return Accessors(lambda: value.get_state(legacy=False), value.set_state)
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
        if not isinstance(value, type) and all(hasattr(value, name) for name in ("state_dict", "load_state_dict")):
            return Holder(value)
        return None

    def allocate(self, info: TensorInfo, like: Any = None) -> Any:
        """Room for a saved tensor for which the state has none. `like` is the value that it replaces."""
        dtype = numpy_dtype(info.dtype)
        if not info.order:
            return np.empty(info.shape, dtype)
        return np.empty([info.shape[axis] for axis in info.order], dtype).transpose(np.argsort(info.order))

    def touched(self, tensors: list[Tensor]) -> None:
        """Hear that these tensors were written to behind their library's back."""

    def rng_state(self) -> dict[str, Any]:
        """The global generators, without tensors."""
        version, words, gauss = random.getstate()
        return {
            "python": (version, np.array(words, "<u4").tobytes(), gauss),
            "numpy": _without_arrays(np.random.get_state(legacy=False)),
        }

    def set_rng_state(self, state: dict[str, Any]) -> None:
        if "python" in state:
            version, words, gauss = state["python"]
            random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), gauss))
        if "numpy" in state:
            np.random.set_state(state["numpy"])


def registered_contents(value: Any) -> Any:
    """What an object of a registered type is saved as. None for other values, and for a blank that cannot say."""
    if registration := registration_of(value):
        with contextlib.suppress(Exception):
            return registration.encode(value)
    return None


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


class Runtime:
    """Where a call runs: its ranks and its libraries. The base is one process without torch."""

    def communicator(self, group: Any, timeout: float | None, channel: str = "main") -> Communicator:
        """Calls that may overlap in time use different channels."""
        if group is not None:
            raise UsageError(f"group is {group!r}, but torch.distributed is not running. Leave it out.")
        return Solo()

    def adapter(self, world_size: int) -> Adapter:
        return Adapter(world_size)
