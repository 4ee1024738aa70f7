"""What each golden checkpoint holds, described whole and without zckpt, so that expectations owe nothing to it."""

import argparse
import collections
import datetime
import decimal
import enum
import math
import pathlib
import random
import struct
import types
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

CORE_DTYPES = ["bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))]
CORE_DTYPES += ["float16", "float32", "float64", "complex64", "complex128"]
ML_DTYPES = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
RNG_SEED = 7
s = np.s_


@dataclass
class Split:
    """A tensor, with each rank's boxes of it; with `flat`, each rank's slices of its elements."""

    whole: np.ndarray
    by_rank: list[list]
    flat: bool = False


@dataclass
class Each:
    """A value for each rank, or ABSENT."""

    values: list


#: In place of the value of a rank whose state lacks the key.
ABSENT = ...


@dataclass
class Differing:
    """A buffer under one name, with each rank's value of it."""

    arrays: list


@dataclass
class Custom:
    """An object of an application's own type."""

    type: str
    value: object


class GlobalGenerators:
    """Stands for the global random generators, just after `seed_generators`."""


@dataclass
class Case:
    world_size: int
    state: Callable[[], dict]
    options: dict = field(default_factory=dict)
    block_size: int | None = None
    #: What the ranks save, where that is not `state` itself.
    live: Callable[[], dict] | None = None
    #: For a checkpoint that is resharded afterwards: the state as its new ranks own it, and their number.
    reshard: tuple[Callable[[], dict], int] | None = None
    overwrites_object_store: bool = False
    newer_minor: bool = False
    #: The format version of the package that wrote it. No other may write it again.
    version: str = "1.0"
    #: Libraries that `live` imports, besides torch.
    libraries: tuple[str, ...] = ()


def ramp(*shape, dtype="float32", start=1):
    return np.arange(start, start + math.prod(shape)).reshape(shape).astype(dtype)


def rows(array, *stops):
    return Split(array, [[s[start:stop]] for start, stop in zip((0, *stops), stops, strict=False)])


def example():
    return {"model": {"w": rows(ramp(5, 3, dtype="int16"), 3, 5)}, "lr": 0.001, "cursor": Each([40, 41])}


def mixed():
    blocks = [[s[:2, :3]], [s[:2, 3:]], [s[2:, :3]], [s[2:, 3:]]]
    return {
        "rows": rows(ramp(7, 2), 2, 4, 6, 7),
        "few_rows": rows(ramp(2, 3, dtype="int8"), 1, 2, 2, 2),
        "grid": Split(ramp(3, 5, dtype="float64"), blocks),
        "columns": Split(ramp(2, 3, 2, dtype="uint16"), [[s[:, :2]], [s[:, 2:]]] * 2),
        "backwards": Split(ramp(4, dtype="int64"), [[s[3:]], [s[2:3]], [s[1:2]], [s[:1]]]),
        "listed": [np.zeros(3, "float32"), np.array(2.5), np.zeros((0, 3), "int32")],
    }


def compressible():
    noise = np.frombuffer(random.Random(0).randbytes(24), "uint8")
    return {"smooth": rows(ramp(9, 32, dtype="int32") // 8, 5, 9), "noise": noise}


def irregular():
    pinwheel = [[s[:2, :3], s[2:3, 2:3]], [s[:3, 3:], s[3:, 2:]], [s[2:, :2], s[2:3, 2:3]]]
    return {"pinwheel": Split(ramp(5, 5, dtype="int16"), pinwheel), "uneven": rows(ramp(10, 2), 4, 7, 10)}


def flat():
    return {
        "matrix": Split(ramp(4, 5), [[s[:7]], [s[7:13]], [s[13:]]], flat=True),
        "vector": Split(ramp(9, dtype="int16"), [[s[:2], s[6:]], [s[2:6]], [s[2:6]]], flat=True),
    }


def per_rank():
    buffers = [{"seen": ramp(rank + 1, dtype="int32", start=10 * rank), "at": (rank, 0.5)} for rank in range(3)]
    return {"loader": Each(buffers), "nested": {"host": Each(["a", None, "c"])}}


def before_reshard():
    return {"w": rows(ramp(7, 2), 3, 6, 7), "bias": ramp(2), "cursor": Each([5, 6, 7])}


def after_reshard():
    return before_reshard() | {"w": rows(ramp(7, 2), 4, 7)}


def tied():
    weight = rows(ramp(4, 2), 2, 4)
    return {"embed": {"weight": weight}, "head": {"weight": weight}}


def names():
    keys = ["", ".", "..", "a/b", "__x", "zarr.json", "Twin", "twin", "-41", "nul", "é 日\U0001f600", "$", '%"\\\n']
    state = {key: ramp(1, dtype="uint8", start=at) for at, key in enumerate([*keys, "\uffff", "x" * 121, 7, (1, "t")])}
    deep = ramp(1, dtype="uint8", start=99)
    for _ in range(5):
        deep = {"d" * 120: deep}
    return state | deep


def dtypes():
    state = {"bool": np.array([True, False, True])}
    for dtype in [*map(np.dtype, CORE_DTYPES[1:]), *(np.dtype(getattr(ml_dtypes, name)) for name in ML_DTYPES)]:
        # One, all bits set (a NaN with a payload, for most floats), and bytes that show their order.
        size = dtype.itemsize
        data = np.ones(1, dtype).tobytes() + b"\xff" * size + bytes(range(0x31, 0x31 + size))
        state[dtype.name] = np.frombuffer(data, dtype)
    return state


def float4():
    every_pair = np.arange(256, dtype="uint8").reshape(16, 16).view([("float4_e2m1fn_x2", "u1")])
    return {"pairs": rows(every_pair, 9, 16), "scale": ramp(16, dtype="uint8")}


def values():
    import torch

    versioned = collections.OrderedDict(b=1, a=2)
    versioned._metadata = {"": {"version": 1}}
    (payload_nan,) = struct.unpack(">d", bytes.fromhex("fff8000000000abc"))
    factories = (None, dict, list, set, int, float, str)
    return {
        "plain": [None, True, False, "", "é\u0000\r\n\ufffe\U0001f600", [], {}, {"2": 0, "1": 0, "b": 0, "a": 0}],
        "ints": [0, 1, -1, 2**53 - 1, -(2**53) + 1, 2**53, -(2**127)],
        "floats": [0.0, 1.0, 0.1, 1e16, 5e-324, 1.7976931348623157e308, -0.0, math.inf, -math.inf, math.nan],
        "payload_nan": payload_nan,
        "complex": [1 + 2j, complex(math.inf, -0.0)],
        "text": [b"", b"\x00\xfb\xff", bytearray(b"ab"), "lone \udc80"],
        "collections": [(), (1, (2.0,)), {3, "x", (1, 2)}, frozenset({None})],
        "keys": {1: "int", 2.5: "float", None: "null", False: "bool", (1, "a"): "tuple", b"k": "bytes"},
        "dollar": {"$": "tensor", "name": "not one"},
        "ordered": [collections.OrderedDict(z=1), versioned],
        "counter": collections.Counter({30: 1, 10: 2}),
        "default": [collections.defaultdict(factory, k=1) for factory in factories],
        "scalars": [np.bool_(True), np.int8(-2), np.float64(0.1), np.complex64(1j), ml_dtypes.bfloat16(1.5)],
        "numpy": [np.dtype("float16"), np.str_("s")],
        "paths": [pathlib.Path("/data/x"), pathlib.PurePosixPath("a/b")],
        "namespaces": [argparse.Namespace(lr=0.1), types.SimpleNamespace(on=True)],
        "ranges": [range(1, 10, 2), slice(None, 5), collections.deque([1, 2], 3), collections.deque()],
        "decimal": decimal.Decimal("1.10"),
        "times": [
            datetime.date(2020, 2, 29),
            datetime.datetime(2020, 2, 29, 1, 2, 3, 4, datetime.UTC),
            datetime.timedelta(days=-1, seconds=2, microseconds=3),
        ],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), type(torch.__version__)("2.1.0")],
        "custom": Custom("myproject.Config", {"depth": 3, "table": ramp(2)}),
    }


def blocks():
    return {"uneven": rows(ramp(9, 5), 5, 9), "exact": ramp(4, dtype="complex128")}


def small():
    return {"w": rows(ramp(4, 2), 2, 4), "betas": (0.9, 0.99), "cursor": Each([1, 2])}


def training_objects(seed=0, steps=2):
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optim = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        optim.zero_grad()
        model(torch.randn(4, 3)).pow(3).sum().backward()
        optim.step()
    return {"model": model, "optim": optim}


def training(objects=None):
    """The module and its optimizer as torch reports them, arranged as state.md says."""
    model, optim = (objects or training_objects()).values()
    weights = model.state_dict()
    weights.update({key: tensor.numpy() for key, tensor in weights.items()})
    named = dict(model.named_parameters())
    state = {name: {key: one.numpy() for key, one in optim.state[param].items()} for name, param in named.items()}
    options = {key: value for key, value in optim.param_groups[0].items() if key != "params"}
    return {"model": weights, "optim": {"state": state, "param_groups": [options | {"params": list(named)}]}}


def orders():
    """The elements are the same ramps in every order, so a reader that takes `order` for the chunks' gets others."""
    channels_last = ramp(2, 3, 2, 2).transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    return {"fortran": np.asfortranarray(ramp(2, 3, dtype="int16")), "channels_last": channels_last, "c": ramp(2, 3)}


def placements():
    return {
        "grid": Split(ramp(4, 2), [[s[:2, :1]], [s[:2, 1:]], [s[2:, :1]], [s[2:, 1:]]]),
        "columns": Split(ramp(1, 4), [[s[:, :2]], [s[:, 2:]]] * 2),
        "replicated": ramp(2),
        "plain": ramp(3),
    }


def placed_tensors():
    import torch
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2, 2))
    return {
        "grid": distribute_tensor(torch.from_numpy(ramp(4, 2)), mesh, [Shard(0), Shard(1)]),
        "columns": distribute_tensor(torch.from_numpy(ramp(1, 4)), mesh, [Replicate(), Shard(1)]),
        "replicated": distribute_tensor(torch.from_numpy(ramp(2)), mesh, [Replicate(), Replicate()]),
        "plain": torch.from_numpy(ramp(3)),
    }


