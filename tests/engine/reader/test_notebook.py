import shutil
from xml.etree import ElementTree

import numpy as np
from IPython.core.formatters import DisplayFormatter

import zckpt


def rows_of(value):
    """As a notebook gets them."""
    shown, _ = DisplayFormatter().format(value)
    assert shown.keys() == {"text/plain", "text/html"}
    assert shown["text/plain"] == repr(value)
    page = ElementTree.fromstring(shown["text/html"].encode())
    assert {element.tag for element in page.iter()} <= {
        "div",
        "p",
        "b",
        "br",
        "code",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    return [[cell.text for cell in row] for row in page.iterfind(".//tbody/tr")]


def test_a_checkpoint_and_a_lazy_array_show_as_tables_without_their_files(tmp_path):
    weight = np.zeros((500, 2), np.float32)
    zckpt.save(tmp_path / "c", {"model": {"w": weight, "head": weight}, "n": np.array(3)}, step=7)
    ckpt = zckpt.open(tmp_path / "c")
    shutil.rmtree(tmp_path / "c")
    assert rows_of(ckpt) == [
        ["model/w", "float32", "(500, 2)", "(500, 2)", "4 kB", None],
        ["model/head", "float32", "(500, 2)", "(500, 2)", "4 kB", "tied to model/w"],
        ["n", "int64", "()", "()", "8 B", None],
    ]
    assert "3 tensors, 4.01 kB, world_size=1, step=7" in ckpt._repr_html_()
    assert rows_of(ckpt["model/w"]) == rows_of(ckpt)[:1]


def test_names_and_paths_are_text_and_never_markup(tmp_path):
    names = ["<img src='x'>&amp;", "line\nbreak\x1b"]
    zckpt.save(tmp_path / "<i>", {name: np.zeros(1) for name in names})
    ckpt = zckpt.open(tmp_path / "<i>")
    assert [row[0] for row in rows_of(ckpt)] == [names[0], r"line\nbreak\x1b"]
    assert rows_of(ckpt[names[0]])[0][0] == names[0]


def test_many_long_names_give_a_table_of_bounded_size(tmp_path):
    zckpt.save(tmp_path / "c", {f"{'x' * 1000}{number}": np.zeros(1) for number in range(450)}, packed=True)
    ckpt = zckpt.open(tmp_path / "c")
    assert rows_of(ckpt)[-1][0].endswith("x199")
    assert "250 more" in ckpt._repr_html_()
    assert len(ckpt._repr_html_()) < 100_000
