"""torchtitan's own Trainer, on a small Llama and on the CPU. Import this only in a rank's process: it patches torch.

torchtitan 0.4 wants a GPU and torch 2.15. So the device's memory counters, the attention kernel (which gets dropout),
FSDP2's newer options and a few names that these tests never need are stand-ins. The loop, the model, FSDP2, the
optimizers, the schedulers, the EMA and the loader are real.
"""

# ruff: noqa: E402

import dataclasses
import hashlib
import os
import signal
import sys
import time
import warnings
from unittest import mock

import numpy as np
import torch
import torch.distributed.pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(torch.distributed.pipelining).setdefault(name, mock.MagicMock)
vars(torch.distributed).setdefault("set_timeout", mock.MagicMock())
sys.modules["renderers"] = sys.modules["renderers.configs"] = mock.MagicMock()

from torchtitan.tools import utils

utils.device_type = "cpu"
utils.device_module = mock.MagicMock()
utils.device_module.get_device_name.return_value = "CPU"
utils.device_module.get_device_properties.return_value.total_memory = 1
utils.device_module.memory_stats.return_value = {}
utils.device_module.current_device.return_value = 0
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan.components import checkpointer as stock
from torchtitan.components.data.dataset import SingleDatasetConfig, TextSequence
from torchtitan.components.data.loader import GrainDataLoader
from torchtitan.components.data.packing import ConcatThenSplitPackingConfig
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import EMA, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.optim.optimizer import AdamW
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.configs import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import fsdp
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.llama3.flavors import build_model_config
from torchtitan.trainer import Trainer

from zckpt.integrations.torchtitan import CheckpointManager
from zckpt.storage.local.commit import LocalAttempt


def _attend(self, q_THK, k_THK, v_THV, **_):
    heads_first = [one.transpose(0, 1) for one in (q_THK, k_THK, v_THV)]
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, dropout_p=0.1).transpose(0, 1)


def _shard(module, mesh, shard_placement_fn=None, **_):
    return fully_shard(module, mesh=mesh["dp_shard"], shard_placement_fn=shard_placement_fn)


VarlenInnerAttention.forward = _attend
fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **options: MixedPrecisionPolicy(**options)
fsdp.fully_shard = _shard
fsdp.disable_fsdp_gradient_division = lambda model: None  # gloo cannot scale a sum


class NoTokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    encode = decode = get_vocab_size = None


class Documents:
    def build(self):
        random = np.random.default_rng(0)
        texts = [random.integers(2048, size=random.integers(5, 15)) for _ in range(200)]
        return [TextSequence(input_ids=text[:-1], labels=text[1:]) for text in texts]


def build(folder, checkpointer, steps, seed=1):
    parallelism = ParallelismConfig()
    model = build_model_config("debugmodel", seq_len=16, parallelism=parallelism)
    model.layers = model.layers[:1]
    model.local_compile_regions = type(model.local_compile_regions)()
    optimizers = [AdamW.Config(pattern="norm", lr=1e-2, weight_decay=0.0), AdamW.Config(pattern=".*")]
    return Trainer.Config(
        model=model,
        dump_folder=str(folder),
        hf_assets_path=str(folder),
        tokenizer=NoTokenizer.Config(),
        loss=CrossEntropyLoss.Config(global_vocab_size=2048),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=optimizers),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2, decay_ratio=0.8),
            ema=EMA.Config(decays=[0.9]),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=32,
            max_context_length=16,
            steps=steps,
            disable_cuda_graphs=True,
            mixed_precision_param="float32",
        ),
        dataloader=GrainDataLoader.Config(
            dataset=ConcatThenSplitPackingConfig(dataset=SingleDatasetConfig(source=Documents())), max_num_documents=32
        ),
        debug=DebugConfig(seed=seed),
        parallelism=parallelism,
        activation_remat=None,
        checkpointer=checkpointer,
    ).build()


def _plain(value):
    if not torch.is_tensor(value):
        return repr(value)
    whole = value.full_tensor() if hasattr(value, "full_tensor") else value
    return hashlib.sha256(whole.detach().numpy().tobytes()).hexdigest()


def snapshot(engine):
    """Each state of the job, with digests for its tensors."""
    states = {key: value for key, value in engine.checkpointer.states.items() if key != "rng"}
    return {key: {name: _plain(one) for name, one in value.state_dict().items()} for key, value in states.items()}


def _kill_all_ranks_before_commit(step):
    ranks = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(ranks, os.getpid())
    commit = LocalAttempt.commit

    def commit_or_kill(attempt, manifest):
        if f"step-{step}" in attempt.ticket:
            for pid in reversed(ranks):  # this one, rank 0, goes last
                os.kill(pid, signal.SIGKILL)
        commit(attempt, manifest)

    LocalAttempt.commit = commit_or_kill


def run(rank, folder, *, through_dcp=False, steps=7, seed=1, kill_at=None, trains=True, frozen=(), **options):
    """Train. Returns the state after the load and after each step, by step; and the warnings."""
    if "nodes" in options:  # the name of each rank's local folder
        options["local"] = str(folder / options.pop("nodes")[rank])
    stop_after = options.pop("stop_after", steps)
    manager = stock.CheckpointManager if through_dcp else CheckpointManager
    trainer = build(folder, manager.Config(**{"interval": 2, **options}), steps, seed)
    engine, states = trainer.engine, {}
    for name in frozen:
        engine.model_parts[0].get_submodule(name).requires_grad_(False)

    def then_note(method):
        def noting(**arguments):
            method(**arguments)
            states[engine.num_completed_steps] = snapshot(engine)

        return noting

    engine.load_checkpoint = then_note(engine.load_checkpoint)
    engine.save_checkpoint = then_note(engine.save_checkpoint)
    trainer.should_continue_training = lambda: engine.num_completed_steps < stop_after
    if kill_at:
        _kill_all_ranks_before_commit(kill_at)
    with (
        mock.patch("torchtitan.trainer.time", wraps=time, sleep=mock.Mock()),
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always", RuntimeWarning)
        if trains:
            trainer.train()
        else:
            engine.load_checkpoint()
    trainer.close()
    return states, [str(one.message) for one in seen if one.category is RuntimeWarning]


def run_stages(rank, folder, stages):
    """The manager alone, with the layers of a pipeline. Resumes, or saves one step. Returns this rank's state."""
    parts = [torch.nn.ModuleDict({f"layer{number}": torch.nn.Linear(2, 2)}) for number in stages[rank]]
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")]).build(model_parts=parts)
    manager = CheckpointManager.Config(interval=1).build(
        model_parts=parts,
        optimizers=optimizers,
        lr_schedulers=LRSchedulersContainer.Config(warmup_steps=2).build(optimizers=optimizers, training_steps=9),
        ema=None,
        extra_states={},
        sd_adapter=None,
        base_folder=str(folder),
    )
    if not manager.load():
        sum(param.square().sum() for part in parts for param in part.parameters()).backward()
        optimizers.step()
        manager.save(1)
    manager.close()
    state = manager.states["model"].state_dict() | optimizers.state_dict()
    return {name: _plain(value) for name, value in state.items()}


def run_without(rank, folder, hook):
    delattr(stock.BaseCheckpointManager, hook)
    run(rank, folder)