def rank_copies():
    """Ranks 0 and 2 agree, and rank 3 has another shape."""
    buffers = collections.OrderedDict(scale=Differing([ramp(2), ramp(2, start=5), ramp(2), ramp(3)]), same=ramp(1))
    buffers._metadata = collections.OrderedDict({"": {"version": 1}})
    return {"model": buffers}


def module_with_rank_copies():
    import torch

    module, buffers = torch.nn.Module(), rank_copies()["model"]
    module.register_buffer("scale", torch.from_numpy(buffers["scale"].arrays[torch.distributed.get_rank()]))
    module.register_buffer("same", torch.from_numpy(buffers["same"]))
    return {"model": module}


def runs():
    """Each rank has two chunks and two cells in a row, so the rank lists have runs with `count` and `repeat` of 2."""
    corners = [[s[row : row + 1, :2], s[row : row + 1, 2:]] for row in range(2)]
    return {"w": Split(ramp(2, 4, dtype="int8"), corners)}


def absent():
    return {"cursor": Each([None, ABSENT, 7]), "step": 1}


Point = collections.namedtuple("Point", ["y", "x"])
Mode = enum.Enum("Mode", ["FAST"])
Level = enum.IntEnum("Level", ["LOW", "HIGH"])
Access = enum.Flag("Access", ["READ", "WRITE"])


