"""Checkpoints pass between the last release and today's package, in both directions."""

import re
import runpy

import numpy as np
import pytest
import torch

from tests.release import job


@pytest.fixture(params=["old to today", "today to old"])
def writer_and_reader(request, old, today):
    return {"old to today": (old, today), "today to old": (today, old)}[request.param]


def assert_all_loaded(output):
    assert re.findall(r"^loaded (.*)", output, re.MULTILINE) == job.WAYS


def test_what_one_process_saves_loads_opens_and_verifies(writer_and_reader):
    writer, reader = writer_and_reader
    writer.python(job.__file__, "save", "saved")
    assert_all_loaded(reader.python(job.__file__, "load", "saved"))


def test_what_4_ranks_save_loads_on_4_and_on_3(writer_and_reader):
    writer, reader = writer_and_reader
    writer.torchrun(4, job.__file__, "save", "saved")
    assert_all_loaded(reader.torchrun(4, job.__file__, "load", "saved"))
    assert_all_loaded(reader.torchrun(3, job.__file__, "load", "saved"))


def test_the_one_file_reader_of_the_last_release_reads_todays_saves(old_tree, today):
    read = runpy.run_path(str(old_tree / "spec/reader.py"))["read"]
    today.torchrun(2, job.__file__, "save", "saved")
    expected = torch.load(today.cwd / "saved/expected.pt", weights_only=False)["tensors"]
    for way in job.WAYS:
        if "compression" in job.OPTIONS.get(way, {}):
            continue  # which that reader has never read
        for name, tensor in expected.items():
            found = read(today.cwd / "saved" / way, name)
            assert np.array_equal(found.astype("float64"), tensor.double().numpy()), (way, name)


NEWER_WRITERS = """
import numpy as np, zckpt
for directory, options in {"incremental": {"incremental": True}, "tier": {"local": "node", "local_copies": 1}}.items():
    with zckpt.CheckpointManager(directory, **options) as run:
        for step in (1, 3):
            run.save(step, {"frozen": np.arange(6.0), "w": np.full(4, float(step))})
"""


def test_the_last_release_reads_what_newer_features_write(old, today):
    today.python("-c", NEWER_WRITERS)
    today.python("-m", "zckpt", "gather", "node", "gathered")
    today.python("-m", "zckpt", "average", "averaged", "tier/step_00000001", "tier/step_00000003")
    expected = {"incremental/step_00000003": 3, "tier/step_00000003": 3, "gathered": 3, "averaged": 2}
    check = f"""
import zckpt
for path, w in {expected}.items():
    assert zckpt.verify(path).ok, path
    state = {{}}
    zckpt.load(path, state)
    assert (state["frozen"].tolist(), state["w"].tolist()) == ([0, 1, 2, 3, 4, 5], [w] * 4), path
assert zckpt.CheckpointManager("tier").restore({{}}) == 3
"""
    old.python("-c", check)
