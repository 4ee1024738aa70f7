"""Labels in a saved tree."""

from zckpt.format.labels import Label, parse_label
from zckpt.format.values import Node, tag_of


def label_of(node: Node) -> Label | None:
    """None unless the node is an object that was saved without registration."""
    return parse_label(node["type"]) if tag_of(node) == "object" else None


def has_labels(node: Node) -> bool:
    """Whether there is such an object anywhere in a node, keys included."""
    stack = [node]
    while stack:
        node = stack.pop()
        if type(node) is list:
            stack += node
        elif label_of(node):
            return True
        elif tag_of(node) is not None:
            stack.append(node.get("value"))
        elif type(node) is dict:
            stack += node.values()
    return False
