"""The examples. The demo starts torchrun; the others run their `main` on forked ranks, which start much faster."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

import zckpt
from tests.support.ranks import on_ranks
from tests.support.torchrun import with_forked_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_main(ranks, name, *args):
    def job(rank):
        # The group is running already, and must outlive `main`.
        dist.init_process_group = dist.destroy_process_group = lambda *args: None
        os.environ.update(LOCAL_WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES="")
        return runpy.run_path(str(EXAMPLES / name))["main"](*args)

    return on_ranks(ranks, job)


def test_the_demo_saves_refuses_reshards_and_reads(tmp_path):
    (tmp_path / "checkpoints/demo/step_00000009").mkdir(parents=True)  # as if it had run before
    demo = with_forked_ranks(f"import runpy; runpy.run_path({str(EXAMPLES / 'demo.py')!r}, run_name='__main__')")
    command = [sys.executable, *demo, "--steps", "3"]
    result = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    assert "Traceback" not in result.stdout
    assert result.stdout.count("WorldSizeMismatchError") == 1
    start, saved, resumed, end = map(float, re.findall(r"loss (\d\.\d+)", result.stdout))
    assert start > saved == resumed > end
    assert "from 3 ranks at step 6" in result.stdout
    weight = zckpt.open(tmp_path / "checkpoints/demo/step_00000006")["model/embed.weight"]
    assert str(weight[ord("z"), :4]) in result.stdout
    assert sorted(os.listdir(tmp_path / "checkpoints/demo")) == ["step_00000003", "step_00000006"]


def test_the_training_script_resumes_bit_identically(tmp_path):
    for name, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        assert run_main(2, "train.py", [f"--directory={tmp_path / name}", f"--steps={steps}"]) == [0, 0]
    whole, parts = (zckpt.open(tmp_path / name / "step_00000004") for name in ("whole", "parts"))
    assert "optim/state/position/exp_avg" in whole
    assert all(whole[name][...].tobytes() == parts[name][...].tobytes() for name in whole)


def test_fsdp_with_tensor_parallelism_resumes_on_another_mesh(tmp_path):
    run_main(4, "fsdp_tp.py", tmp_path / "c")
    assert [region.shape for region in zckpt.open(tmp_path / "c").regions("model/2.weight")].count((3, 24)) == 2


def test_flat_zero_goes_from_4_to_8_ranks(tmp_path):
    run_main(4, "flat_zero.py", "save", tmp_path / "c")
    run_main(8, "flat_zero.py", "resume", tmp_path / "c")
    assert zckpt.open(tmp_path / "c")["optim/exp_avg/0.weight"].shape == (37, 13)
