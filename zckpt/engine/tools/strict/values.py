"""The rules for the nodes of the state, the metadata and the per-rank values."""

import math
from collections.abc import Iterator

from zckpt.engine.chunks.source import Source
from zckpt.engine.tools.strict.documents import member_of_1_1, unknown_member
from zckpt.engine.tools.strict.rules import Rule, Violation, is_later_version
from zckpt.format.limits import MAX_INTEGER
from zckpt.format.manifest import Manifest
from zckpt.format.names import part_key
from zckpt.format.object_types import DecoderWithoutData, form_of
from zckpt.format.registry import is_built_in
from zckpt.format.values import CLASS, MAPPINGS, TAG, Node, tag_of

#: The members that a tagged node may have besides its tag. For every other tag, that is `value` alone.
_MEMBERS = {
    "scalar": {"dtype", "value"},
    "dict": {"value", CLASS},
    "counter": {"value", CLASS},
    "ordered_dict": {"value", CLASS, "metadata"},
    "default_dict": {"value", CLASS, "factory"},
    "object": {"type", "value"},
    "tensor": {"name"},
    "per_rank": {"name", "world_size"},
}


def check(source: Source) -> Iterator[Violation]:
    """The rules `plain-numbers`, `set-members` and `object-types`; for nodes, `known-members` and `version`."""
    manifest = source.manifest
    yield from _check_tree(manifest.state, "state", manifest)
    yield from _check_tree(manifest.metadata, "metadata", manifest)
    for part in manifest.parts:
        for name, node in source.rank_values(part.rank, "the index").items():
            yield from _check_tree(node, f"{part_key(part.rank)}:{name}", manifest)


def _check_tree(node: Node, place: str, manifest: Manifest) -> Iterator[Violation]:
    """`place` leads to the node by members and positions, as in "state/optim/betas/0"."""
    if type(node) is int and abs(node) > MAX_INTEGER:
        yield Violation(Rule.PLAIN_NUMBERS, f"{place} is a plain integer beyond 2^53 - 1. Use the tag `int`.")
    if type(node) is float and node == 0 and math.copysign(1, node) < 0:
        yield Violation(Rule.PLAIN_NUMBERS, f"{place} is a plain -0.0. Use the tag `float`.")
    tag = tag_of(node)
    if tag is not None:
        yield from _check_members(node, place, manifest)
    if tag in ("set", "frozenset") and len(DecoderWithoutData().decode(node)) < len(node["value"]):
        yield Violation(Rule.SET_MEMBERS, f"The set at {place} has equal members. Write each once.")
    if tag == "object":
        yield from _check_object(node, place, manifest)
    for key, child in _children(node):
        yield from _check_tree(child, f"{place}/{key}", manifest)


def _children(node: Node) -> Iterator[tuple[object, Node]]:
    tag = tag_of(node)
    if type(node) is list:
        yield from enumerate(node)
    elif type(node) is dict and tag is None:
        yield from node.items()
    elif tag in ("tuple", "set", "frozenset", "complex"):
        yield from enumerate(node["value"])
    elif tag == "object":
        yield "value", node["value"]
    elif tag in MAPPINGS:
        for position, (key, item) in enumerate(node["value"]):
            yield f"(key {position})", key
            yield (key if type(key) is str else f"(value {position})"), item
        if tag == "ordered_dict" and "metadata" in node:
            yield "(metadata)", node["metadata"]


def _check_members(node: Node, place: str, manifest: Manifest) -> Iterator[Violation]:
    if not is_later_version(manifest):
        for name in sorted(node.keys() - _MEMBERS.get(node[TAG], {"value"}) - {TAG}):
            yield unknown_member(f"The node at {place}", name)
    if node[TAG] in MAPPINGS and CLASS in node:
        if type(node[CLASS]) is not str:
            yield Violation(Rule.KNOWN_MEMBERS, f"The `class` of the node at {place} is not a string. Leave it out.")
        if manifest.format_version == "1.0":
            yield member_of_1_1(f"The node at {place}", CLASS)


def _check_object(node: Node, place: str, manifest: Manifest) -> Iterator[Violation]:
    name = node["type"]
    has_form = form_of(name)
    if has_form is None:
        if is_built_in(name) and not is_later_version(manifest):
            yield Violation(
                Rule.OBJECT_TYPES, f"The object at {place} has the reserved type {name!r:.80}. Use a name of your own."
            )
    elif not has_form(DecoderWithoutData().decode(node["value"])):
        yield Violation(
            Rule.OBJECT_TYPES, f"The value of the {name:.80} at {place} is not as the table of object types has it."
        )
