"""What users wrap around values to say how those relate to other ranks' values."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from zckpt.errors import UsageError

T = TypeVar("T")
OnReshard: TypeAlias = Literal["refuse", "keep"] | Callable[[list[Any]], Any]


@dataclass(eq=False)
class Shard:
    """The box of a tensor of global `shape` that begins at `offset`. A load fills `local` in place.

    `local` is a torch tensor or a numpy array. For several pieces of one tensor, or none, give a list of them and a
    list of their offsets.
    """

    local: Any
    _: KW_ONLY
    shape: Sequence[int]
    offset: Sequence[int] | Sequence[Sequence[int]]


@dataclass(eq=False)
class FlatShard:
    """The elements from `start` on, in C order, of a tensor of global `shape`. A load fills `local` in place.

    `local` is a torch tensor or a numpy array with one axis. For several pieces of one tensor, or none, give a list
    of them and a list of their starts.
    """

    local: Any
    _: KW_ONLY
    shape: Sequence[int]
    start: int | Sequence[int]


@dataclass
class PerRank(Generic[T]):
    """A value of which each rank has its own. After a load it is in `.value`.

    At another world size the load is refused, unless `on_reshard` is "keep", which leaves the current value, or a
    function that makes this rank's value from the list of all saved ones.
    """

    value: T
    _: KW_ONLY
    on_reshard: OnReshard = "refuse"

    def __post_init__(self) -> None:
        if not callable(self.on_reshard) and self.on_reshard not in ("refuse", "keep"):
            raise UsageError(f"on_reshard is {self.on_reshard!r}. Use 'refuse', 'keep' or a merge function.")


@dataclass(frozen=True)
class RngState:
    """Stands for this rank's global generators: Python's, numpy's, torch's and the current CUDA device's.

    They are restored after all other state. At another world size they are left as they are.
    """
