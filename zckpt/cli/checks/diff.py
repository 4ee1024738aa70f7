"""`zckpt diff`."""

import functools
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from zckpt.cli.names import matching, ordered_by_name
from zckpt.cli.sources import open_any
from zckpt.cli.terminal import Result, progress
from zckpt.cli.text import Line, Page, count, number, paragraph, table, typed
from zckpt.cli.values import cut, full_text, json_number, tensors_in
from zckpt.engine.saved.state import SavedState
from zckpt.engine.tools.diff import Comparison, diff
from zckpt.engine.tools.distance import Distance
from zckpt.engine.tools.tree_diff import Difference
from zckpt.errors import UsageError
from zckpt.format.dtypes import FLOAT4_PAIRS
from zckpt.format.manifest import Manifest
from zckpt.format.values import Node, tag_of

# With more changed tensors than this, each gets a row of a table instead of a sentence.
_MOST_SENTENCES = 10
# The characters for a value that one side has, and for each of two values that differ.
_ROOM_FOR_ONE = 50
_ROOM_FOR_EACH = 34
# The kinds of difference between two tensors that both sides have.
_TENSOR_KINDS = ("shape", "dtype", "elements")


def run_diff(
    path_a: str, path_b: str, pattern: str | None, *, by_change: bool, tolerance: float | None, trust_pickle: bool
) -> Result:
    """Compare two checkpoints, or what `pattern` selects in them. The exit status is 1 if they differ."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UsageError(f"--tolerance is {tolerance}. Give a relative change of 0 or more, such as 1e-6.")
    choose = None
    if pattern is not None:
        choose = functools.partial(matching, pattern, complaint="Neither checkpoint has a tensor or value")
    a = open_any(path_a, trust_pickle=trust_pickle)
    b = open_any(path_b, trust_pickle=trust_pickle)
    with progress("Comparing") as report_progress:
        comparison = diff(a, b, report_progress, choose=choose, relative=by_change, tolerance=tolerance)
    report = _Report(a, b, comparison, pattern, by_change=by_change)
    return Result(report.data, report.lines, status=1 if report.differences else 0)


class _Report:
    """A comparison in words and as JSON."""

    def __init__(
        self, a: SavedState, b: SavedState, comparison: Comparison, pattern: str | None, *, by_change: bool
    ) -> None:
        self._a = a
        self._b = b
        self._comparison = comparison
        self._pattern = pattern
        self._by_change = by_change
        self.differences = _in_order(comparison.differences)
        if by_change:
            self.differences.sort(key=_largest_change_first)

    def data(self) -> dict[str, Any]:
        """The output of --json."""
        return {
            "a": self._a.url,
            "b": self._b.url,
            "equal": not self.differences,
            "tensors_compared": self._comparison.tensors,
            "equal_by_digest": self._comparison.by_digest,
            "within_tolerance": self._comparison.tolerated,
            "differences": [self._record(one) for one in self.differences],
        }

    def _record(self, difference: Difference) -> dict[str, Any]:
        record = {
            "section": difference.section,
            "name": difference.name,
            "kind": difference.kind,
            "a": _with_tensor_type(difference.a, self._a.manifest),
            "b": _with_tensor_type(difference.b, self._b.manifest),
        }
        distance = difference.distance
        if distance:
            record["count"] = distance.count
            record["max_abs_diff"] = json_number(distance.largest)
            record["index"] = distance.index
            record["at"] = [json_number(distance.a), json_number(distance.b)]
        if difference.relative_change is not None:
            record["relative_change"] = json_number(difference.relative_change)
        return record

    def lines(self, page: Page) -> Iterator[Line]:
        """The output for people."""
        if not self.differences:
            yield from self._no_differences(page)
            return
        changed = {one.name: one for one in self.differences if one.kind == "elements"}
        if len(changed) > _MOST_SENTENCES or (changed and self._by_change):
            yield from self._with_table(changed, page)
        else:
            for difference in self.differences:
                yield from self._sentence(_title(difference), difference, page)
        yield ""
        yield from paragraph(self._conclusion(), page, "red")
        yield from self._tolerated(page)

    def _tolerated(self, page: Page) -> Iterator[Line]:
        if self._comparison.tolerated:
            yield from paragraph(f"{count(self._comparison.tolerated, 'tensor')} changed within the tolerance.", page)

    def _no_differences(self, page: Page) -> Iterator[Line]:
        tensors = self._comparison.tensors
        by_digest = self._comparison.by_digest
        text = f"No differences in {count(tensors, 'tensor')}, the other values, the step and the metadata."
        if self._pattern is not None:
            text = f"No differences in {self._pattern!r}, which has {count(tensors, 'tensor')}."
        yield from paragraph(text, page, "green")
        yield from self._tolerated(page)
        if by_digest:
            amount = "All" if by_digest == tensors else f"{by_digest:,}"
            yield from paragraph(f"{amount} matched by digest, unread; `zckpt verify` checks the files.", page, "dim")

    def _with_table(self, changed: dict[str, Difference], page: Page) -> Iterator[Line]:
        """A row for each tensor whose elements changed; sentences for all else, and for the largest change."""
        distances = {name: one.distance for name, one in changed.items() if one.distance}
        rows = [
            [
                name,
                _share(distance.count, self._count_elements(changed[name])),
                number(distance.largest),
                _change_text(changed[name]),
            ]
            for name, distance in distances.items()
        ]
        yield from table(("tensor", "differs", "by up to", "relative change"), rows, "<>>>", page)
        yield ""
        for difference in self.differences:
            if difference.kind != "elements":
                yield from self._sentence(_title(difference), difference, page)
        farthest = max(distances, key=lambda name: distances[name].largest)
        yield from self._sentence(f"largest: {farthest}", changed[farthest], page)

    def _conclusion(self) -> str:
        tensors = sum(one.kind in _TENSOR_KINDS for one in self.differences)
        others = len(self.differences) - tensors
        if not tensors:
            return f"Different: {count(others, 'item')}."
        text = f"Different: {tensors:,} of {count(self._comparison.tensors, 'shared tensor')}"
        if others:
            text += f" and {count(others, 'other item')}"
        return f"{text}."

    def _sentence(self, title: str, difference: Difference, page: Page) -> Iterator[Line]:
        detail = self._detail(difference, page)
        if page.width is None or len(f"{title}: {detail}") <= page.width:
            yield [(title, "bold"), ": ", detail]
        else:
            yield [(title, "bold"), ":"]
            yield from paragraph(detail, page, first="  ", rest="  ")

    def _detail(self, difference: Difference, page: Page) -> str:
        match difference.kind:
            case "only_in_a":
                return f"only in A ({_brief(difference.a, self._a.manifest, page)})"
            case "only_in_b":
                return f"only in B ({_brief(difference.b, self._b.manifest, page)})"
            case "ranks":
                return f"values of {count(difference.a['world_size'], 'rank')} vs {difference.b['world_size']:,}"
            case "value":
                return self._side_by_side(difference.a, difference.b, page)
            case _:
                return self._tensor_detail(difference)

    def _tensor_detail(self, difference: Difference) -> str:
        a = self._a.manifest.tensors[difference.a["name"]]
        b = self._b.manifest.tensors[difference.b["name"]]
        if difference.kind == "shape" or (difference.kind == "dtype" and FLOAT4_PAIRS in (a.dtype, b.dtype)):
            return f"{typed(a.dtype, a.shape)} vs {typed(b.dtype, b.shape)}"
        values = "the values are equal"
        if difference.distance:
            values = _distance_text(difference.distance, self._count_elements(difference))
            if difference.relative_change is not None:
                values += f"; a relative change of {_change_text(difference)}"
        if difference.kind == "dtype":
            return f"{a.dtype} vs {b.dtype}; {values}"
        return values

    def _side_by_side(self, a: Node, b: Node, page: Page) -> str:
        """Two plain values. Long ones are shown from shortly before the first character in which they differ."""
        texts = [full_text(a, self._a.manifest), full_text(b, self._b.manifest)]
        if texts[0] == texts[1]:  # as for two kinds of NaN
            texts = [json.dumps(a), json.dumps(b)]
        common = len(os.path.commonprefix(texts))  # noqa: RUF071 (characters are what is wanted)
        if max(map(len, texts)) > _ROOM_FOR_EACH and common > 20:
            texts = [page.ellipsis + text[common - 10 :] for text in texts]
        return " vs ".join(cut(text, _ROOM_FOR_EACH, page) for text in texts)

    def _count_elements(self, difference: Difference) -> int:
        info = self._a.manifest.tensors[difference.a["name"]]
        return math.prod(info.shape) * (2 if info.dtype == FLOAT4_PAIRS else 1)


def _in_order(differences: list[Difference]) -> list[Difference]:
    """The step, the metadata, the state's values and then its tensors, each in natural order."""
    groups: defaultdict[tuple[str, bool], list[Difference]] = defaultdict(list)
    for difference in differences:
        groups[difference.section, difference.kind in _TENSOR_KINDS].append(difference)
    ordered = []
    for group in groups.values():
        ordered += ordered_by_name(group, lambda difference: difference.name)
    return ordered