@dataclass
class Config:
    origin: Point
    table: np.ndarray


def labels():
    def label(kind, name, value):
        return Custom(f"python.{kind}:spec.conformance.cases.{name}", value)

    origin = label("namedtuple", "Point", {"y": 1, "x": 2.0})
    return {
        "config": label("dataclass", "Config", {"origin": origin, "table": ramp(2)}),
        "members": [label("enum", "Mode", "FAST"), label("enum", "Level", ("HIGH", 2))],
        "flags": [label("enum", "Access", "READ|WRITE"), label("enum", "Access", "0")],
    }


def labelled_objects():
    return {
        "config": Config(Point(1, 2.0), ramp(2)),
        "members": [Mode.FAST, Level.HIGH],
        "flags": [Access.READ | Access.WRITE, Access(0)],
    }


def library_labels():
    here = "spec.conformance.cases.library_objects.<locals>"
    secret = Custom("python.secret:pydantic.types.SecretStr", None)
    return {
        "settings": Custom(f"python.pydantic:{here}.Settings", {"lr": 0.1, "key": secret}),
        "model": Custom(f"python.transformers:{here}.ModelConfig", {"width": 8}),
        "run": Custom("python.omegaconf:omegaconf.dictconfig.DictConfig", {"a": [1], "b": "${a}", "c": "???"}),
    }


