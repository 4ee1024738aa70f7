"""Use the zckpt that pip installed, with torch if that is installed too."""

import importlib.metadata
import importlib.resources
import importlib.util
import subprocess
import sys
import tempfile

import numpy

import zckpt

folder, weight = tempfile.mkdtemp(dir="."), numpy.arange(12, dtype="float32").reshape(4, 3)
state = {"w": weight}
has_torch = bool(importlib.util.find_spec("torch"))
if has_torch:
    import torch

    state["model"] = torch.nn.Linear(3, 2)
zckpt.save(f"{folder}/a", state, compression="zstd")
subprocess.run([f"{sys.prefix}/bin/zckpt", "reshard", f"{folder}/a", f"{folder}/b", "--world-size", "2"], check=True)
assert numpy.array_equal(zckpt.open(f"{folder}/b").read_rank(1)["w"], weight[2:])
if has_torch:
    model = torch.nn.Linear(3, 2)
    zckpt.load(f"{folder}/b", {"model": model}, reshard=True)
    assert torch.equal(model.weight, state["model"].weight)
assert zckpt.__file__.startswith(sys.prefix)
assert importlib.resources.files("zckpt").joinpath("py.typed").is_file()
is_compiled = any(file.name.endswith(".so") for file in importlib.metadata.files("zckpt"))
print(f"works: {has_torch=}, {is_compiled=}")
