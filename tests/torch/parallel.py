"""One small model, trained under each of torch's kinds of parallelism."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullyShardedDataParallel,
    ShardingStrategy,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import zckpt
from tests.torch.exact import frozen

VOCABULARY, WIDTH, BATCH = 11, 8, 2
# On four ranks. Those that go with any number come first.
ANY_SIZE = ["fsdp2", "tp_uneven", "fsdp1", "fsdp1_orig", "zero", "pipeline"]
LAYOUTS = [*ANY_SIZE, "fsdp2_columns", "hsdp", "fsdp2_tp_uneven", "fsdp1_hybrid", "ddp", "pipeline_fsdp2"]


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(1))  # fewer rows than ranks
        self.before, self.after = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.after.weight = self.before.weight
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return self.after(x + self.gain * nn.functional.dropout(self.down(self.up(self.before(x)).relu()), 0.3))


class Model(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({name: Block(hidden) for name in "ab"})
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x):
        for layer in filter(None, [self.embed, *self.blocks.values(), self.head]):
            x = layer(x)
        return x


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def _fsdp2(model, mesh, **options):
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh, **options)


def _tensor_parallel(model, mesh):
    for block in model.blocks.values():
        parallelize_module(block, mesh, {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()})


def _columns(param):
    return Shard(1) if param.ndim == 2 and param.shape[1] % dist.get_world_size() == 0 else None


def _clean(name):
    return name.replace("_fsdp_wrapped_module.", "").removeprefix("module.")


class Job:
    """Everything that a training script has. `seed` decides the weights, the rates and the dropout."""

    def __init__(self, layout, seed):
        warnings.simplefilter("ignore")  # FSDP1 says much about its own future
        self.layout, self.seed, self.epoch, self._batches = layout, seed, 0, None
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.data_rank, self.data_size, self.previous, self.next = self.rank, self.size, None, None
        torch.manual_seed(seed)
        self.model = self._parallelize(Model(hidden=16 if layout == "tp" else 13))
        self.optim = self.new_optimizer()
        self.sched = torch.optim.lr_scheduler.MultiStepLR(self.optim, [1, 3], gamma=0.5)
        data = torch.randint(VOCABULARY, (3 * BATCH * self.data_size, 2), generator=torch.Generator().manual_seed(0))
        self.sampler = DistributedSampler(data, self.data_size, self.data_rank)
        self.loader = StatefulDataLoader(data, batch_size=BATCH, sampler=self.sampler)
        torch.manual_seed(1000 * seed + self.data_rank)

    def _parallelize(self, model):
        layout, size = self.layout, self.size
        if layout in ("fsdp2", "fsdp2_columns"):
            _fsdp2(model, mesh_of(size), shard_placement_fn=_columns if layout == "fsdp2_columns" else None)
        elif layout == "hsdp":
            _fsdp2(model, mesh_of(2, size // 2))
        elif layout in ("tp", "tp_uneven"):
            _tensor_parallel(model, mesh_of(size))
            self.data_rank, self.data_size = 0, 1
        elif layout == "fsdp2_tp_uneven":
            mesh = mesh_of(2, size // 2)
            _tensor_parallel(model, mesh["inner"])
            _fsdp2(model, mesh["outer"])
            self.data_rank, self.data_size = mesh["outer"].get_local_rank(), 2
        elif layout.startswith("fsdp1"):
            options = {"device_id": torch.device("cpu"), "use_orig_params": layout == "fsdp1_orig"}
            if layout == "fsdp1_hybrid":
                options |= {"device_mesh": mesh_of(2, size // 2), "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
            return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([Block]), **options)
        elif layout in ("ddp", "zero"):
            # Otherwise DDP rearranges its buckets after a process's first step, and then sums in another order.
            return DistributedDataParallel(model, find_unused_parameters=True)
        elif layout.startswith("pipeline"):
            return self._stage(model, mesh_of(2, size // 2))
        return model

    def _stage(self, model, mesh):
        self.data_rank, self.data_size = mesh["inner"].get_local_rank(), self.size // 2
        if mesh["outer"].get_local_rank() == 0:
            model.head, self.next = None, self.rank + self.data_size
            del model.blocks["b"]
        else:
            model.embed, self.previous = None, self.rank - self.data_size
            del model.blocks["a"]
        if self.layout == "pipeline":
            return DistributedDataParallel(model, process_group=mesh["inner"].get_group())
        _fsdp2(model, mesh["inner"])
        return model

    def new_optimizer(self):
        groups = {}
        for name, param in self.model.named_parameters():
            factor = 2 if "blocks.a" in name else 3 if "blocks.b" in name else 1
            groups.setdefault(factor, {"params": [], "lr": factor * (1 + self.seed) / 1000})["params"].append(param)
        if self.layout == "zero":
            return ZeroRedundancyOptimizer(list(groups.values()), torch.optim.AdamW)
        return torch.optim.AdamW(groups.values())

    def weights(self):
        return {"model": self.model, "optim": self.optim}

    def state(self):
        sched = zckpt.PerRank(self.sched) if self.layout.startswith("pipeline") else self.sched
        return self.weights() | {"sched": sched, "loader": self.loader, "rng": zckpt.RngState(), "epoch": self.epoch}

    def _batch(self):
        while True:
            if self._batches is None:
                self.sampler.set_epoch(self.epoch)
                self._batches = iter(self.loader)
            if (batch := next(self._batches, None)) is not None:
                return batch
            self.epoch, self._batches = self.epoch + 1, None

    def step(self):
        """One step, and what this rank computed in it."""
        inputs, labels = self._batch().unbind(1)
        if self.previous is not None:
            dist.recv(inputs := torch.empty(BATCH, WIDTH), self.previous)
            inputs.requires_grad_()
        self.optim.zero_grad()
        outputs = self.model(inputs)
        if self.next is None:
            nn.functional.cross_entropy(outputs, labels).backward()
        else:
            dist.send(outputs.detach(), self.next)
            dist.recv(gradient := torch.empty(BATCH, WIDTH), self.next)
            outputs.backward(gradient)
        if self.previous is not None:
            dist.send(inputs.grad, self.previous)
        self.optim.step()
        self.sched.step()
        return frozen(outputs)

    def truth(self):
        """Every weight, moment and rate in full, gathered by torch alone."""
        if self.layout.startswith("fsdp1"):
            return self._fsdp1_truth()
        own = self._own().items()
        found = {key: frozen(value.full_tensor() if isinstance(value, DTensor) else value) for key, value in own}
        if self.layout not in ("zero", "pipeline", "pipeline_fsdp2"):
            return found
        dist.all_gather_object(every := [None] * self.size, found)
        return functools.reduce(dict.__or__, every)

    def differences(self, truth):
        """Where this rank's share is not as in another job's truth. Quicker than gathering."""
        if self.layout.startswith("fsdp1"):
            found = self._fsdp1_truth()
            return [key for key in truth.keys() | found.keys() if truth.get(key) != found.get(key)]

        def is_true(key, value):
            if not isinstance(value, DTensor):
                return frozen(value) == truth[key]
            if self.layout == "fsdp2_tp_uneven" and torch.__version__ < "2.10":
                return frozen(value.full_tensor()) == truth[key]  # its `distribute_tensor` does not cut as FSDP2 does
            full = torch.frombuffer(bytearray(truth[key][2]), dtype=torch.float32).view(truth[key][1])
            share = distribute_tensor(full, value.device_mesh, value.placements, src_data_rank=None)
            return frozen(value) == frozen(share)

        return [key for key, value in self._own().items() if not is_true(key, value)]

    def _own(self):
        found = {_clean(name): tensor for name, tensor in self.model.state_dict().items()}
        local = self.optim.optim if self.layout == "zero" else self.optim
        rates = {param: group["lr"] for group in self.optim.param_groups for param in group["params"]}
        stepped = {param for group in local.param_groups for param in group["params"]}
        for name, param in self.model.named_parameters():
            found[_clean(name), "lr"] = rates[param]
            if param in stepped:
                found |= {(_clean(name), key): local.state[param][key] for key in ("step", "exp_avg", "exp_avg_sq")}
        return found

    def _fsdp1_truth(self):
        # "Offloading" from the CPU makes no copy, and leaves all moments as views of one reused buffer.
        config = FullOptimStateDictConfig(offload_to_cpu=False)
        with FullyShardedDataParallel.state_dict_type(self.model, StateDictType.FULL_STATE_DICT, None, config):
            found = {name: frozen(tensor) for name, tensor in self.model.state_dict().items()}
            optim = FullyShardedDataParallel.optim_state_dict(self.model, self.optim)
        found |= {(name, "lr"): frozen(group["lr"]) for group in optim["param_groups"] for name in group["params"]}
        return found | {
            (name, key): frozen(value) for name, own in optim["state"].items() for key, value in own.items()
        }
