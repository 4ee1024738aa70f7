"""Holders: how the engine gets the contents of a module, optimizer or other stateful object, and puts them back."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

from zckpt.format import classes
from zckpt.format.registry import registration_of


def has_state_dict(value: object) -> bool:
    """Whether the value is an object with `state_dict` and `load_state_dict`."""
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def record_fields(value: object) -> dict[str, Any] | None:
    """The fields of a dataclass or other record, unless it has `state_dict` or a registration."""
    if type(value) in (dict, list, tuple):  # a state has thousands of these, and `kind_of` asks several libraries
        return None
    if classes.kind_of(type(value)) is None or has_state_dict(value) or registration_of(value) is not None:
        return None
    return classes.fields_of(value)


class Backup(Protocol):
    """The plan for a copy of some objects, from which they can be put back without running their own code."""

    #: What the copy will take. Once that is past the limit it was given, the count may stop.
    nbytes: float

    def take(self) -> Callable[[], None]:
        """Make the copy. The result puts the objects back as they are now."""


class Holder:
    """Stands for an object that has `state_dict` and `load_state_dict`. Subclasses know more about some kinds."""

    #: Whether each rank has its own, without being wrapped in PerRank.
    is_per_rank = False
    #: For an optimizer, the key of its list of groups in the contents. Each rank adds its own groups to that list.
    groups_key: str | None = None
    #: The name of the owner's class, if the checkpoint is to record it.
    class_name: str | None = None

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def contents(self) -> Any:
        """What is saved for the owner."""
        return self.owner.state_dict()

    def restore(self, contents: Any) -> None:
        """Give the owner contents that were saved."""
        self.owner.load_state_dict(contents)

    def contents_now(self) -> Any:
        """As `contents`, but never an answer that was kept from before."""
        return self.contents()

    def objects(self) -> list[Any]:
        """The owner, and all other objects that its load is known to change."""
        return [self.owner]

    def parameter_entries(self) -> dict[str, str]:
        """For an optimizer: the names that its parameters have in the state, by those in its contents."""
        return {}

    def is_stateless(self) -> bool:
        """Whether the owner is known to have nothing to load. DCP's files have no entry for such an object."""
        return False

    def known_keys(self) -> Iterable[Hashable]:
        """The keys of the contents, if they can be had without running the owner's code again."""
        return ()


class Accessors(Holder):
    """Stands for an object whose two methods have other names, such as a random generator."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        super().__init__(None)
        self._get, self._put = get, put

    def contents(self) -> Any:
        return self._get()

    def restore(self, contents: Any) -> None:
        self._put(contents)
