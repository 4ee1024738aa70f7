"""The pickles inside torch's two formats: the values that come out of them and go into them, and their refusal."""

from typing import Any

from zckpt.convert.state.contents import Contents, Stored, log, some
from zckpt.convert.state.inventory import Inventory
from zckpt.errors import CheckpointError
from zckpt.format.classes import as_plain_data
from zckpt.format.labels import ENUM, NAMED_TUPLE, parse_label
from zckpt.format.registry import BY_NAME, is_built_in
from zckpt.format.values import Decoder, tag_of
from zckpt.runtime import current_runtime


def untrusted(place: str, needed: str | None) -> CheckpointError:
    """The error for a pickle that restricted reading refuses. `needed` is the class or function, if that is known."""
    what = f"needs {needed!r:.200}, which restricted reading does not allow" if needed else "restricted reading refuses"
    return CheckpointError(
        f"{place} holds a pickle that {what}. If it is whole and you trust its author, pass trust_pickle=True "
        "(--trust-pickle), which runs any code that it names."
    )


def contents_of(state: dict[Any, Any]) -> Contents:
    """For a state that may hold torch's tensors and types."""
    return Contents(state, describe=current_runtime().adapter(1).tensor)


def state_to_pickle(inventory: Inventory) -> dict[Any, Any]:
    """The state as Python's and torch's own values, but with its tensors still on disk."""
    current_runtime()  # registers torch's value types
    builder = _Builder(inventory.tensors)
    state: dict[Any, Any] = builder.decode(inventory.tree)
    if builder.unbuilt_types:
        names = some(sorted(builder.unbuilt_types))
        log.warning("Objects of %s are written as the plain values that they were saved as.", names)
    # A state of arrays alone is converted for that purpose. Among tensors, their owner will expect arrays again.
    arrays = [name for name, tensor in inventory.tensors.items() if tensor.library == "numpy"]
    if 0 < len(arrays) < len(inventory.tensors):
        log.warning("These numpy arrays become torch tensors: %s.", some(arrays))
    return state


class _Builder(Decoder):
    def __init__(self, tensors: dict[str, Stored]) -> None:
        self._tensors = tensors
        self.unbuilt_types: set[str] = set()

    def tensor(self, name: str) -> Stored:
        return self._tensors[name]

    def key(self, node: Any, depth: int) -> Any:
        label = parse_label(node["type"]) if tag_of(node) == "object" else None
        if label is not None and label.kind in (ENUM, NAMED_TUPLE):
            return self.decode(node, depth)
        return super().key(node, depth)

    def object(self, name: str, value: Any) -> Any:
        # A user's own `decode` could not work on tensors that are still on disk.
        if name not in BY_NAME or not is_built_in(name):
            self.unbuilt_types.add(name)
            return as_plain_data(name, value)
        try:
            return BY_NAME[name].decode(value)
        except Exception as error:
            raise CheckpointError(f"Cannot rebuild a {name}: {error!r:.200}. Choose a subtree without it.") from error
