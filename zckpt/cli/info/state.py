"""What `zckpt info` reports of the saved tree besides its tensors: the plain values, and the optimizers' classes."""

from collections.abc import Iterator
from typing import NamedTuple

from zckpt.cli.values import tensors_in
from zckpt.engine.reader.display import key_text
from zckpt.format.values import Node, elements, entries, has_fields, tag_of


class PlainValue(NamedTuple):
    """An entry of the state that holds no tensor."""

    name: str
    node: Node


def plain_values(node: Node, prefix: str = "") -> Iterator[PlainValue]:
    """The entries of a mapping, at any depth, that hold no tensor. A mapping without any tensor is one entry."""
    for key, child in (entries(node["value"] if has_fields(node) else node) or {}).items():
        name = prefix + key_text(key)
        if tensors_in(child):
            yield from plain_values(child, f"{name}/")
        else:
            yield PlainValue(name, child)


def class_labels(node: Node, name: str = "") -> dict[str, str]:
    """The class of each optimizer in a tree, by its name. Format 1.0 records none."""
    labels = {}
    if has_fields(node):
        node = node["value"]
    if tag_of(node) is not None and isinstance(node.get("class"), str):
        labels[name] = node["class"]
    children = entries(node) or dict(enumerate(elements(node) or []))
    prefix = f"{name}/" if name else ""
    for key, child in children.items():
        if isinstance(child, dict | list):
            labels |= class_labels(child, prefix + key_text(key))
    return labels
