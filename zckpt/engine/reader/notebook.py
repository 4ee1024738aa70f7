"""Tables in HTML, for notebooks. They come from the manifest alone, and their size is bounded whatever it holds."""

import html
import itertools
from collections.abc import Iterable, Mapping, Sequence

from zckpt.engine.reader.display import size
from zckpt.format.manifest import TensorInfo

_MOST_ROWS = 200
_LONGEST_CELL = 160
_COLUMNS = ("tensor", "dtype", "shape", "chunks", "size", "")


def tensor_table(title: str, facts: Sequence[str], tensors: Mapping[str, TensorInfo]) -> str:
    """A heading, and a row for each of the first tensors. A long table scrolls."""
    first_names: dict[str, str] = {}
    rows = []
    for name, info in itertools.islice(tensors.items(), _MOST_ROWS):
        first_name = first_names.setdefault(info.path, name)
        note = "" if first_name == name else f"tied to {first_name}"
        rows.append(_row("td", (name, info.dtype, str(info.shape), str(info.chunks), size(info.nbytes), note)))
    footer = ""
    if len(tensors) > _MOST_ROWS:
        footer = f"<p>{len(tensors) - _MOST_ROWS:,} more; <code>list(checkpoint)</code> gives every name.</p>"
    # Jupyter's MathJax would take the text between two dollar signs for a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><b>{_escaped(title)}</b><br/>{', '.join(map(_escaped, facts))}</p>"
        '<div style="max-height: 30em; overflow: auto">'
        f"<table><thead>{_row('th', _COLUMNS)}</thead><tbody>{''.join(rows)}</tbody></table>"
        f"</div>{footer}</div>"
    )


def _row(tag: str, cells: Iterable[str]) -> str:
    texts = [f'<{tag} style="text-align: left">{_escaped(cell)}</{tag}>' for cell in cells]
    return f"<tr>{''.join(texts)}</tr>"


def _escaped(text: str) -> str:
    """Text that is short, visible, and never markup."""
    if len(text) > _LONGEST_CELL:
        half = _LONGEST_CELL // 2
        text = f"{text[:half]}…{text[-half:]}"
    if not text.isprintable():
        text = repr(text)[1:-1]
    return html.escape(text)
