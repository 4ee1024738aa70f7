"""How a tensor subclass, such as a quantized weight, lies in the saved tree. `spec/state.md` defines it.

It is an ordinary mapping of its inner tensors, with one more entry, the header, that says what they mean. If it was
sharded and its inner tensors are no pieces of larger ones, the mapping has an entry for each shard instead.
"""

from zckpt.format.values import Node, entries

HEADER = "__tensor__"
#: The header's entries: a class's name, which is only compared; the shape of the whole; and the class's settings.
CLASS, SHAPE, CONTEXT = "class", "shape", "context"
#: In the header of a tensor that is stored shard by shard, in place of the class and the context.
BY_SHARD = "by_shard"
#: In the header of a tensor with an inner one that is stored once for each distinct value: which value each shard has.
VARIANTS = "variants"


def header_of(node: Node) -> dict[str, Node] | None:
    """The header of a saved tensor subclass; None for any other node."""
    fields = entries((entries(node) or {}).get(HEADER))
    if fields is None:
        return None
    return {str(key): value for key, value in fields.items()}


def has_subclass(node: Node) -> bool:
    """Whether there is a tensor subclass anywhere in a node."""
    if type(node) is list:
        return any(map(has_subclass, node))
    if type(node) is not dict:
        return False
    return header_of(node) is not None or any(map(has_subclass, node.values()))


def subclass_kind(node: Node) -> str | None:
    """What a saved tensor subclass is, for a message; None for any other node."""
    header = header_of(node)
    if header is None:
        return None
    if CLASS not in header:
        return "a tensor subclass"
    return f"a tensor of the subclass {header[CLASS]!s:.80}"
