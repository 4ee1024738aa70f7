"""The states that the benchmarks save."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import zckpt
from zckpt.plan.resplit import even_cuts

Shapes = Mapping[str, tuple[int, ...]]


def gpt2() -> Shapes:
    """GPT-2 small with AdamW's two moments: 444 tensors, 1.49 GB in float32."""
    width = 768
    params = {"wte.weight": (50257, width), "wpe.weight": (1024, width), "ln_f.weight": (width,), "ln_f.bias": (width,)}
    layers = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for block in range(12):
        params |= {f"h.{block}.{norm}.{kind}": (width,) for norm in ("ln_1", "ln_2") for kind in ("weight", "bias")}
        for layer, (inputs, outputs) in layers.items():
            params[f"h.{block}.{layer}.weight"] = (inputs * width, outputs * width)
            params[f"h.{block}.{layer}.bias"] = (outputs * width,)
    return {f"{kind}.{name}": shape for kind in ("model", "exp_avg", "exp_avg_sq") for name, shape in params.items()}


def uniform(count: int, shape: tuple[int, ...]) -> Shapes:
    return {f"tensor.{number}": shape for number in range(count)}


def llama_70b() -> Shapes:
    """The parameters alone."""
    width, hidden, keys, words = 8192, 28672, 1024, 128256
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    params = {f"model.layers.{number}.{name}.weight": shape for number in range(80) for name, shape in layer.items()}
    ends = {"model.embed_tokens": (words, width), "model.norm": (width,), "lm_head": (words, width)}
    return params | {f"{name}.weight": shape for name, shape in ends.items()}


def nbytes(shapes: Shapes) -> int:
    return 4 * sum(map(math.prod, shapes.values()))


class State:
    """DTensors split along `axis`, or replicated for None. Each value depends on its name and place alone."""

    def __init__(self, shapes: Shapes, axis: int | None = 0) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        mesh = init_device_mesh("cpu", (size,))
        self.shapes = shapes
        self.tensors: dict[str, Any] = {}
        self.locals: dict[str, torch.Tensor] = {}
        self.offsets: dict[str, list[int]] = {}
        for name, shape in shapes.items():
            local, offset, placement = list(shape), [0] * len(shape), Replicate()
            if axis is not None:
                own = min(axis, len(shape) - 1)
                cuts, placement = even_cuts(shape[own], size), Shard(own)
                local[own], offset[own] = cuts[rank], sum(cuts[:rank])
            self.locals[name], self.offsets[name] = torch.empty(local), offset
            stride = torch.empty(shape, device="meta").stride()
            self.tensors[name] = DTensor.from_local(self.locals[name], mesh, [placement], shape=shape, stride=stride)
        self.fill()

    def _factors(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """A column and a row, whose product is this rank's piece."""
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        sides = [
            torch.randn(size, generator=generator)[start : start + length]
            for size, start, length in zip(self.shapes[name], self.offsets[name], self.locals[name].shape, strict=True)
        ]
        return (sides[0][:, None], sides[1]) if len(sides) == 2 else (sides[0], torch.ones(()))

    def fill(self) -> None:
        for name, local in self.locals.items():
            torch.mul(*self._factors(name), out=local)

    def clear(self) -> None:
        for local in self.locals.values():
            local.zero_()

    def check(self) -> None:
        for name, local in self.locals.items():
            column, row = self._factors(name)
            for got, part in zip(local.split(4096), column.split(4096), strict=True):
                assert torch.equal(got, part * row), f"{name} was loaded wrongly"


def flat_zero(shapes: Shapes) -> dict[str, zckpt.FlatShard]:
    """Parameters and each moment as one flat buffer, cut evenly over the ranks without regard to tensors."""
    rank, size = dist.get_rank(), dist.get_world_size()
    state = {}
    for kind in dict.fromkeys(name.partition(".")[0] for name in shapes):
        own = {name: shape for name, shape in shapes.items() if name.partition(".")[0] == kind}
        total = sum(map(math.prod, own.values()))
        low, high = total * rank // size, total * (rank + 1) // size
        buffer, at = torch.randn(high - low), 0
        for name, shape in own.items():
            start, stop = max(at, low), min(at + math.prod(shape), high)
            if start < stop:
                state[name] = zckpt.FlatShard(buffer[start - low : stop - low], shape=shape, start=start - at)
            at += math.prod(shape)
    return state
