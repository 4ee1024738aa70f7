import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "zckpt"
# A module may import from its own line and from the lines below it.
LAYERS = ["__main__", "cli", "__init__", "convert", "api", "torch", "engine", "storage plan", "format", "threads"]
LAYERS += ["errors moved version"]
LEVEL = {name: level for level, line in enumerate(LAYERS) for name in line.split()}
MODULES = sorted(PACKAGE.rglob("*.py"))


def layer(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path in MODULES:
        for name in imports(path):
            top, second, *_ = *name.split("."), ""
            target = second if second in LEVEL else "__init__"
            if top == "zckpt" and target != layer(path) and LEVEL[target] <= LEVEL[layer(path)]:
                wrong.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert wrong == []


@pytest.mark.parametrize(
    ("layers", "forbidden"),
    [
        (set(LEVEL) - {"torch", "convert"}, {"torch"}),
        (set(LEVEL) - {"convert"}, {"pickle"}),
        ({"format", "plan"}, {"os", "io", "shutil", "socket", "threading", "tempfile"}),
    ],
    ids=["torch stays at the edge", "only converters unpickle", "format and plan do no I/O"],
)
def test_layers_keep_to_their_libraries(layers, forbidden):
    found = [(path.name, name) for path in MODULES if layer(path) in layers for name in imports(path)]
    assert found
    assert [one for one in found if one[1].partition(".")[0] in forbidden] == []


def test_saving_and_reading_import_no_heavy_library(tmp_path):
    script = """
import sys, numpy, zckpt
zckpt.save("c", {"w": numpy.ones(3)})
assert zckpt.open("c")["w"][0] == 1
print(sorted({"torch", "zarr", "numcodecs", "obstore", "typer", "rich"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "[]"
