"""Parts of a saved optimizer that could not be read, as pickled objects in a `torch.save` file cannot."""

from zckpt.engine.saved.state import why_unreadable
from zckpt.format.values import Node, elements, entries


def why_partly_unreadable(node: Node) -> str | None:
    """The difference to report for the first such part in a node; None if it has none."""
    reason = why_unreadable(node)
    if reason is not None:
        return f"cannot be loaded. {reason}"
    children = elements(node) or (entries(node) or {}).values()
    return next(filter(None, map(why_partly_unreadable, children)), None)
