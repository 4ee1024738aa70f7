"""Parameters that FSDP2 has offloaded lie on the CPU, though their mesh is of GPUs."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen


def test_new_optimizer_state_lies_where_its_offloaded_parameter_does(tmp_path):
    def run(rank):
        mesh = init_device_mesh("cpu", (2,))

        def build():
            weight = torch.nn.Parameter(distribute_tensor(torch.ones(5, 3), mesh, [Shard(0)]))
            return {"w": weight, "optim": torch.optim.SGD([weight])}

        first, second = build(), build()
        # Of another shape than the parameter, as a factored moment is.
        first["optim"].state[first["w"]]["rows"] = rows = distribute_tensor(torch.rand(5, 1), mesh, [Shard(0)])
        expected = frozen(rows)
        zckpt.save(tmp_path / "c", first)
        setattr(mesh, "device_type" if "device_type" in vars(mesh) else "_device_type", "cuda")
        zckpt.load(tmp_path / "c", second)
        loaded = second["optim"].state[second["w"]]["rows"]
        assert loaded.to_local().is_cpu
        assert frozen(loaded) == expected

    on_ranks(2, run)
