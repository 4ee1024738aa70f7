"""What the engine needs to know of the objects in a state. The base knows numpy; `zckpt.torch` adds torch."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from zckpt.engine.ranks.communicator import Communicator, Solo
from zckpt.engine.state.footprints import Footprint
from zckpt.engine.state.holders import Accessors, Backup, Holder, has_state_dict
from zckpt.engine.state.tensors import Tensor, describe_array, describe_shard, unsupported
from zckpt.engine.state.wrappers import FlatShard, Shard, located, locator_of
from zckpt.errors import UsageError
from zckpt.format.dtypes import numpy_dtype
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import Keys
from zckpt.format.registry import registration_of
from zckpt.plan.boxes import volume

#: Most values of a state are of these types, and need no second look.
SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Adapter:
    """Tells tensors and stateful objects from plain values, for one save or load."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size

    def scan(self, value: Any, keys: Keys) -> None:
        """Look through a container before its members are described one by one."""

    def follow(self, state: Any) -> None:
        """Hear of a state that is about to be trained from scratch, and saved later."""

    def tensor(self, value: Any, name: str) -> Tensor | None:
        """The description of a tensor; None for any other value. `name` is for errors."""
        if isinstance(value, Tensor):
            return value
        shard = located(value, name)
        if isinstance(shard, Shard | FlatShard):
            tensor = describe_shard(shard, name, self._describe_piece)
            tensor.value = value
            return tensor
        return describe_array(value, name)

    def _describe_piece(self, value: Any, name: str) -> Tensor | None:
        """A registered subclass of an array may be located in itself, or in views that have its class again."""
        if locator_of(value) is None:
            return self.tensor(value, name)
        return self.tensor(self.without_class(value), name)

    def without_class(self, value: Any) -> Any:
        """A plain view of an instance of a subclass of an array or tensor. None for any other value."""
        return value.view(np.ndarray) if isinstance(value, np.ndarray) else None

    def is_tensor(self, value: Any) -> bool:
        """Whether `tensor` would describe the value, or refuse it."""
        return isinstance(value, Tensor | Shard | FlatShard | np.ndarray) or locator_of(value) is not None

    def is_distributed(self, tensor: Any) -> bool:
        """As the tensor's description would say, without the cost of making one."""
        if isinstance(tensor, Tensor):
            return tensor.is_distributed
        return isinstance(tensor, Shard | FlatShard) or locator_of(tensor) is not None

    def require_loadable(self, tensor: Any, name: str, is_loaded: Callable[[str], bool]) -> None:
        """Refuse a tensor that would not keep what a load writes. `is_loaded` says which names the load takes."""
        if locator_of(tensor) is None:
            return
        # While both results are alive, copies cannot have the same addresses.
        first, second = self.tensor(tensor, name), self.tensor(tensor, name)
        if _footprints(first) != _footprints(second):
            what = f"a {type(tensor).__qualname__} that its function locates in a copy"
            raise unsupported(name, what, "Have the function return the object's own memory, or views of it")

    def holder(self, value: Any) -> Holder | None:
        """The holder of a stateful object; None for any other value."""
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
        return Holder(value) if has_state_dict(value) else None

    def allocate(self, info: TensorInfo, like: Any = None) -> Any:
        """Room for a saved tensor, in its order in memory. `like` is the value that it replaces, if any."""
        dtype = numpy_dtype(info.dtype)
        if not info.order:
            return np.empty(info.shape, dtype)
        return np.empty([info.shape[axis] for axis in info.order], dtype).transpose(np.argsort(info.order))

    def with_memory(self, state: Any, device: Any, *, keep: bool) -> contextlib.AbstractContextManager[None]:
        """Give the state's meta tensors memory on `device`. They lose it again after an error, or without `keep`."""
        raise UsageError(f"device is {device!r}, but torch is not in use. It is only for meta tensors: leave it out.")

    def require_filled(self, targets: Iterable[Tensor]) -> None:
        """Refuse a load that fills just these tensors entirely, if it would leave garbage in memory given here."""

    def plan_backup(self, objects: list[Any], limit: float) -> Backup | None:
        """A backup of the objects and what they hold. None if there can be none within `limit` bytes."""
        return None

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
        """Set the global generators to a result of `rng_state`."""
        if "python" in state:
            version, words, gauss = state["python"]
            random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), gauss))
        if "numpy" in state:
            np.random.set_state(state["numpy"])

    @contextlib.contextmanager
    def rng_preserved(self) -> Iterator[dict[str, Any]]:
        """Undo what the user's code draws from the global generators meanwhile. Gives their state."""
        before = self.rng_state()
        try:
            yield before
        finally:
            if self.rng_state() != before:
                self.set_rng_state(before)


def registered_contents(value: Any) -> Any:
    """What an object of a registered type is saved as. None for other values, and for one too blank to be encoded."""
    registration = registration_of(value)
    if registration is not None:
        with contextlib.suppress(Exception):
            return registration.encode(value)
    return None


def _footprints(tensor: Tensor | None) -> list[Footprint | None]:
    assert tensor is not None
    return [buffer.footprint() for box, buffer in tensor.pieces if volume(box)]


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


class Runtime:
    """Where a call runs: its ranks and its libraries. The base is one process without torch."""

    def communicator(self, group: Any, timeout: float | None, channel: str = "main") -> Communicator:
        """The connection to the ranks of `group`. Calls that may overlap in time use different channels."""
        if group is not None:
            raise UsageError(f"group is {group!r}, but torch.distributed is not running. Leave it out.")
        return Solo()

    def adapter(self, world_size: int) -> Adapter:
        """A new adapter, for one save or load."""
        return Adapter(world_size)
