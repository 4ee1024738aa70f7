"""Open what a command that only reads was given, in any format."""

from zckpt.convert.sources import open_source
from zckpt.engine.results import log
from zckpt.engine.saved.state import SavedState

_MOST_WARNINGS = 5


def open_any(path: str, *, trust_pickle: bool) -> SavedState:
    """Warns of the entries that cannot be read, since no table of tensors will list them."""
    source = open_source(path, trust_pickle=trust_pickle)
    unreadable = list(source.unreadable.items())
    for name, reason in unreadable[:_MOST_WARNINGS]:
        log.warning("%r cannot be read. %s", name, reason)
    if len(unreadable) > _MOST_WARNINGS:
        log.warning("%d more entries cannot be read.", len(unreadable) - _MOST_WARNINGS)
    return source
