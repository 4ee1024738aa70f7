import ast
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "zckpt"
# A layer may import only from the layers after it. Those in one string may not import each other.
LAYERS = ["__main__", "cli", "integrations", "__init__", "api", "convert", "runtime", "torch", "engine", "storage plan"]
LAYERS += ["format", "threads", "errors moved version"]
# The same inside a layer.
ROOMS = {
    "cli": ["__init__", "process", "commands", "checks doctor runs writes", "info", "names sources terminal values"],
    "convert": ["__init__", "pipeline sources", "saved", "formats", "request state", "files"],
    "torch": ["__init__", "adapters checkup", "runtime", "state", "tensors", "ranks", "internals"],
    "engine": ["__init__", "run", "tier", "tools", "save", "load", "derive reader", "chunks", "saved", "state"],
    "storage": ["__init__", "readonly", "local remote", "base descriptors"],
}
ROOMS["cli"] += ["signals text"]
ROOMS["engine"] += ["ranks", "results progress"]
DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
MODULES = sorted(PACKAGE.rglob("*.py"))
BY_NAME = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path for path in MODULES
}


def levels(lines):
    return {name: level for level, line in enumerate(lines) for name in line.split()}


LEVEL = levels(LAYERS)


def layer(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def room(path):
    return path.relative_to(PACKAGE).parts[1].removesuffix(".py")


@functools.cache
def syntax(path):
    return ast.parse(path.read_text())


def imports(path):
    """The dotted names that a file imports anywhere: also inside functions, and under TYPE_CHECKING."""
    for node in ast.walk(syntax(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@functools.cache
def imported_files(path):
    """The package's own Python files that a file imports."""
    found = (BY_NAME.get(name) or BY_NAME.get(name.rpartition(".")[0]) for name in imports(path))
    return set(filter(None, found))


def upward_imports(files, part_of, level):
    """The imports among these files that go to another part which is not below their own."""
    return [
        f"{path.relative_to(PACKAGE)} imports {target.relative_to(PACKAGE)}"
        for path in files
        for target in imported_files(path) & set(files)
        if part_of(target) != part_of(path) and level[part_of(target)] <= level[part_of(path)]
    ]


def test_imports_point_down_the_layers():
    assert {layer(path) for path in MODULES} == set(LEVEL)
    assert upward_imports(MODULES, layer, LEVEL) == []


@pytest.mark.parametrize("name", ROOMS)
def test_imports_point_down_the_rooms_of_a_layer(name):
    files = [path for path in MODULES if layer(path) == name]
    level = levels(ROOMS[name])
    assert {room(path) for path in files} == set(level)
    assert upward_imports(files, room, level) == []


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({path: imported_files(path) for path in MODULES}).prepare()  # or CycleError


def test_public_named_classes_and_functions_have_docstrings():
    bare = []
    for path in MODULES:
        # Of overloads, only the last definition counts.
        defined = {node.name: node for node in syntax(path).body if isinstance(node, DEFINITIONS)}
        for name, node in defined.items():
            if not name.startswith("_") and not ast.get_docstring(node):
                bare.append(f"{path.relative_to(PACKAGE)}: {name}")
    assert not bare, "\n".join(bare)


@pytest.mark.parametrize(
    ("layers", "forbidden"),
    [
        (set(LEVEL) - {"torch", "convert", "integrations"}, {"torch"}),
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
