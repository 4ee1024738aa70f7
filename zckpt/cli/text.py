"""Lines of styled text, and the wording of counts and ranks. No I/O."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from zckpt.engine.reader.display import size as size

T = TypeVar("T")

#: Text, or text and its style in rich's words, such as "bold red". Text is never markup.
Span: TypeAlias = str | tuple[str, str]
Line: TypeAlias = Span | list[Span]

_LABEL_WIDTH = 11
_COLUMN_GAP = "  "
# However narrow the page, a table's first column keeps this width, and a name in it this much after its indent.
_LEAST_FIRST_COLUMN = 20
_LEAST_NAME = 8


@dataclass(frozen=True)
class Page:
    """Where lines go. Without a width, as in a pipe, nothing is wrapped or cut."""

    width: int | None
    is_unicode: bool

    @property
    def ellipsis(self) -> str:
        """What stands for something that is left out."""
        return "…" if self.is_unicode else "..."


class Styled(NamedTuple):
    """A span that is safe to print."""

    text: str
    style: str


def printable(text: str) -> str:
    """Write out whatever a terminal would act on or hide: escape codes, line breaks, changes of direction."""
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def spans(line: Line) -> list[Styled]:
    """A line of any form as a list of printable spans."""
    found = []
    for span in line if isinstance(line, list) else [line]:
        text, style = (span, "") if isinstance(span, str) else span
        found.append(Styled(printable(text), style))
    return found


def plain(line: Line) -> str:
    """A line's printable text, without styles."""
    return "".join(span.text for span in spans(line))


def width_of(text: str) -> int:
    """How many columns of a terminal a text takes."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def shorten(name: str, width: int, page: Page) -> str:
    """Keep the first key of a name and its end, which tell it from others best."""
    name = printable(name)
    if width_of(name) <= width:
        return name
    head_length = name.index("/") + 1 if "/" in name else 6
    head = name[: min(head_length, width // 4)] + page.ellipsis
    tail = name[-max(1, width - width_of(head)) :]
    while len(tail) > 1 and width_of(head + tail) > width:  # some characters take two columns
        tail = tail[1:]
    return head + tail


def paragraph(text: str, page: Page, style: str = "", first: str = "", rest: str = "") -> list[Line]:
    """Wrapped at spaces only, so that a path can still be copied. `first` and `rest` go before those lines."""
    text = printable(text)
    if page.width is None or not text:
        return [(first + text, style)]
    wrapper = textwrap.TextWrapper(page.width, first, rest, break_long_words=False, break_on_hyphens=False)
    return [(line, style) for line in wrapper.wrap(text)]


def fields(pairs: Iterable[tuple[str, str]], page: Page) -> list[Line]:
    """Labels and their values in two columns. A long value is wrapped in its column."""
    indent = " " * _LABEL_WIDTH
    lines: list[Line] = []
    for label, value in pairs:
        for line in paragraph(value, page, first=indent, rest=indent):
            lines.append([(label.ljust(_LABEL_WIDTH), "dim"), plain(line).removeprefix(indent)])
            label = ""
    return lines


def table(header: Sequence[str], rows: Sequence[Sequence[Line]], align: str, page: Page) -> list[Line]:
    """`align` has a < or > for each column. Empty columns are left out, and the first gives way if room is short."""
    if not rows:
        return []
    body = [[spans(cell) for cell in row] for row in rows]
    columns = [column for column in range(len(header)) if any(span.text for row in body for span in row[column])]
    body.insert(0, [[Styled(title, "dim")] for title in header])
    widths = {column: max(_cell_width(row[column]) for row in body) for column in columns}

    if page.width is not None and 0 in columns:
        others = sum(widths[column] + len(_COLUMN_GAP) for column in columns[1:])
        widths[0] = min(widths[0], max(_LEAST_FIRST_COLUMN, page.width - others))
        for row in body:
            *indent, name = row[0]
            room = max(_LEAST_NAME, widths[0] - _cell_width(indent))
            row[0] = [*indent, Styled(shorten(name.text, room, page), name.style)]

    lines: list[Line] = []
    for row in body:
        line: list[Span] = []
        for column in columns:
            padding = " " * (widths[column] - _cell_width(row[column]))
            if align[column] == "<":
                line += [*row[column], padding, _COLUMN_GAP]
            else:
                line += [padding, *row[column], _COLUMN_GAP]
        lines.append(line)
    return lines


def _cell_width(cell: list[Styled]) -> int:
    return sum(width_of(span.text) for span in cell)


def first_and_last(items: Sequence[T], head: int, tail: int) -> list[T | None]:
    """The first `head` and the last `tail` items, with one None in the place of the others."""
    if len(items) <= head + tail + 1:
        return list(items)
    return [*items[:head], None, *items[len(items) - tail :]]


def count(number: int, noun: str) -> str:
    """Such as "1 rank" or "1,024 ranks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float | complex, digits: int = 3) -> str:
    """A number to so many digits. An integer is given in full, since it is exact."""
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def typed(dtype: str, shape: Sequence[int]) -> str:
    """A tensor's type, such as "float32[8, 12]"."""
    return f"{dtype}{list(shape)}"


def numbers(values: Iterable[int], page: Page, room: float = math.inf, through: str = "-") -> str:
    """A set of ranks or layers, such as 0-3,8. Where that needs more than `room`, its middle is left out."""
    ordered = sorted(set(values))
    runs: list[range] = []
    for value in ordered:
        if runs and runs[-1].stop == value:
            runs[-1] = range(runs[-1].start, value + 1)
        else:
            runs.append(range(value, value + 1))
    parts = [f"{run[0]}{through}{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]

    text = ",".join(parts)
    if len(text) > room and len(parts) > 3:
        text = f"{parts[0]},{parts[1]},{page.ellipsis},{parts[-1]}"
    if len(text) > room and len(parts) > 1 and len(ordered) > 2:
        text = f"{ordered[0]}{page.ellipsis}{ordered[-1]}"
    return text
