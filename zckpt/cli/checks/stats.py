"""`zckpt stats`."""

from collections.abc import Iterator
from typing import Any

from zckpt.cli.names import select, with_rank_copies
from zckpt.cli.sources import open_any
from zckpt.cli.terminal import Result, progress
from zckpt.cli.text import Line, Page, count, number, table
from zckpt.cli.values import json_number
from zckpt.engine.tools.stats import Stats, stats

# The closing lines name at most this many of the tensors that hold a NaN or an infinity.
_MOST_NAMED = 10


def run_stats(path: str, pattern: str | None, *, trust_pickle: bool) -> Result:
    """Measure the tensors that `pattern` selects; without one, all of them. Their rank copies get rows too."""
    source = open_any(path, trust_pickle=trust_pickle)
    names = with_rank_copies(source.manifest, select(source, pattern))
    with progress("Reading") as report_progress:
        found = stats(source, names, report_progress)

    def data() -> dict[str, Any]:
        return {"path": source.url, "tensors": {name: _record(one) for name, one in found.items()}}

    return Result(data, lambda page: _lines(found, page))


def _record(found: Stats) -> dict[str, Any]:
    figures = {"min": found.min, "max": found.max, "nan": found.nan, "inf": found.inf} | _moments(found)
    return {key: json_number(figure) for key, figure in figures.items()}


def _moments(found: Stats) -> dict[str, float | None]:
    moments = found.moments
    if not moments.count:
        return {"mean": None, "std": None, "norm": None}
    return {"mean": moments.mean, "std": moments.std, "norm": moments.norm}


def _lines(found: dict[str, Stats], page: Page) -> Iterator[Line]:
    if found:
        rows = [_row(name, one) for name, one in found.items()]
        yield from table(("tensor", "min", "max", "NaN", "inf", "mean", "std", "norm"), rows, "<>>>>>>>", page)
        yield ""
    not_finite = [name for name, one in found.items() if one.nan or one.inf]
    if not not_finite:
        yield f"No NaN or inf in {count(len(found), 'tensor')}.", "green"
        return
    yield f"NaN or inf in {len(not_finite):,} of {count(len(found), 'tensor')}:", "red"
    for name in not_finite[:_MOST_NAMED]:
        yield f"  {name}"
    if len(not_finite) > _MOST_NAMED:
        yield f"  {page.ellipsis} {len(not_finite) - _MOST_NAMED:,} more"


def _row(name: str, found: Stats) -> list[Line]:
    row: list[Line] = [(name, "red" if found.nan or found.inf else "")]
    row += [_cell(found.min), _cell(found.max)]
    for amount in (found.nan, found.inf):
        row.append((f"{amount:,}", "red" if amount else "dim"))
    row += [_cell(figure) for figure in _moments(found).values()]
    return row


def _cell(figure: float | None) -> str:
    return "-" if figure is None else number(figure)
