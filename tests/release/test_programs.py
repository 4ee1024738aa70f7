"""The programs in the last release's docs and examples run, unchanged, on today's package."""

import json
import re
import shutil

import pytest

from tests.release.conftest import TORCHRUN
from tests.support.pages import code_of
from tests.support.torchrun import with_forked_ranks

DOCS = ["cli", "converting", "integrations", "long-runs", "reading", "resharding", "state", "storage"]
PAGES = ["README.md", *(f"docs/{name}.md" for name in DOCS)]
EXAMPLES = ["demo.py", "elastic.py", "flat_zero.py", "fsdp_tp.py", "train.py"]


def test_no_program_is_left_out(old_tree):
    pages = [old_tree / "README.md", *sorted(old_tree.glob("docs/*.md"))]
    assert [str(page.relative_to(old_tree)) for page in pages if code_of(page)] == PAGES
    assert sorted(file.name for file in old_tree.glob("examples/*.py")) == EXAMPLES


@pytest.mark.parametrize("page", PAGES)
def test_the_python_blocks_of_a_page_run(page, old_tree, today):
    shutil.copy(old_tree / "spec/reader.py", today.cwd)
    (today.cwd / "page.py").write_text(code_of(old_tree / page))
    today.python("page.py")


def test_the_demo_and_its_training_script_run(old_tree, today):
    demo = f"import runpy; runpy.run_path({str(old_tree / 'examples/demo.py')!r}, run_name='__main__')"
    output = today.python(*with_forked_ranks(demo), "--steps=3")
    start, saved, resumed, end = map(float, re.findall(r"loss (\d\.\d+)", output))
    assert start > saved == resumed > end
    assert "from 3 ranks at step 6" in output


def test_the_elastic_job_survives_its_kill(old_tree, today):
    example = [old_tree / "examples/elastic.py", "run"]
    output = today.python("-c", TORCHRUN, 2, "--max-restarts=1", *example, "--steps=20", "--kill-at=13")
    output += today.torchrun(3, *example, "--steps=30")
    assert re.findall(r"after step (\d+) on (\d) ranks", output) == [("0", "2"), ("10", "2"), ("20", "3")]


def test_flat_zero_goes_from_4_to_8_ranks(old_tree, today):
    today.torchrun(4, old_tree / "examples/flat_zero.py", "save")
    assert "Step 10 on 8 ranks" in today.torchrun(8, old_tree / "examples/flat_zero.py", "resume")


def test_fsdp_with_tensor_parallelism_resumes_on_another_mesh(old_tree, today):
    assert "the same bits" in today.torchrun(4, old_tree / "examples/fsdp_tp.py")


SMALL_RUN = """
import numpy as np, zckpt
with zckpt.CheckpointManager("run") as run:
    for step in (1, 2, 3):
        run.save(step, {"model": {"w": np.arange(24.0).reshape(6, 4) * step}, "lr": 1 / step}, metadata={"loss": step})
"""
FIRST, SECOND = "run/step_00000001", "run/step_00000002"
COMMANDS = [
    (f"info {FIRST}", 0),
    (f"info {FIRST} model/w --world-size 2", 0),
    ("ls run", 0),
    (f"verify {FIRST}", 0),
    (f"verify {FIRST} --quick", 0),
    (f"diff {FIRST} {FIRST}", 0),
    (f"diff {FIRST} {SECOND}", 1),
    (f"stats {FIRST}", 0),
    (f"reshard {FIRST} out --world-size 2 --axis 1 --rechunk", 0),
    (f"convert {FIRST} out --to hf --subtree model --dtype bfloat16", 0),
    (f"copy {FIRST} out", 0),
    ("prune run --keep 1 --keep-best loss --dry-run", 0),
]


def assert_includes(new, old):
    """Later releases may add keys to a command's JSON, and change nothing else."""
    if isinstance(old, dict):
        for key in old:
            assert_includes(new[key], old[key])
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_includes(new_item, old_item)
    else:
        assert new == old


def test_the_commands_keep_their_status_and_their_json(old, today):
    old.python("-c", SMALL_RUN)
    for command, status in COMMANDS:
        answers = []
        for package in (today, old):
            answers.append(json.loads(package.python("-m", "zckpt", *command.split(), "--json", status=status)))
            shutil.rmtree(package.cwd / "out", ignore_errors=True)
        assert_includes(*answers)
