"""`zckpt info` for a whole checkpoint, or for several of its tensors."""

import math
from dataclasses import replace

from zckpt.cli.info.state import class_labels, plain_values
from zckpt.cli.info.subject import Subject
from zckpt.cli.info.tensor_table import tensor_lines
from zckpt.cli.names import ordered_by_name
from zckpt.cli.text import Line, Page, count, fields, size, table
from zckpt.cli.values import assignments, cut, full_text
from zckpt.format.manifest import stored
from zckpt.format.rank_copies import copy_names

# Without --all.
_MOST_SUMMARY_ITEMS = 8
_ROOM_FOR_SUMMARY_ITEM = 66
_MOST_VALUE_ROWS = 12
_ROOM_FOR_VALUE_NAME = 30


def overview_sections(subject: Subject, page: Page) -> list[list[Line]]:
    """A summary, the table of tensors and, for a whole checkpoint, the other values."""
    sections = [
        _summary(subject, page),
        tensor_lines(subject.source.manifest, subject.names, page, everything=subject.everything),
    ]
    if subject.is_whole:
        sections.append(_values(subject, page))
    return sections


def _summary(subject: Subject, page: Page) -> list[Line]:
    manifest = subject.source.manifest
    arrays = stored({name: manifest.tensors[name] for name in subject.names}).values()

    tensors = f"{len(subject.names):,}"
    if len(arrays) < len(subject.names):
        tensors += f" ({len(subject.names) - len(arrays):,} tied)"
    if not subject.is_whole:
        tensors += f" of {len(manifest.state_tensors()):,}"
    elements = count(sum(math.prod(info.shape) for info in arrays), "element")
    nbytes = size(sum(info.nbytes for info in arrays))
    optimizers = [f"{name}: {label}" for name, label in class_labels(manifest.state).items()]

    pairs = [
        ("step", "none" if manifest.step is None else str(manifest.step)),
        ("world size", str(manifest.world_size)),
        ("tensors", f"{tensors}: {elements}, {nbytes}"),
        *_rank_copies(subject),
        *_storage(subject, sum(math.prod(info.grid) for info in arrays)),
        *_listed_under("optimizer", optimizers, subject.everything, page),
        *_listed_under("metadata", assignments(manifest.metadata, manifest), subject.everything, page),
    ]
    return [(subject.source.url, "bold"), *fields(pairs, page)]


def _storage(subject: Subject, chunks: int) -> list[tuple[str, str]]:
    if subject.is_foreign:
        return [("format", f"{subject.source.format}, without digests")]
    manifest = subject.source.manifest
    packing = "packed" if manifest.packed else "a file each"
    return [
        ("storage", f"{count(chunks, 'chunk')}, {packing}, {manifest.compression or 'uncompressed'}"),
        ("created", f"{manifest.created} by {manifest.software}, format {manifest.format_version}"),
    ]


def _rank_copies(subject: Subject) -> list[tuple[str, str]]:
    """A field for what the sums of the other fields leave out, if there is any."""
    manifest = subject.source.manifest
    differing = {name: manifest.rank_copies[name] for name in subject.names if name in manifest.rank_copies}
    if not differing:
        return []
    copies = stored({name: manifest.tensors[name] for name in copy_names(differing)})
    nbytes = size(sum(info.nbytes for info in copies.values()))
    return [("by rank", f"{count(len(differing), 'tensor')}, with {nbytes} more for the other ranks' values")]


def _listed_under(label: str, items: list[str], everything: bool, page: Page) -> list[tuple[str, str]]:
    """A field for each item, of which only the first has the label."""
    shown = items
    if not everything:
        shown = [cut(item, _ROOM_FOR_SUMMARY_ITEM, page) for item in items[:_MOST_SUMMARY_ITEMS]]
        if len(shown) < len(items):
            shown.append(f"and {len(items) - len(shown):,} more")
    return [(label if position == 0 else "", item) for position, item in enumerate(shown)]


def _values(subject: Subject, page: Page) -> list[Line]:
    manifest = subject.source.manifest
    values = ordered_by_name(list(plain_values(manifest.state)), lambda value: value.name)
    if subject.everything:
        rows = [[name, full_text(node, manifest)] for name, node in values]
        return table(("value", ""), rows, "<<", replace(page, width=None))

    shown = values if len(values) <= _MOST_VALUE_ROWS else values[: _MOST_VALUE_ROWS - 1]
    longest_name = max((len(name) for name, _ in shown), default=0)
    room = (page.width or 100) - min(longest_name, _ROOM_FOR_VALUE_NAME) - 2
    rows = [[name, cut(full_text(node, manifest), room, page)] for name, node in shown]
    if len(shown) < len(values):
        rows.append([f"{page.ellipsis} {len(values) - len(shown):,} more", ""])
    return table(("value", ""), rows, "<<", page)