def _largest_change_first(difference: Difference) -> tuple[bool, float]:
    """A sort key. What has no relative change, such as a plain value, stays ahead of the tensors that have one."""
    return difference.relative_change is not None, -(difference.relative_change or 0)


def _change_text(difference: Difference) -> str:
    return "" if difference.relative_change is None else number(difference.relative_change)


def _title(difference: Difference) -> str:
    if difference.section == "step":
        return "the checkpoint's step"
    if difference.section == "metadata":
        return f"metadata {difference.name}"
    return difference.name


def _with_tensor_type(node: Node, manifest: Manifest) -> Node:
    if tag_of(node) != "tensor":
        return node
    info = manifest.tensors[node["name"]]
    return node | {"dtype": info.dtype, "shape": info.shape}


def _brief(node: Node, manifest: Manifest, page: Page) -> str:
    tensors = tensors_in(node)
    if tensors and tag_of(node) != "tensor":
        return count(tensors, "tensor")
    return cut(full_text(node, manifest), _ROOM_FOR_ONE, page)


def _share(part: int, total: int) -> str:
    """A percentage that rounding never turns into all or none. Below 1%, the number itself."""
    if part == total:
        return "all"
    if part * 100 < total:
        return f"{part:,}"
    return f"{part * 100 // total}%"


def _distance_text(distance: Distance, total: int) -> str:
    verb = "differs" if distance.count == 1 else "differ"
    head = f"{distance.count:,} of {count(total, 'element')} {verb}"
    place = f" at {list(distance.index)}" if distance.index else ""
    pair = _told_apart(distance.a, distance.b)
    if distance.largest == 0:
        return f"{head}, but only in bits, such as a zero's sign; first{place}: {pair}"
    by = "by" if distance.count == 1 else "by up to"
    return f"{head}, {by} {number(distance.largest)}{place}: {pair}"


def _told_apart(a: complex, b: complex) -> str:
    """Two numbers with 6 digits, or as many more as it takes to see that they differ."""
    for digits in range(6, 18):
        if number(a, digits) != number(b, digits):
            return f"{number(a, digits)} vs {number(b, digits)}"
    return f"{number(a)} vs {number(b)}"
