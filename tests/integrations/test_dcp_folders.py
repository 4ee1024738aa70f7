"""The DCP folders that real Megatron and Lightning write. Those of torchtitan are tested beside its manager."""

import argparse
import contextlib
import multiprocessing
import os
import sys

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import zckpt
from tests.support.ranks import alone, on_ranks


def save_with_megatron(rank, folder):
    """A GPT with tensor parallelism. Returns the tensors as Megatron reads them back, and this rank's own."""
    torch.cuda.synchronize = lambda: None
    torch.cuda.current_device = lambda: "cpu"
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing.mapping import ShardedObject
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnBackend

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    torch.manual_seed(0)
    options = {"use_cpu_initialization": True, "tensor_model_parallel_size": 2, "gated_linear_unit": True}
    config = TransformerConfig(num_layers=2, hidden_size=8, num_attention_heads=2, add_bias_linear=False, **options)
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=16, max_sequence_length=4)
    state = {
        "model": model.sharded_state_dict(),
        "iteration": 3,
        "args": argparse.Namespace(attention_backend=AttnBackend.auto),
        "rng_state": ShardedObject("rng_state", [{"numpy": np.random.get_state()}], (2,), (rank,)),
        "samples": ShardedObject("samples", {"seen": 10 + rank}, (2,), (rank,)),
    }
    try:
        dist_checkpointing.save(state, folder)
    finally:
        for helper in multiprocessing.active_children():  # Megatron's writer leaves one running
            helper.kill()
    loaded = dist_checkpointing.load_plain_tensors(folder)
    return {name: one.detach().numpy() for name, one in loaded.items() if torch.is_tensor(one)}, model.state_dict()


def read_without_megatron(folder, converted):
    sys.modules["megatron"] = None
    opened = zckpt.open(folder)
    zckpt.convert(folder, converted)
    layers = nn.ModuleList(nn.Linear(32, 8, bias=False) for _ in range(2))

    def unstack(saved):
        stacked = saved["decoder.layers.mlp.linear_fc2.weight"]
        return {f"model/{number}.weight": layer for number, layer in enumerate(stacked.unbind())}

    state = {"model": layers, "iteration": 0, "samples/shard_1_2": None}
    zckpt.load(folder, state, derive=unstack, include=["model/?.weight", "iteration", "samples*"])
    return [{name: one[name][...] for name in one} for one in (opened, zckpt.open(converted))], state


def test_megatrons_folder_is_read_without_trust_and_without_megatron(tmp_path):
    (folder := tmp_path / "iter_0000003").mkdir()
    (expected, first), (_, second) = on_ranks(2, save_with_megatron, str(folder))

    outcome = alone(read_without_megatron, folder, tmp_path / "converted")

    assert isinstance(outcome, tuple), outcome.trace
    sources, state = outcome
    assert len(expected) == 13
    for found in sources:
        np.testing.assert_equal(found, expected)
    for number, layer in enumerate(state["model"]):
        name = f"decoder.layers.{number}.mlp.linear_fc2.weight"
        assert torch.equal(layer.weight, torch.cat([first[name], second[name]], dim=1))
    assert (state["iteration"], state["samples/shard_1_2"]) == (3, [{"seen": 11}])


def new_net():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def weights_and_moments(net, optim):
    def whole(tensor):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).tolist()

    return {
        name: [whole(param), {key: whole(one) for key, one in optim.state[param].items()}]
        for name, param in net.named_parameters()
    }


def save_with_lightning(rank, folder):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1"}
    import lightning as L
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Model(L.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.net = new_net()

        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            optim = torch.optim.AdamW(self.parameters(), self.hparams.lr)
            return [optim], [torch.optim.lr_scheduler.StepLR(optim, 1, gamma=0.5)]

    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with contextlib.chdir(folder):
        trainer = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **quiet)
        torch.manual_seed(0)
        trainer.fit(model := Model(0.1), torch.utils.data.DataLoader(torch.randn(8, 5), batch_size=2))
    return trainer.checkpoint_callback.best_model_path, weights_and_moments(model.net, trainer.optimizers[0])


def test_lightnings_folder_loads_on_another_number_of_ranks(tmp_path):
    path, expected = on_ranks(2, save_with_lightning, tmp_path)[0]
    assert {".metadata", "meta.pt"} < set(os.listdir(path))

    def load(rank, wrap):
        model = nn.ModuleDict({"net": wrap(new_net())})
        optim = torch.optim.AdamW(model.parameters())
        sched = torch.optim.lr_scheduler.StepLR(optim, 100)
        state = {"state_dict": model, "optimizer_0": optim, "lr_schedulers": [sched], "global_step": 0}
        zckpt.load(path, state)
        assert (state["global_step"], sched.last_epoch, optim.param_groups[0]["lr"]) == (4, 2, 0.025)
        return weights_and_moments(model.net, optim)

    assert on_ranks(3, load, fully_shard) == [expected] * 3
    assert load(0, lambda net: net) == expected
    assert zckpt.open(path).state["hyper_parameters"] == {"lr": 0.1}
