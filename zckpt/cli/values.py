"""Saved values, for people and for JSON."""

import json
import math
from typing import Any

from zckpt.cli.text import Page, count, number, typed
from zckpt.engine.reader.display import key_text
from zckpt.format.labels import parse_label
from zckpt.format.manifest import Manifest
from zckpt.format.registry import Opaque
from zckpt.format.values import Decoder, Node, encode, entries, references, tag_of


def json_number(value: float | complex | None) -> Node:
    """A plain number wherever JSON holds it exactly; otherwise tagged, as in a manifest."""
    if isinstance(value, float) and math.isfinite(value):
        return value  # -0.0 too, which a manifest would tag
    return encode(value)


class _Unquoted(str):
    """Text that appears without quotes in the repr of a list or dict."""

    def __repr__(self) -> str:
        return str(self)


class _Placeholders(Decoder):
    """Puts a description in the place of whatever would have to be read or built."""

    def __init__(self, manifest: Manifest) -> None:
        self._tensors = manifest.tensors

    def tensor(self, name: str) -> _Unquoted:
        """Its dtype and shape."""
        return _Unquoted(typed(self._tensors[name].dtype, self._tensors[name].shape))

    def per_rank(self, name: str, world_size: int) -> _Unquoted:
        """The number of ranks."""
        return _Unquoted(f"per-rank values of {count(world_size, 'rank')}")

    def object(self, name: str, value: object) -> _Unquoted:
        """Its type's name around its saved value."""
        label = parse_label(name)
        return _Unquoted(f"{name}({value!r})" if label is None else label.text(value))

    def key(self, node: Node, depth: int) -> Any:
        """An Enum's member, say, is shown as it is among values."""
        key = super().key(node, depth)
        return _Unquoted(key) if isinstance(key, Opaque) else key


def full_text(node: Node, manifest: Manifest) -> str:
    """A value as Python would print it, with a tensor as its dtype and shape."""
    try:
        return repr(_Placeholders(manifest).decode(node))
    except ValueError:  # Python refuses to write a very long integer in decimal
        return node["value"] if tag_of(node) == "int" else json.dumps(node)


def cut(text: str, room: int, page: Page) -> str:
    """The beginning of a text, with an ellipsis if it does not fit in `room` characters."""
    if len(text) <= room:
        return text
    return text[: max(1, room - len(page.ellipsis))] + page.ellipsis


def tensors_in(node: Node) -> int:
    """How many tensors a node holds, at any depth."""
    return sum(tag_of(one) == "tensor" for one in references(node))


def assignments(node: Node, manifest: Manifest, *, rounded: bool = False) -> list[str]:
    """A mapping's entries as key=value. With `rounded`, floats get 4 digits."""
    texts = []
    for key, item in (entries(node) or {}).items():
        value = number(item, 4) if rounded and type(item) is float else full_text(item, manifest)
        texts.append(f"{key_text(key)}={value}")
    return texts
