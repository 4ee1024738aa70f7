"""How long a checkpoint pauses transformers' Trainer: its own, and zckpt's."""

import gc
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import Samples, Settings, barrier, once, remove, run, table
from zckpt.engine.save.background import wait_until_idle

SETUPS = {"One process": (1, False), "DDP on 2 ranks": (2, False), "FSDP2 on 2 ranks": (2, True)}
#: GPT-2 small.
MODEL = {"n_layer": 12, "n_embd": 768, "vocab_size": 50257}


def _arguments(folder: Path, steps: int, fsdp: bool) -> Any:
    import accelerate
    import transformers

    if dist.get_world_size() > 1:
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    args = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        save_steps=1,
        per_device_train_batch_size=1,
        fsdp=fsdp or None,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    if fsdp:  # Accelerate offers FSDP only where it sees accelerators
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    return args


def _train(name: str, kind: Any, samples: Samples, settings: Settings, fsdp: bool) -> None:
    """Real steps, each with a checkpoint. The disk is idle when a save begins, as with any usual interval."""
    import transformers

    folder, steps = settings.folder / name, settings.rounds + 2

    class Timed(kind):
        def _save_checkpoint(self, model: torch.nn.Module, trial: None) -> None:
            step, save = self.state.global_step, super()._save_checkpoint
            if step == steps:  # training is over, and both wait for the whole save
                return
            samples.measure(f"{name}, first" if step == 1 else name, lambda: save(model, trial))
            wait_until_idle()
            once(lambda: remove(folder / f"checkpoint-{step}"))

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**MODEL))
    data = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 100
    timed = Timed(model=model, args=_arguments(folder, steps, fsdp), train_dataset=data)
    timed.remove_callback(transformers.PrinterCallback)
    timed.train()
    barrier()


def _pauses(rank: int, settings: Settings, fsdp: bool) -> Samples:
    import transformers

    from zckpt.integrations.transformers import Trainer

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    samples = Samples()
    for name, kind in {"Trainer": transformers.Trainer, "zckpt": Trainer}.items():
        _train(name, kind, samples, settings, fsdp)
        gc.collect()
    return samples


def trainer(settings: Settings) -> str:
    """The pause of transformers' Trainer for a checkpoint of GPT-2 small with AdamW. Trainer's own is not synced."""
    rows = []
    for setup, (ranks, fsdp) in SETUPS.items():
        samples = run(ranks, _pauses, settings, fsdp)
        pauses = [samples.spread("Trainer"), samples.spread("zckpt"), samples.ratio("zckpt", "Trainer")]
        rows.append([setup, *pauses, samples.ratio("zckpt, first", "Trainer, first")])
    return table(["", "Trainer's own, s", "zckpt, s", "x Trainer", "x Trainer, first save"], rows)
