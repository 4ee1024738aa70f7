"""docs/tutorial.md, followed from top to bottom: its files are written, and its commands print what it shows."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import torch.distributed as dist

from tests.support.pages import ROOT, matches_quote
from tests.support.ranks import on_ranks

PAGE = (ROOT / "docs/tutorial.md").read_text()


def run_script(rank, folder, arguments):
    """What the script prints on this rank, after its warnings. The group is running already, and must outlive it."""
    dist.init_process_group = dist.destroy_process_group = lambda *args: None
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.argv = arguments
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", RuntimeWarning)
        runpy.run_path(arguments[0], run_name="__main__")
    shown = [f"RuntimeWarning: {warning.message}\n" for warning in given if warning.category is RuntimeWarning]
    return "".join(shown) + printed.getvalue()


def output_of(command, folder):
    """torchrun's place is taken by forked ranks, which start much faster and stay on loopback."""
    torchrun = re.fullmatch(r"torchrun --standalone --nproc-per-node (\d) (.*)", command)
    if torchrun:
        return on_ranks(int(torchrun[1]), run_script, folder, torchrun[2].split())[0]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(command, shell=True, cwd=folder, env=environment, text=True)


def test_each_command_prints_what_the_tutorial_shows(tmp_path):
    files = re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE, re.DOTALL)
    assert len(files) == PAGE.count("```python")
    for code, name in files:
        (tmp_path / name).write_text(code)

    commands = re.findall(r"^\$ ([^\n]*)\n(.*?)(?=^\$ |^```)", PAGE, re.DOTALL | re.MULTILINE)
    assert commands
    for command, shown in commands:
        output = output_of(command, tmp_path)
        assert matches_quote(output, shown), f"$ {command}\n{output}"
