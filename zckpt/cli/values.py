"""Saved values, for people and for JSON."""

import json
import math
from collections.abc import Iterator
from typing import Any

from zckpt.cli.text import Page, count, number, typed
from zckpt.format.manifest import Manifest
from zckpt.format.values import Decoder, Node, encode, entries, references, tag_of


def json_number(value: float | complex | None) -> Node:
    """A plain number wherever JSON holds it exactly; otherwise tagged, as in a manifest."""
    return value if isinstance(value, float) and math.isfinite(value) else encode(value)


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


class _Placeholders(Decoder):
    """Builds nothing that a checkpoint names, and reads nothing."""

    def __init__(self, manifest: Manifest) -> None:
        self._tensors = manifest.tensors

    def tensor(self, name: str) -> Any:
        return _Shown(typed(self._tensors[name].dtype, self._tensors[name].shape))

    def per_rank(self, name: str, world_size: int) -> Any:
        return _Shown(f"per-rank values of {count(world_size, 'rank')}")

    def object(self, name: str, value: Any) -> Any:
        return _Shown(f"{name}({value!r})")


def full_text(node: Node, manifest: Manifest) -> str:
    try:
        return repr(_Placeholders(manifest).decode(node))
    except ValueError:  # Python refuses to write a very long integer in decimal
        return node["value"] if tag_of(node) == "int" else json.dumps(node)


def cut(text: str, room: int, page: Page) -> str:
    return text if len(text) <= room else text[: max(1, room - len(page.ellipsis))] + page.ellipsis


def brief(node: Node, manifest: Manifest, page: Page) -> str:
    tensors = sum(tag_of(one) == "tensor" for one in references(node))
    if tensors and tag_of(node) != "tensor":
        return count(tensors, "tensor")
    return cut(full_text(node, manifest), 50, page)


def contrast(a: Node, b: Node, manifests: tuple[Manifest, Manifest], page: Page) -> str:
    """Two values side by side. Long ones are shown from near where they part."""
    texts = [full_text(a, manifests[0]), full_text(b, manifests[1])]
    if texts[0] == texts[1]:  # as for two kinds of NaN
        texts = [json.dumps(a), json.dumps(b)]
    shared = next((at for at, (x, y) in enumerate(zip(*texts, strict=False)) if x != y), min(map(len, texts)))
    if max(map(len, texts)) > 34 and shared > 20:
        texts = [page.ellipsis + text[shared - 10 :] for text in texts]
    return " vs ".join(cut(text, 34, page) for text in texts)


def plain_values(node: Node, name: str = "") -> Iterator[tuple[str, Node]]:
    """The entries of a tree that hold no tensor, each under its name. A mapping without any is one entry."""
    for key, child in (entries(node) or {}).items():
        if not any(tag_of(one) == "tensor" for one in references(child)):
            yield name + key_text(key), child
        else:
            yield from plain_values(child, f"{name}{key_text(key)}/")


def key_text(key: object) -> str:
    try:
        return str(key)
    except ValueError:
        return "<a very long integer>"


def assignments(node: Node, manifest: Manifest, *, rounded: bool = False) -> list[str]:
    """A mapping's entries as key=value."""
    return [
        f"{key_text(key)}={number(item, 4) if rounded and type(item) is float else full_text(item, manifest)}"
        for key, item in (entries(node) or {}).items()
    ]
