"""The last step of a load, which is planned before anything changes."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from zckpt.engine.state.tensors import Tensor

# Called once the tensors are in place: completes the load of one value, and returns what belongs where it was.
Finish: TypeAlias = Callable[[], Any]


class Unchanged:
    """The Finish of a value that the load leaves alone. An object with only such contents is not restored."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return original(self._value)


def all_unchanged(finishes: Iterable[Finish]) -> bool:
    return all(isinstance(finish, Unchanged) for finish in finishes)


def filling(target: Any, fill: Callable[[Any], object], contents: Finish) -> Finish:
    """The target stays where it is, and takes in the contents."""

    def finish() -> Any:
        fill(contents())
        return target

    return Unchanged(target) if isinstance(contents, Unchanged) else finish


def original(target: Any) -> Any:
    """The value that a description stands for."""
    return target.value if isinstance(target, Tensor) and target.value is not None else target
