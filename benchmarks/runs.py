"""One report from the reports of several separate runs.

Each figure in a table becomes the median of the runs' figures. A ratio, in a column headed "x PEER" or the like,
also gets its range. The ranges of a single run's rounds are left out.
"""

import re
import statistics
from collections.abc import Sequence

_FIGURE = re.compile(r"(?P<number>[\d,]+(\.(?P<decimals>\d+))?)( \(.*\))?(?P<unit>%| / N)?")
_RATIO = re.compile(r"(^|, )x |^Ratio$|^Speed-up$")


def combine(reports: Sequence[str]) -> str:
    """The reports must have the same lines, apart from their figures."""
    if len(reports) == 1:
        return reports[0]
    combined = []
    head: list[str] = []
    for versions in zip(*(report.splitlines() for report in reports), strict=True):
        if not versions[0].startswith("|"):
            head = []
            combined.extend(dict.fromkeys(versions))
            continue
        rows = [cells_of(line) for line in versions]
        head = head or rows[0]
        cells = [_combine_cell(title, column) for title, *column in zip(head, *rows, strict=True)]
        combined.append(f"| {' | '.join(cells)} |")
    return "\n".join(combined)


def cells_of(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("|")[1:-1]]


def _combine_cell(title: str, cells: Sequence[str]) -> str:
    if len(set(cells)) == 1:
        return cells[0]
    figures = [_FIGURE.fullmatch(cell) for cell in cells]
    if not all(figures):
        return "; ".join(cells)
    numbers = [float(figure["number"].replace(",", "")) for figure in figures]
    digits = max(len(figure["decimals"] or "") for figure in figures)
    text = f"{statistics.median(numbers):,.{digits}f}"
    if _RATIO.search(title):
        text += f" ({min(numbers):.{digits}f}-{max(numbers):.{digits}f})"
    return text + (figures[0]["unit"] or "")
