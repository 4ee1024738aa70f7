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
    list of their offsets. A save or load raises StateMismatchError if a piece does not lie inside `shape`.

    Example:
        >>> state = {"table": zckpt.Shard(rows, shape=(1000, 64), offset=(250 * rank, 0))}
    """

    local: Any
    _: KW_ONLY
    shape: Sequence[int]
    offset: Sequence[int] | Sequence[Sequence[int]]


@dataclass(eq=False)
class FlatShard:
    """The elements from `start` on, in C order, of a tensor of global `shape`. A load fills `local` in place.

    `local` is a torch tensor or a numpy array with one axis. For several pieces of one tensor, or none, give a list
    of them and a list of their starts. A save or load raises StateMismatchError if a piece does not lie inside `shape`.

    Example:
        >>> state = {"weight": zckpt.FlatShard(bucket[:600], shape=(100, 12), start=600 * rank)}
    """

    local: Any
    _: KW_ONLY
    shape: Sequence[int]
    start: int | Sequence[int]


@dataclass
class PerRank(Generic[T]):
    """A value of which each rank has its own. After a load it is in `.value`.

    At another world size the load is refused, unless `on_reshard` is "keep", which leaves the current value, or a
    function that makes this rank's value from the list of all saved ones. Any other `on_reshard` raises
    CheckpointError.

    Example:
        >>> state = {"tokens": zckpt.PerRank(0, on_reshard=lambda saved: sum(saved) // world_size)}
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

    Example:
        >>> state = {"model": model, "rng": zckpt.RngState()}
    """
