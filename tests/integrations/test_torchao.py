"""torchao's optimizers and weights. The right answers come from unbroken runs, and from torchao's own dequantizing."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard
from torchao import optim as low_bit
from torchao import quantization
from torchao.float8 import Float8LinearConfig, convert_to_float8_training, precompute_float8_dynamic_scale_for_fsdp
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen

OPTIMIZERS = {"8bit": low_bit.AdamW8bit, "4bit": low_bit.AdamW4bit, "fp8": low_bit.AdamWFp8}
# Rows that are whole blocks; rows that are not, though their halves and thirds are; and a parameter that stays plain.
ALIGNED = [(50, 256), (384, 96), (7,)]


def without_compiling(function, **options):
    return function


@pytest.fixture(autouse=True)
def _eager(monkeypatch):
    monkeypatch.setattr(torch, "compile", without_compiling)


def on_eager_ranks(size, job):
    def run(rank):
        torch.compile = without_compiling
        return job(rank)

    return on_ranks(size, run)


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def dequantized(tensor):
    """This rank's part."""
    tensor = local(tensor).detach()
    if hasattr(tensor, "get_original_weight"):
        return tensor.get_original_weight()
    if type(tensor) is torch.Tensor:
        return tensor.clone()
    return tensor._tensor.clone() if hasattr(tensor, "_tensor") else tensor.dequantize()


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return dequantized(tensor)
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, dequantized(tensor))
    return torch.cat(parts, tensor.placements[0].dim)


def values(state, read=dequantized):
    """All weights and moments."""
    params = list(state["model"].parameters())
    moments = [state["optim"].state.get(param, {}) for param in params] if "optim" in state else []
    return frozen([[read(one) for one in params], [{key: read(one[key]) for key in one} for one in moments]])


class Weights(nn.Module):
    def __init__(self, shapes, dtype):
        super().__init__()
        self.w = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)

    def forward(self, x):
        return sum((weight * x).sin().sum() for weight in self.w)


def optimized(kind, seed, shapes=ALIGNED, wrap=None, dtype=torch.float32, **options):
    torch.manual_seed(seed)
    model = Weights(shapes, dtype)
    if wrap:
        model = wrap(model)
    return {"model": model, "optim": OPTIMIZERS[kind](model.parameters(), lr=0.1, **options)}


def train(state, steps, shape=()):
    for step in steps:
        torch.manual_seed(step)
        state["optim"].zero_grad()
        state["model"](torch.randn(shape)).sum().backward()
        state["optim"].step()
    return state


def decay(state):
    """A step whose gradients do not depend on how ranks average them."""
    for param in state["model"].parameters():
        param.grad = param.detach() / 2
    state["optim"].step()
    return state


def fsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def assert_resumes(path, make, shape=()):
    """Into a new state, and into one that has trained. Later steps must be those of the unbroken run."""
    unbroken = train(make(0), range(2), shape)
    pending = zckpt.async_save(path, unbroken)
    train(unbroken, range(2, 4), shape)
    pending.result()
    for resumed in (make(1), train(make(1), [9], shape)):
        zckpt.load(path, resumed)
        assert values(train(resumed, range(2, 4), shape)) == values(unbroken)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_resumes(kind, dtype, tmp_path):
    assert_resumes(tmp_path / "c", functools.partial(optimized, kind, dtype=dtype))
    assert "optim/state/w.0/exp_avg/codes" in zckpt.open(tmp_path / "c")


def test_an_optimizer_with_hooks_resumes_through_the_manager(tmp_path):
    def make(seed):
        state = optimized("8bit", seed, dtype=torch.bfloat16)
        state["optim"].register_load_state_dict_post_hook(lambda optim: None)
        return state

    unbroken, resumed = train(make(0), range(2)), make(1)
    with zckpt.CheckpointManager(tmp_path) as manager:
        manager.save(2, unbroken)
    with zckpt.CheckpointManager(tmp_path) as manager:
        manager.restore(resumed)
    assert values(train(resumed, [2, 3])) == values(train(unbroken, [2, 3]))


def test_other_moments_are_refused(tmp_path):
    zckpt.save(tmp_path / "c", train(optimized("8bit", 0), [0]))
    plain = optimized("8bit", 1)
    plain["optim"] = torch.optim.AdamW(plain["model"].parameters())
    for state, message in [
        (optimized("8bit", 1, block_size=128), "its block_size is 128 in the state, 256 in the checkpoint"),
        (optimized("fp8", 1), "subclass OptimStateFp8, the checkpoint a tensor of the subclass OptimState8bit"),
        (plain, "use the optimizer that saved it"),
    ]:
        before = values(state)
        with pytest.raises(zckpt.StateMismatchError, match=f"optim/state/w.0/exp_avg: .*{message}"):
            zckpt.load(tmp_path / "c", state)
        assert values(state) == before
    zckpt.save(tmp_path / "plain", train(plain, [0]))
    with pytest.raises(zckpt.StateMismatchError, match="an optimizer that has taken no step"):
        zckpt.load(tmp_path / "plain", train(optimized("8bit", 1), [0]))
    with pytest.raises(zckpt.StateMismatchError, match="its signed is false in the state, true in the checkpoint"):
        zckpt.load(tmp_path / "c", optimized("8bit", 1), rename={"exp_avg": "exp_avg_sq", "exp_avg_sq": "exp_avg"})


