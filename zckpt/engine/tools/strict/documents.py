"""The rules for the JSON of the manifest and the parts.

The usual parser drops unknown members and all but the last of repeated ones, so each file is parsed once more here.
"""

import codecs
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeAlias

from msgspec import Struct

from zckpt.engine.chunks.source import Source
from zckpt.engine.tools.strict.rules import Rule, Violation, is_later_version
from zckpt.format.dtypes import features_of
from zckpt.format.index import Entry, Part
from zckpt.format.layouts import BoxLayout, FlatLayout, MeshLayout, OwnedBox, OwnedSpan
from zckpt.format.manifest import Manifest, PartInfo, TensorInfo
from zckpt.format.names import MANIFEST, part_key
from zckpt.format.rank_copies import Held, RankCopies

Json: TypeAlias = dict[str, Any]
#: JSON objects, each with words for where it lies, and the struct that has the members which it may have.
Records: TypeAlias = Iterator[tuple[str, Json, type[Struct]]]

_LAYOUTS: dict[str, type[Struct]] = {"mesh": MeshLayout, "boxes": BoxLayout, "flat": FlatLayout}
_REGIONS: dict[str, type[Struct]] = {"boxes": OwnedBox, "flat": OwnedSpan}
_ADDED_IN_1_1: dict[type[Struct], set[str]] = {Manifest: {"rank_copies"}, TensorInfo: {"order", "placements"}}


def check(source: Source) -> Iterator[Violation]:
    """The rules `line-endings`, `unique-members`, `known-members`, `version` and `features`."""
    manifest = source.manifest
    if source.raw.startswith(codecs.BOM_UTF8) or b"\r" in source.raw:
        yield Violation(
            Rule.LINE_ENDINGS, f"{MANIFEST} has a byte order mark or a carriage return. Write it in binary mode."
        )
    used = features_of([info.dtype for info in manifest.tensors.values()])
    for feature in sorted(set(manifest.required_features).difference(used)):
        yield Violation(
            Rule.FEATURES, f"{MANIFEST} requires the feature {feature}, which nothing in it uses. Leave it out."
        )
    paths = {info.path for info in manifest.tensors.values()}
    yield from _check_file(MANIFEST, source.raw, manifest, paths)
    for part in manifest.parts:
        yield from _check_file(part_key(part.rank), source.part_bytes(part.rank, "the index"), manifest, paths)


def _check_file(file: str, data: bytes, manifest: Manifest, paths: set[str]) -> Iterator[Violation]:
    repeated: list[str] = []

    def make_object(pairs: list[tuple[str, Any]]) -> Json:
        members = dict(pairs)
        if len(members) < len(pairs):
            repeated.extend(name for name, count in Counter(name for name, _ in pairs).items() if count > 1)
        return members

    try:
        document = json.loads(data, object_pairs_hook=make_object)
    except (ValueError, RecursionError) as error:  # in a member that the usual parser skips
        yield Violation(Rule.READABLE, f"{file} is not JSON that every reader can parse: {error!s:.200}.")
        return
    for name in repeated:
        yield Violation(Rule.UNIQUE_MEMBERS, f"An object in {file} has the member {name!r:.80} twice. Write it once.")
    if is_later_version(manifest):
        return
    records = _records_of_manifest(document) if file == MANIFEST else _records_of_part(file, document, paths)
    for place, record, struct in records:
        for name in sorted(record.keys() - set(struct.__struct_fields__)):
            yield unknown_member(place, name)
        if manifest.format_version == "1.0":
            for name in sorted(record.keys() & _ADDED_IN_1_1.get(struct, set())):
                yield member_of_1_1(place, name)


def unknown_member(place: str, name: str) -> Violation:
    """For a member that the specification does not define in this place."""
    return Violation(Rule.KNOWN_MEMBERS, f"{place} has the unknown member {name!r:.80}. Put notes in `metadata`.")


def member_of_1_1(place: str, name: str) -> Violation:
    """For a member that version 1.1 added, in a checkpoint of version 1.0."""
    return Violation(Rule.VERSION, f'{place} has the member {name!r}, which 1.0 lacks. Give the version "1.1".')


def _records_of_manifest(document: Json) -> Records:
    del document["manifest_sha256"]
    yield MANIFEST, document, Manifest
    for name, record in document["tensors"].items():
        yield f"The record of {name!r}", record, TensorInfo
    for position, layout in enumerate(document["layouts"]):
        kind = layout.pop("kind")
        yield f"Layout {position}", layout, _LAYOUTS[kind]
        if kind in _REGIONS:
            for region in layout["regions"]:
                yield f"A region of layout {position}", region, _REGIONS[kind]
    for record in document["parts"]:
        yield f"The part record of rank {record['rank']}", record, PartInfo
    for name, copies in document.get("rank_copies", {}).items():
        yield f"The object for {name!r} in rank_copies", copies, RankCopies
        for held in copies["held"]:
            yield f"An item of `held` for {name!r}", held, Held


def _records_of_part(file: str, document: Json, paths: set[str]) -> Records:
    yield file, document, Part
    # What a part lists under any other path may have any form. That is for the rule `own-entries`.
    for path, entries in document["arrays"].items():
        if path in paths:
            for entry in entries:
                yield f"An entry of {path} in {file}", entry, Entry
