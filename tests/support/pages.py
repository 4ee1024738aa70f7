"""The Python blocks of the docs."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(<!-- not run: [^\n]*-->\n+)?```python\n(.*?)```", re.DOTALL)


def code_of(page):
    return "\n".join(code for skipped, code in BLOCK.findall(page.read_text()) if not skipped)


def run_page(page, folder):
    """Run a page's blocks in order, as one script."""
    (folder / "page.py").write_text(f"import sys; sys.path.append({str(ROOT / 'spec')!r})\n{code_of(page)}")
    done = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def recipes(name):
    """What a page under docs/ defines."""
    defined = {}
    exec(code_of(ROOT / "docs" / name), defined)
    return defined


def matches_quote(text, quote):
    """Whether a page's quotation is true of `text`. Its lines may break anywhere, and `...` stands for anything."""
    parts = [re.escape(part.strip()) for part in " ".join(quote.split()).split("...")]
    return re.fullmatch(".*".join(parts), " ".join(text.split())) is not None
