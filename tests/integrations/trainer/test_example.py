"""The example, with the real SmolLM2-135M."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import transformers

import zckpt
from tests.integrations.trainer.runs import announce_ranks
from tests.support.ranks import on_ranks

EXAMPLE = Path(__file__).parents[3] / "examples" / "fine_tune.py"


def run_example(rank, *argv):
    announce_ranks()
    runpy.run_path(str(EXAMPLE))["main"](list(argv))


def test_smollm2_is_tuned_on_two_ranks_resumed_on_one_and_exported(tmp_path):
    try:
        on_ranks(2, run_example, str(tmp_path), "--steps=1", timeout=280, group_timeout=280)
        on_ranks(1, run_example, str(tmp_path), "--steps=2", "--resume", backend=None)
        log = json.loads((tmp_path / "checkpoint-2" / "trainer_state.json").read_text())["log_history"]
        assert log[1]["loss"] < log[0]["loss"] - 0.3
        saved = zckpt.open(tmp_path / "checkpoint-2" / "zckpt")
        assert saved["optim/state/model.norm.weight/step"][...] == 2
        for name, tensor in transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").state_dict().items():
            assert np.array_equal(tensor.numpy(), saved[f"model/{name}"][...])
    finally:
        shutil.rmtree(tmp_path)  # 4 GB
