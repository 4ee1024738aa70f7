"""Secrets, such as a pydantic SecretStr or a hub token. A checkpoint says where one was, and never what it was."""

from typing import Any

from zckpt.format.labels import derives_from


class Withheld(str):
    """Marks a plain string among a record's fields as a secret."""


def is_secret(cls: type) -> bool:
    """Whether instances of the class are secrets."""
    return cls is Withheld or derives_from(cls, "pydantic.types", "Secret", "SecretStr", "SecretBytes")


def named_class(cls: type) -> type:
    """The class that a secret's label names."""
    return str if cls is Withheld else cls


def withheld(value: Any) -> Any:
    """A string marked as a secret. An empty one, or a value such as None or True, has nothing to hide."""
    return Withheld(value) if isinstance(value, str) and value else value


def unmarked(value: Any) -> Any:
    """The reverse of `withheld`."""
    return str.__str__(value) if isinstance(value, Withheld) else value
