"""What users wrap around values to say how those relate to other ranks' values."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from zckpt.errors import UnsupportedValueError, UsageError
from zckpt.format.registry import BY_TYPE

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


_LOCATORS: dict[type, Callable[[Any], Shard | FlatShard]] = {}


def register_shard(cls: type[T], locate: Callable[[T], Shard | FlatShard]) -> None:
    """Let instances of `cls`, and of its subclasses, stand in a state as pieces of a larger tensor.

    `locate` says where an instance's pieces lie. The Shard or FlatShard that it returns must hold the instance's own
    memory, or views of it: a load fills that, and the instance stays in the state. The checkpoint has an ordinary
    tensor, and no trace of `cls`.

    Raises:
        CheckpointError: `cls` is no class or one that zckpt already stores, or `locate` is no function.

    Example:
        >>> zckpt.register_shard(Rows, lambda rows: zckpt.Shard(rows.data, shape=rows.full, offset=(rows.first, 0)))
    """
    if not (isinstance(cls, type) and callable(locate)):
        raise UsageError(f"Cannot register {cls!r:.80}. Pass a class, and a function that returns a zckpt.Shard.")
    if cls.__module__ in ("builtins", "numpy", "torch", __name__) or cls in BY_TYPE:
        raise UsageError(f"zckpt already stores a {cls.__qualname__} in another way. Register a class of your own.")
    _LOCATORS[cls] = locate


def locator_of(value: object) -> Callable[[Any], Shard | FlatShard] | None:
    """The function that `register_shard` was given for this value's class, if any."""
    if not _LOCATORS or type(value) in BY_TYPE:
        return None
    return next((_LOCATORS[cls] for cls in type(value).__mro__ if cls in _LOCATORS), None)


def located(value: Any, name: str) -> Any:
    """The Shard or FlatShard for a value of a registered sharded type. Any other value is itself."""
    locate = locator_of(value)
    if locate is None:
        return value
    subject = f"The function that locates {name!r}, a {type(value).__qualname__},"
    try:
        shard = locate(value)
    except Exception as error:
        raise UnsupportedValueError(f"{subject} raised {error!r:.200}. Correct it, or leave that entry out.") from error
    if not isinstance(shard, Shard | FlatShard):
        raise UnsupportedValueError(f"{subject} returned a {type(shard).__name__}. Return a zckpt.Shard or FlatShard.")
    return shard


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
    """Stands for this rank's global generators: Python's, numpy's, torch's and the current accelerator's.

    They are restored after all other state. At another world size they are left as they are.

    Example:
        >>> state = {"model": model, "rng": zckpt.RngState()}
    """
