"""The working tree against an earlier revision. Two versions cannot share a process, so each turn has new ranks."""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from benchmarks import workloads
from benchmarks.harness import Samples, Settings, in_turn, once, remove, run, table
from benchmarks.workloads import State

ROOT = Path(__file__).resolve().parent.parent
OURS = "working tree"
TITLES = {"save": "Durable save", "full": "Verified load, warm", "fast": "Fast load, warm"}
LOADS_PER_TURN = 2


def release(settings: Settings) -> str:
    """GPT-2 small with AdamW moments, against the git revision that --revision names."""
    samples = Samples()
    with tempfile.TemporaryDirectory() as folder:
        _build(settings.revision, Path(folder))
        trees = {settings.revision: Path(folder), OURS: ROOT}
        for round_ in range(settings.rounds):
            for name in in_turn(list(trees), round_):
                turn = run(2, _turn, trees[name], settings.folder / "checkpoint", round_ == 0)
                for operation, found in turn.rounds.items():
                    samples.rounds[f"{name}/{operation}"] += found
    rows = []
    for operation, title in TITLES.items():
        theirs, ours = f"{settings.revision}/{operation}", f"{OURS}/{operation}"
        rows.append([title, samples.spread(theirs), samples.spread(ours), samples.ratio(ours, theirs)])
    return table(["", f"{settings.revision}, s", "Working tree, s", "Ratio"], rows)


def _build(revision: str, folder: Path) -> None:
    """Unpack a revision, and compile its extension."""
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=folder, stdout=sys.stderr, check=True)
    if _is_compiled(folder) != _is_compiled(ROOT):
        raise SystemExit(f"Only one of {revision} and the working tree has the compiled SHA-256. Build both.")
    if _is_compiled(ROOT) and not any(ROOT.glob("zckpt/engine/chunks/native/_reader*.so")):
        raise SystemExit("The working tree's compiled modules are out of date. Install it again.")


def _is_compiled(tree: Path) -> bool:
    return any(tree.glob("zckpt/format/_sha256*.so"))


def _import_from(tree: Path) -> ModuleType:
    """Replace the zckpt that this rank was forked with."""
    for name in list(sys.modules):
        if name.partition(".")[0] == "zckpt":
            del sys.modules[name]
    sys.path.insert(0, str(tree))
    zckpt = importlib.import_module("zckpt")
    assert zckpt.__path__ == [str(tree / "zckpt")], f"zckpt came from {zckpt.__path__}, not from {tree}"
    return zckpt


def _turn(rank: int, tree: Path, path: Path, check: bool) -> Samples:
    zckpt = _import_from(tree)
    # A first save and load pay for imports and buffers.
    small = State(workloads.uniform(8, (2048, 1024)))
    zckpt.save(path, small.tensors)
    zckpt.load(path, small.tensors)
    once(lambda: remove(path))

    state, samples = State(workloads.gpt2()), Samples()
    samples.measure("save", lambda: zckpt.save(path, state.tensors))
    zckpt.load(path, state.tensors, verify="fast")  # fills the page cache, whatever the save left there
    for verify in ("full", "fast") * LOADS_PER_TURN:
        if check:
            state.clear()
        samples.measure(verify, lambda verify=verify: zckpt.load(path, state.tensors, verify=verify))
        if check:
            state.check()
    once(lambda: remove(path))
    return samples
