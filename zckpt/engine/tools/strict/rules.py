"""The names of the rules for writers. `spec/rules.md` defines them, and scripts rely on them, so none may change."""

import enum
from typing import NamedTuple

from zckpt.format.manifest import Manifest
from zckpt.format.sealing import FORMAT_VERSION


class Rule(enum.StrEnum):
    """In the order of the specification's table."""

    READABLE = "readable"
    LINE_ENDINGS = "line-endings"
    UNIQUE_MEMBERS = "unique-members"
    KNOWN_MEMBERS = "known-members"
    VERSION = "version"
    FEATURES = "features"
    PLAIN_NUMBERS = "plain-numbers"
    SET_MEMBERS = "set-members"
    OBJECT_TYPES = "object-types"
    UNIQUE_NAMES = "unique-names"
    PER_RANK_TENSORS = "per-rank-tensors"
    COVER = "cover"
    RANK_COPIES = "rank-copies"
    ZARR_NAMES = "zarr-names"
    PATH_CASE = "path-case"
    PACKED_ARRAYS = "packed-arrays"
    TOP_GROUP = "top-group"
    OWN_ENTRIES = "own-entries"
    PADDING = "padding"
    BLOSC_HEADER = "blosc-header"


class Violation(NamedTuple):
    """A broken rule, with a sentence or two on where, and on what the writer should do instead."""

    rule: Rule
    text: str


def is_later_version(manifest: Manifest) -> bool:
    """Whether the checkpoint may have members and object types that this zckpt does not know."""
    return int(manifest.format_version.partition(".")[2]) > int(FORMAT_VERSION.partition(".")[2])