def library_objects():
    import omegaconf
    import pydantic
    import transformers

    class Settings(pydantic.BaseModel):
        lr: float
        key: pydantic.SecretStr

    class ModelConfig(transformers.PretrainedConfig):
        pass

    model = object.__new__(ModelConfig)  # without the attributes that each version of transformers adds
    model.width = 8
    run = omegaconf.OmegaConf.create({"a": [1], "b": "${a}", "c": "???"})
    return {"settings": Settings(lr=0.1, key="never saved"), "model": model, "run": run}


def subclass():
    header = {"class": "Scaled", "shape": [2, 3], "context": {"dtype": "torch.float32", "flatten": {"bits": 8}}}
    return {"weight": {"__tensor__": header, "codes": ramp(2, 3, dtype="int8"), "scale": ramp(2, 1)}}


def scaled(codes, scale):
    import torch

    class Scaled(torch.Tensor):
        def __tensor_flatten__(self):
            return ["codes", "scale"], {"bits": 8}

        @staticmethod
        def __tensor_unflatten__(*arguments):
            raise NotImplementedError("a save builds no tensor")

        @classmethod
        def __torch_dispatch__(cls, *arguments):
            raise NotImplementedError("a save computes nothing")

    weight = torch.Tensor._make_wrapper_subclass(Scaled, codes.shape, dtype=torch.float32)
    weight.codes, weight.scale = torch.from_numpy(codes), torch.from_numpy(scale)
    return weight


def subclass_tensor():
    weight = subclass()["weight"]
    return {"weight": scaled(weight["codes"], weight["scale"])}


def as_rows_of(shape, local):
    """A DTensor of which `local` has this rank's rows."""
    import torch
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    return DTensor(local, distribute_tensor(torch.empty(shape), mesh, [Shard(0)])._spec, requires_grad=False)


def only_on(rank, array):
    """A tensor that one of two ranks holds whole."""
    return Split(array, [[...] if holder == rank else [] for holder in range(2)])


def subclass_shards():
    """Three rows on two ranks, with one scale for each shard."""

    def shard(rank, height):
        header = subclass()["weight"]["__tensor__"] | {"shape": [height, 2]}
        codes, scale = ramp(height, 2, dtype="int8", start=10 * rank + 1), ramp(1, start=rank + 5)
        return {"__tensor__": header, "codes": only_on(rank, codes), "scale": only_on(rank, scale)}

    header = {"shape": [3, 2], "by_shard": True}
    return {"weight": {"__tensor__": header, "0-2,0-2": shard(0, 2), "2-3,0-2": shard(1, 1)}}


def sharded_subclass_tensor():
    import torch

    own = subclass_shards()["weight"][["0-2,0-2", "2-3,0-2"][torch.distributed.get_rank()]]
    return {"weight": as_rows_of((3, 2), scaled(own["codes"].whole, own["scale"].whole))}


