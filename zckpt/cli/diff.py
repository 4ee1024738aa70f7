"""`zckpt diff`."""

import math
from collections.abc import Iterator
from typing import Any

from zckpt.cli.terminal import Result, progress
from zckpt.cli.text import Line, Page, count, number, paragraph, table, typed
from zckpt.cli.values import brief, contrast, json_number
from zckpt.engine.chunks.source import Source
from zckpt.engine.tools.diff import Comparison, diff
from zckpt.engine.tools.distance import Distance
from zckpt.engine.tools.tree_diff import Difference
from zckpt.format.manifest import Manifest
from zckpt.format.values import Node, tag_of
from zckpt.storage import locate

# With more tensors than this, each gets a row instead of a sentence.
_FEW = 10


def compare(path_a: str, path_b: str) -> Result:
    a, b = Source.open(locate(path_a)), Source.open(locate(path_b))
    with progress("Comparing") as report_progress:
        found = diff(a, b, report_progress)
    manifests = a.manifest, b.manifest

    def data() -> dict[str, Any]:
        return {
            "a": a.storage.url,
            "b": b.storage.url,
            "equal": not found.differences,
            "tensors_compared": found.tensors,
            "equal_by_digest": found.by_digest,
            "differences": [_record(one, manifests) for one in found.differences],
        }

    return Result(data, lambda page: _lines(found, manifests, page), 1 if found.differences else 0)


def _side(node: Node, manifest: Manifest) -> Node:
    if tag_of(node) != "tensor":
        return node
    info = manifest.tensors[node["name"]]
    return node | {"dtype": info.dtype, "shape": info.shape}


def _record(one: Difference, manifests: tuple[Manifest, Manifest]) -> dict[str, Any]:
    record = {"section": one.section, "name": one.name, "kind": one.kind}
    record |= {"a": _side(one.a, manifests[0]), "b": _side(one.b, manifests[1])}
    if far := one.distance:
        pair = [json_number(far.a), json_number(far.b)]
        return record | {"count": far.count, "max_abs_diff": json_number(far.largest), "index": far.index, "at": pair}
    return record


def _lines(found: Comparison, manifests: tuple[Manifest, Manifest], page: Page) -> Iterator[Line]:
    measured = [(one, one.distance) for one in found.differences if one.distance and one.kind == "elements"]
    is_table = len(measured) > _FEW
    if is_table:
        rows = [[one.name, _share(far.count, _elements(one, manifests)), number(far.largest)] for one, far in measured]
        yield from table(("tensor", "differs", "by up to"), rows, "<>>", page)
        yield ""
    for one in found.differences:
        if not (is_table and one.kind == "elements"):
            titles = {"step": "the checkpoint's step", "metadata": f"metadata {one.name}", "state": one.name}
            yield from _entry(titles[one.section], one, manifests, page)
    if is_table:
        farthest = max(measured, key=lambda pair: pair[1].largest)[0]
        yield from _entry(f"largest: {farthest.name}", farthest, manifests, page)
    if not found.differences:
        text = f"No differences in {count(found.tensors, 'tensor')}, the other values, the step and the metadata."
        yield from paragraph(text, page, "green")
        if found.by_digest:
            amount = "All" if found.by_digest == found.tensors else f"{found.by_digest:,}"
            yield from paragraph(f"{amount} matched by digest, unread; `zckpt verify` checks the files.", page, "dim")
        return
    changed = sum(one.kind in ("shape", "dtype", "elements") for one in found.differences)
    others = len(found.differences) - changed
    parts = [f"{changed:,} of {count(found.tensors, 'shared tensor')}"] if changed else []
    parts += [count(others, "other item" if changed else "item")] if others else []
    yield ""
    yield from paragraph(f"Different: {' and '.join(parts)}.", page, "red")


def _entry(title: str, one: Difference, manifests: tuple[Manifest, Manifest], page: Page) -> Iterator[Line]:
    detail = _detail(one, manifests, page)
    if page.width is None or len(title) + len(detail) + 2 <= page.width:
        yield [(title, "bold"), ": ", detail]
    else:
        yield [(title, "bold"), ":"]
        yield from paragraph(detail, page, first="  ", rest="  ")


def _detail(one: Difference, manifests: tuple[Manifest, Manifest], page: Page) -> str:
    if one.kind == "only_in_a":
        return f"only in A ({brief(one.a, manifests[0], page)})"
    if one.kind == "only_in_b":
        return f"only in B ({brief(one.b, manifests[1], page)})"
    if one.kind == "ranks":
        return f"values of {count(one.a['world_size'], 'rank')} vs {one.b['world_size']:,}"
    if one.kind == "value":
        return contrast(one.a, one.b, manifests, page)
    a, b = manifests[0].tensors[one.a["name"]], manifests[1].tensors[one.b["name"]]
    if one.kind == "shape":
        return f"{typed(a.dtype, a.shape)} vs {typed(b.dtype, b.shape)}"
    values = _distance(one.distance, _elements(one, manifests)) if one.distance else "the values are equal"
    return f"{a.dtype} vs {b.dtype}; {values}" if one.kind == "dtype" else values


def _elements(one: Difference, manifests: tuple[Manifest, Manifest]) -> int:
    return math.prod(manifests[0].tensors[one.a["name"]].shape)


def _share(part: int, total: int) -> str:
    """Rounding never makes it all or none."""
    if part == total:
        return "all"
    return f"{part:,}" if part * 100 < total else f"{part * 100 // total}%"


def _distance(far: Distance, total: int) -> str:
    head = f"{far.count:,} of {count(total, 'element')} {'differs' if far.count == 1 else 'differ'}"
    shown = ((number(far.a, digits), number(far.b, digits)) for digits in range(6, 18))
    pair = " vs ".join(next((texts for texts in shown if texts[0] != texts[1]), (number(far.a), number(far.b))))
    place = f" at {list(far.index)}" if far.index else ""
    if far.largest == 0:
        return f"{head}, but only in bits, such as a zero's sign; first{place}: {pair}"
    return f"{head}, by {'up to ' if far.count > 1 else ''}{number(far.largest)}{place}: {pair}"
