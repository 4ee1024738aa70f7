"""A small training job under real DeepSpeed, and its state as DeepSpeed's own functions report it."""

import logging
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

MOMENTS = ("exp_avg", "exp_avg_sq")
PRECISIONS = {
    "float32": {},
    "bfloat16": {"bf16": {"enabled": True}},
    "float16": {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}},
}


class Net(nn.Module):
    """With a tie, a frozen layer, a buffer, and sizes that no rank count divides. Some ranks get none of `gain`."""

    def __init__(self, seed, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.hidden = nn.Linear(7, 7)
        self.dropout = nn.Dropout(dropout)
        self.gain = nn.Parameter(torch.rand(1) + 1)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(7))

    def forward(self, tokens):
        values = self.hidden(self.frozen(self.embed(tokens)).tanh()) * self.gain
        logits = self.head(self.dropout(values + self.shift.to(values.dtype)))
        return nn.functional.cross_entropy(logits.float(), tokens.roll(1))


def adamw(model):
    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    groups = [
        {"params": [param for name, param in trained if name.endswith("weight")], "weight_decay": 0.1},
        {"params": [param for name, param in trained if not name.endswith("weight")], "lr": 0.02},
    ]
    return torch.optim.AdamW(groups, lr=0.01)


def scheduler(optim):
    return torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)


def batch(step):
    """The same on all ranks, so that the mean gradient does not depend on their number."""
    return torch.randint(11, (12,), generator=torch.Generator().manual_seed(step))


def start():
    """Make DeepSpeed use the running gloo group."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile for a minute
    torch.compile = lambda model=None, **options: model or (lambda function: function)  # its imports take seconds
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True  # it asks for fast kernels
    deepspeed.runtime.bf16_optimizer.see_memory_usage = lambda *args, **options: None  # each collects garbage
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def engine_for(stage, precision="float32", *, seed=0, model=None, zero=None, make_optimizer=adamw, **config):
    import deepspeed

    if model is None:
        model = Net(seed)
    # Under ZeRO-3 the biases stay gathered, and the weights do not.
    zero = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 10} | (zero or {})
    config |= PRECISIONS[precision] | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    optim = make_optimizer(model) if make_optimizer else None
    schedule = scheduler if optim and "scheduler" not in config else None
    return deepspeed.initialize(model=model, optimizer=optim, lr_scheduler=schedule, config=config)[0]


def train(engine, steps):
    losses = []
    for _ in range(steps):
        loss = engine(batch(engine.global_steps))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def train_plain(model, optim, schedule, steps):
    losses = []
    for step in steps:
        loss = model(batch(step))
        loss.backward()
        optim.step()
        optim.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


def weights_of(engine):
    """What the model computes with."""
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: value.detach().clone() for name, value in engine.module.state_dict().items()}


def state_of(engine):
    """Under ZeRO: the whole masters and moments, by DeepSpeed's own accessors."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()  # a step links only its first group
    found = weights_of(engine)
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            found[name] = safe_get_full_fp32_param(param).detach().clone()
            for key in MOMENTS if engine.global_steps else ():
                found[f"{name}/{key}"] = safe_get_full_optimizer_state(param, key).clone()
    return found | {"head.weight": found["embed.weight"]}


def state_of_plain(model, optim):
    """The same of a torch optimizer and its model, sharded or not."""
    found = dict(model.state_dict())
    for name, param in model.named_parameters():
        found |= {f"{name}/{key}": value for key, value in optim.state.get(param, {}).items() if key in MOMENTS}
    return {name: getattr(value, "full_tensor", value.clone)() for name, value in found.items()}


def assert_same(found, expected):
    """Bit for bit, but for the dtype of frozen weights and buffers, which goes with the precision of training."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(found[name].float(), value.float()), name
