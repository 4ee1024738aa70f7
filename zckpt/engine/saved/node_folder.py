"""Tells a node's folder of the local tier from a run's directory, for readers that would take its steps for damaged.

This is a glance for the sake of messages. `tier/ledger.py` reads and checks the ledger.
"""

import os

import msgspec

from zckpt.storage.base import Storage

_LEDGER = "zckpt-ledger.json"
_MAX_BYTES = 64 << 20


class _Ledger(msgspec.Struct):
    directory: str | None


class _Envelope(msgspec.Struct):
    ledger: _Ledger


def is_node_folder(folder: Storage) -> bool:
    """Whether a folder has a ledger, and is not the run's directory that the ledger names."""
    try:
        directory = msgspec.json.decode(folder.read(_LEDGER, _MAX_BYTES), type=_Envelope).ledger.directory
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return False
    if directory is None:
        return True
    return directory != folder.url and os.path.realpath(directory) != os.path.realpath(folder.url)


def remedy_on_node(step: Storage) -> str | None:
    """For a checkpoint that lacks a file: what to do if it lies in a node's folder. None if it lies elsewhere."""
    if not is_node_folder(step.parent()):
        return None
    return (
        "This is one node's folder of a local tier, which holds only some of a checkpoint's files. Restore with "
        "CheckpointManager(local=...), or make an ordinary checkpoint of all nodes' folders with `zckpt gather`."
    )