def test_the_plain_moments_of_torchs_optimizer_stay_plain_and_train_on(tmp_path):
    plain = optimized("8bit", 0)
    plain["optim"] = torch.optim.AdamW(plain["model"].parameters(), lr=0.1)
    zckpt.save(tmp_path / "c", train(plain, [0]))
    with pytest.warns(RuntimeWarning, match="gets the state of a torch.optim"):
        zckpt.load(tmp_path / "c", resumed := optimized("8bit", 1))
    torch.testing.assert_close(*(train(state, [1])["model"].state_dict() for state in (resumed, plain)))


class NF4Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(linear.weight.detach(), 64, 16), requires_grad=False)
        self.bias = linear.bias

    def forward(self, x):
        return linear_nf4(x, self.weight) + self.bias


def quantized(kind, seed, wrap=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 96))
    if kind == "nf4":
        model[0] = NF4Linear(model[0])
    elif kind == "float8 training":
        convert_to_float8_training(model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True))
    else:
        configs = {
            "int8": quantization.Int8WeightOnlyConfig,
            "float8": quantization.Float8WeightOnlyConfig,
            "int8 training": int8_weight_only_quantized_training,
        }
        quantization.quantize_(model, configs[kind]())
    assert type(model[0].weight.data) is not torch.Tensor
    if wrap:
        model = wrap(model)
    trained = [param for param in model.parameters() if param.requires_grad]
    return {"model": model, "optim": low_bit._AdamW(trained, lr=0.1)}


WEIGHTS = ["int8", "float8", "nf4", "int8 training", "float8 training"]
# torchao's classes for inference lack operations that fully_shard needs.
FSDP_WEIGHTS = WEIGHTS[2:]
BATCH = (16, 64)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights_resume(kind, tmp_path):
    assert_resumes(tmp_path / "c", functools.partial(quantized, kind), BATCH)


@pytest.mark.parametrize("kind", WEIGHTS[:3])
def test_weights_load_into_a_model_on_the_meta_device(kind, tmp_path):
    zckpt.save(tmp_path / "c", saved := {"model": quantized(kind, 0)["model"]})
    with torch.device("meta"):
        loaded = {"model": quantized(kind, 1)["model"]}
    zckpt.load(tmp_path / "c", loaded, device="cpu")
    assert values(loaded) == values(saved)


def test_float8_training_drops_the_scale_of_the_old_weights_and_loads_into_a_plain_model(tmp_path):
    zckpt.save(tmp_path / "c", saved := {"model": quantized("float8 training", 0)["model"]})
    zckpt.load(tmp_path / "c", plain := {"model": nn.Sequential(nn.Linear(64, 96))})
    assert values(plain) == values(saved)

    def job(rank):
        fresh, used = (quantized("float8 training", 1, fsdp)["model"] for _ in range(2))
        precompute_float8_dynamic_scale_for_fsdp(used)
        for model in (fresh, used):
            zckpt.load(tmp_path / "c", {"model": model})
        assert torch.equal(used(torch.ones(BATCH)), fresh(torch.ones(BATCH)))

    on_ranks(1, job)


def test_moments_move_between_meshes_of_two_dimensions(tmp_path):
    def on_mesh(seed, placements):
        def wrap(model):
            mesh = init_device_mesh("cpu", (2, 2))
            model.w[0] = nn.Parameter(distribute_tensor(model.w[0].detach(), mesh, placements))
            return model

        return optimized("4bit", seed, [(64, 512)], wrap)

    def job(rank):
        layouts = [[Replicate(), Shard(0)], [Shard(0), Shard(1)], [_StridedShard(0, split_factor=4), Shard(1)]]
        zckpt.save(tmp_path / "0", decay(on_mesh(0, layouts[-1])))
        for step, placements in enumerate(layouts):
            zckpt.load(tmp_path / str(step), state := on_mesh(1, placements))
            zckpt.save(tmp_path / str(step + 1), decay(state))

    on_eager_ranks(4, job)
    unbroken = optimized("4bit", 0, [(64, 512)])
    for _ in range(4):
        decay(unbroken)
    zckpt.load(tmp_path / "3", resumed := optimized("4bit", 1, [(64, 512)]), reshard=True)
    assert values(resumed) == values(unbroken)