def subclass_variants():
    """An NF4 weight of 4 by 32 on two ranks. Each shard has its own mean of the scales: 1 and 2."""
    header = {
        "class": "NF4Tensor",
        "shape": [4, 32],
        "context": {"block_size": 16, "dtype": "torch.float32", "scaler_block_size": 2},
        "variants": {"0-2,0-32": "x0000803f", "2-4,0-32": "x00000040"},
    }
    weight = {
        "__tensor__": header,
        "quantized_data": rows(ramp(4, 16, dtype="uint8"), 2, 4),
        "scaler_mean": {"x0000803f": only_on(0, ramp()), "x00000040": only_on(1, ramp(start=2))},
        "quantization_factor": rows(ramp(4, 1), 2, 4),
        "quantized_scalers": rows(ramp(4, 2, dtype="int8"), 2, 4),
        "nf4": ramp(16),
    }
    return {"weight": weight}


def sharded_nf4_tensor():
    import torch
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    rank, described = torch.distributed.get_rank(), subclass_variants()["weight"]
    inner = {"scaler_mean": ramp(start=rank + 1), "nf4": described["nf4"]}
    for name in ("quantized_data", "quantization_factor", "quantized_scalers"):
        inner[name] = described[name].whole[2 * rank : 2 * rank + 2].ravel()
    shard = to_nf4(torch.ones(2, 32), 16, 2)
    for name, array in inner.items():
        setattr(shard, name, torch.from_numpy(array).view_as(getattr(shard, name)))
    return {"weight": as_rows_of((4, 32), shard)}


def seed_generators():
    import torch

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(RNG_SEED)


CASES = {
    "example": Case(2, example, {"step": 1000, "metadata": {"run": "demo"}}, block_size=16),
    "plain": Case(4, mixed, {"step": 0}),
    "packed": Case(4, mixed, {"packed": True}),
    "zstd": Case(2, compressible, {"compression": "zstd"}, block_size=16),
    "lz4": Case(2, compressible, {"compression": "lz4", "packed": True}),
    "irregular": Case(3, irregular),
    "flat": Case(3, flat),
    "per-rank": Case(3, per_rank, {"packed": True}),
    "resharded": Case(3, before_reshard, reshard=(after_reshard, 2)),
    "tied": Case(2, tied),
    "names": Case(1, names),
    "dtypes": Case(1, dtypes),
    "values": Case(1, values, {"packed": True, "step": 2**53 - 1, "metadata": {"loss": math.nan, 1: (2,)}}),
    "blocks": Case(2, blocks, {"packed": True}, block_size=32),
    "root": Case(2, small, overwrites_object_store=True),
    "newer-minor": Case(2, small, {"packed": True}, newer_minor=True),
    "training": Case(2, training, {"packed": True, "step": 2}, live=training_objects),
    "rng": Case(1, lambda: {"rng": GlobalGenerators()}, {"packed": True}),
    "order": Case(1, orders, version="1.1"),
    "placements": Case(4, placements, {"packed": True}, live=placed_tensors, version="1.1"),
    "class": Case(1, training, {"packed": True}, live=training_objects, version="1.1"),
    "rank-copies": Case(4, rank_copies, live=module_with_rank_copies, version="1.1"),
    "float4": Case(2, float4, version="1.1"),
    "runs": Case(2, runs, {"packed": True}, version="1.1"),
    "absent": Case(3, absent, {"packed": True}, version="1.1"),
    "labels": Case(1, labels, {"packed": True}, live=labelled_objects, version="1.1"),
    "library-labels": Case(
        1,
        library_labels,
        {"packed": True},
        live=library_objects,
        version="1.1",
        libraries=("omegaconf", "pydantic", "transformers"),
    ),
    "subclass": Case(1, subclass, {"packed": True}, live=subclass_tensor, version="1.1"),
    "subclass-shards": Case(2, subclass_shards, {"packed": True}, live=sharded_subclass_tensor, version="1.1"),
    "subclass-variants": Case(
        2, subclass_variants, {"packed": True}, live=sharded_nf4_tensor, version="1.1", libraries=("torchao",)
    ),
}
