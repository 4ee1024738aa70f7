"""The last step of a load, which is planned before anything changes."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from zckpt.engine.state.tensors import Tensor

#: Called once the tensors are in place. Completes the load of one value, and returns what belongs where it was.
Finish: TypeAlias = Callable[[], Any]


class Unchanged:
    """The Finish of a value that the load leaves alone. An object with only such contents is not restored."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return original(self._value)


def all_unchanged(finishes: Iterable[Finish]) -> bool:
    """Whether the load leaves all of these values alone."""
    return all(isinstance(finish, Unchanged) for finish in finishes)


def any_unchanged(finishes: Iterable[Finish]) -> bool:
    """Whether the load leaves one of these values alone. Of a new value, that means that it cannot be made."""
    return any(isinstance(finish, Unchanged) for finish in finishes)


def giving(value: Any) -> Finish:
    """The Finish of a value that is complete once its tensors are filled."""
    return lambda: value


def filling(target: Any, fill: Callable[[Any], object], contents: Finish) -> Finish:
    """The Finish of a target that stays where it is, and takes in the contents through `fill`."""
    if isinstance(contents, Unchanged):
        return Unchanged(target)

    def finish() -> Any:
        fill(contents())
        return target

    return finish


def original(target: Any) -> Any:
    """The value that a tensor's description stands for. Any other target is itself."""
    if isinstance(target, Tensor) and target.value is not None:
        return target.value
    return target