def by_columns(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model.w[0] = nn.Parameter(distribute_tensor(model.w[0].detach(), mesh, [Shard(1)]))
    return model


def sharded_by_hand(seed, kind):
    """Each rank quantizes its rows. With a scale for each row, that is what quantizing the whole weight gives."""
    torch.manual_seed(seed)
    linear, size = nn.Linear(64, 96, bias=False), dist.get_world_size()
    linear.weight = nn.Parameter(linear.weight.detach().chunk(size)[dist.get_rank()].clone())
    config = quantization.Int8WeightOnlyConfig if kind == "int8" else quantization.Float8WeightOnlyConfig
    quantization.quantize_(linear, config())
    spec = distribute_tensor(torch.empty(96, 64), init_device_mesh("cpu", (size,)), [Shard(0)])._spec
    return DTensor(linear.weight.detach(), spec, requires_grad=False)


def test_shards_that_were_quantized_apart_resume_on_their_layout_only(tmp_path):
    def state(seed):
        """Each shard has its own mean of NF4's scales. One shard of the other has a single row."""
        rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
        torch.manual_seed(2 * seed + rank)
        nf4 = to_nf4(torch.randn(32, 64) * (rank + 1), 64, 16)
        int8 = quantization.Int8Tensor.from_hp(torch.randn(2 - rank, 64), quantization.PerTensor())
        specs = [distribute_tensor(torch.empty(rows, 64), mesh, [Shard(0)])._spec for rows in (64, 3)]
        return {"w": [DTensor(one, spec, requires_grad=False) for one, spec in zip((nf4, int8), specs, strict=True)]}

    def job(rank):
        for replicas in ("compare", "lowest"):
            zckpt.save(tmp_path / replicas, saved := state(0), replicas=replicas)
            zckpt.load(tmp_path / replicas, loaded := state(1))
            assert frozen(list(map(dequantized, loaded["w"]))) == frozen(list(map(dequantized, saved["w"])))

    on_ranks(2, job)
    with pytest.raises(zckpt.StateMismatchError, match=r"w/0: each of its shards .* quantized or packed by itself"):
        zckpt.load(tmp_path / "lowest", {"w": [to_nf4(torch.randn(64, 64), 64, 16), None]}, reshard=True)


def test_on_two_ranks_everything_resumes_and_on_others_what_is_exact_reshards(tmp_path):
    makers = {kind: (functools.partial(optimized, kind), ()) for kind in OPTIMIZERS}
    makers |= {kind: (functools.partial(quantized, kind), BATCH) for kind in FSDP_WEIGHTS}
    # Halves of the first are whole blocks, and thirds are not. Of the second, only one half is quantized.
    cut, mixed = (functools.partial(optimized, "8bit", shapes=[shape], wrap=fsdp) for shape in [(128, 96), (65, 128)])

    def save(rank):
        expected = {}
        for kind in ("8bit", "int8", "float8", "nf4"):
            make, shape = makers.get(kind, (functools.partial(quantized, kind), BATCH))
            ddp = functools.partial(nn.parallel.DistributedDataParallel, init_sync=False)
            assert_resumes(tmp_path / f"ddp {kind}", functools.partial(make, wrap=ddp), shape)
        for kind, (make, shape) in makers.items():
            assert_resumes(tmp_path / kind, functools.partial(make, wrap=fsdp), shape)
            expected[kind] = values(train(make(0, wrap=fsdp), range(2), shape), whole)
        assert_resumes(tmp_path / "cut", cut)
        assert_resumes(tmp_path / "mixed", mixed)
        state = train(optimized("4bit", 0, [(48, 768)], fsdp), range(2))
        zckpt.save(tmp_path / "wide", state)
        zckpt.save(tmp_path / "by hand", by_hand := {kind: sharded_by_hand(0, kind) for kind in ("int8", "float8")})
        return expected | {"wide": values(state, whole), "by hand": frozen(list(map(whole, by_hand.values())))}

    def load(rank):
        for kind, (make, _) in makers.items():
            zckpt.load(tmp_path / kind, state := make(1, wrap=fsdp), reshard=True)
            assert values(state, whole) == expected[kind], kind
            if kind in OPTIMIZERS:
                later[kind] = values(decay(state), whole)
        zckpt.load(tmp_path / "wide", state := optimized("4bit", 1, [(48, 768)], by_columns), reshard=True)
        assert values(state, whole) == expected["wide"]
        by_hand = {kind: sharded_by_hand(1, kind) for kind in ("int8", "float8")}
        zckpt.load(tmp_path / "by hand", by_hand, reshard=True)
        assert frozen(list(map(whole, by_hand.values()))) == expected["by hand"]
        for name, make, message in [("cut", cut, "cannot be cut"), ("mixed", mixed, "quantized or packed by itself")]:
            before = values(state := make(1))
            with pytest.raises(zckpt.StateMismatchError, match=f"optim/state/w.0/exp_avg: .*{message}"):
                zckpt.load(tmp_path / name, state, reshard=True)
            assert values(state) == before
        return later

    later = {}
    expected = on_eager_ranks(2, save)[0]
    later = on_eager_ranks(3, load)[0]
    for kind, (make, _) in makers.items():
        zckpt.load(tmp_path / kind, state := make(1), reshard=True)
        assert values(state) == expected[kind], kind
        if kind in OPTIMIZERS:
            assert values(decay(state)) == later[kind], kind
