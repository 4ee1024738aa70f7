"""Lines of styled text, and the wording of sizes, counts and ranks. No I/O."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

T = TypeVar("T")

#: Text, or text and its style. Text is never markup.
Span: TypeAlias = str | tuple[str, str]
Line: TypeAlias = Span | list[Span]


@dataclass(frozen=True)
class Page:
    """Where lines go. Without a width, as in a pipe, nothing is wrapped or cut."""

    width: int | None
    is_unicode: bool

    @property
    def ellipsis(self) -> str:
        return "…" if self.is_unicode else "..."


def printable(text: str) -> str:
    """Write out whatever a terminal would act on or hide: escape codes, line breaks, changes of direction."""
    return text if text.isprintable() else "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def spans(line: Line) -> list[tuple[str, str]]:
    parts = line if isinstance(line, list) else [line]
    return [(printable(part), "") if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts]


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def shorten(name: str, width: int, page: Page) -> str:
    """Keep the first key of a name and its end, which tell it from others best."""
    if width_of(name := printable(name)) <= width:
        return name
    head = name[: min(name.find("/") + 1 or 6, width // 4)] + page.ellipsis
    tail = name[-max(1, width - width_of(head)) :]
    while len(tail) > 1 and width_of(head + tail) > width:
        tail = tail[1:]
    return head + tail


def paragraph(text: str, page: Page, style: str = "", first: str = "", rest: str = "") -> list[Line]:
    """Wrapped at spaces only, so that a path can still be copied."""
    text = printable(text)
    if page.width is None or not text:
        return [(first + text, style)]
    wrapper = textwrap.TextWrapper(page.width, first, rest, break_long_words=False, break_on_hyphens=False)
    return [(line, style) for line in wrapper.wrap(text)]


def fields(pairs: Iterable[tuple[str, str]], page: Page) -> list[Line]:
    lines: list[Line] = []
    for label, value in pairs:
        for line in paragraph(value, page, first=" " * 11, rest=" " * 11):
            lines.append([(label.ljust(11), "dim"), spans(line)[0][0][11:]])
            label = ""
    return lines


def table(header: Sequence[str], rows: Sequence[Sequence[Line]], align: str, page: Page) -> list[Line]:
    """`align` has a < or > for each column. Empty columns are left out, and the first gives way if room is short."""
    body = [[spans(cell) for cell in row] for row in rows]
    used = [at for at in range(len(header)) if any(text for row in body for text, _ in row[at])]
    body.insert(0, [[(title, "dim")] for title in header])
    widths = {at: max(sum(width_of(text) for text, _ in row[at]) for row in body) for at in used}
    if page.width is not None and 0 in widths:
        widths[0] = min(widths[0], max(20, page.width - sum(widths[at] + 2 for at in used[1:])))
        for row in body:
            *before, (name, style) = row[0]
            room = widths[0] - sum(width_of(text) for text, _ in before)
            row[0] = [*before, (shorten(name, max(8, room), page), style)]
    lines: list[Line] = []
    for row in body if rows else ():
        line: list[Span] = []
        for at in used:
            padding = " " * (widths[at] - sum(width_of(text) for text, _ in row[at]))
            line += [*row[at], padding, "  "] if align[at] == "<" else [padding, *row[at], "  "]
        lines.append(line)
    return lines


def ends(items: Sequence[T], head: int, tail: int) -> list[T | None]:
    """The first and last few, with None where the others were."""
    if len(items) <= head + tail + 1:
        return list(items)
    return [*items[:head], None, *items[len(items) - tail :]]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int) -> str:
    for power, unit in enumerate(("B", "kB", "MB", "GB", "TB", "PB", "EB")):
        if (value := nbytes / 1000**power) < 999.5:
            return f"{value:.3g} {unit}"
    return f"{nbytes:,} B"


def number(value: float | complex, digits: int = 3) -> str:
    """Integers in full; they are exact."""
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def typed(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"


def numbers(values: Iterable[int], page: Page, room: float = math.inf, through: str = "-") -> str:
    """A set of ranks or layers, such as 0-3,8. Past `room`, only its first and last."""
    ordered = sorted(set(values))
    runs = [[one for _, one in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    parts = [f"{run[0]}{through}{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    choices = [",".join(parts)]
    if len(parts) > 3:
        choices.append(f"{parts[0]},{parts[1]},{page.ellipsis},{parts[-1]}")
    if len(ordered) > 2 and len(parts) > 1:
        choices.append(f"{ordered[0]}{page.ellipsis}{ordered[-1]}")
    return next((text for text in choices if len(text) <= room), choices[-1])
