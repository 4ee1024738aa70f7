"""A Hugging Face GPT-2 under FSDP2: resumed, resharded, read by stock readers, and refused when damaged.

It is tiny and random. With ZCKPT_TEST_PRETRAINED=1 it is distilbert/distilgpt2, which is downloaded.
"""

import hashlib
import os
import shutil

import pytest
import tensorstore
import torch
import torch.distributed as dist
import zarr
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import zckpt
from tests.support.ranks import alone, on_ranks
from tests.torch.exact import frozen
from tests.torch.parallel import mesh_of

pytest.importorskip("transformers")
IS_PRETRAINED = os.environ.get("ZCKPT_TEST_PRETRAINED") == "1"
PATIENCE = {"timeout": 1500, "group_timeout": 900}
pytestmark = pytest.mark.timeout(3000)
WTE = "model/transformer.wte.weight"


def build(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    if IS_PRETRAINED:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").train()
    else:
        model = GPT2LMHeadModel(GPT2Config(vocab_size=101, n_positions=8, n_embd=12, n_layer=1, n_head=2))
    model.register_buffer("scale", torch.rand(7, dtype=torch.bfloat16))  # a dtype outside Zarr's core
    if dist.is_initialized():
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh_of(dist.get_world_size()))
        torch.manual_seed(seed + dist.get_rank())
    optim = torch.optim.AdamW(model.parameters(), lr=1e-3)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(optim, 10)
    return {"model": model, "optim": optim, "sched": sched, "rng": zckpt.RngState(), "step": seed}


def step(state):
    tokens = torch.randint(101, (2, 8))
    (loss := state["model"](tokens, labels=tokens).loss).backward()
    state["optim"].step(), state["sched"].step(), state["optim"].zero_grad()
    state["step"] += 1
    return loss.item()


def digest(data):
    return hashlib.sha256(data).hexdigest()


def truth(state, gather=DTensor.full_tensor):
    """The digest of every tensor, and the plain values, found without zckpt."""
    model, optim = state["model"], state["optim"]
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, param in model.named_parameters():
        tensors |= {f"optim/state/{name}/{key}": tensor for key, tensor in optim.state.get(param, {}).items()}
    digests = {
        name: digest(frozen(gather(one) if isinstance(one, DTensor) else one)[2]) for name, one in tensors.items()
    }
    return digests, frozen([optim.state_dict()["param_groups"], state["sched"], state["step"]])


def own_state(state):
    return truth(state, DTensor.to_local), frozen(torch.get_rng_state())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpt2") / "c"

    def train(rank):
        state = build(0)
        step(state), step(state)
        zckpt.save(path, state, step=2)
        return truth(state), ([step(state), step(state)], own_state(state))

    found = on_ranks(4, train, **PATIENCE)
    yield path, found[0][0], [later for _, later in found]
    shutil.rmtree(path)


def test_four_ranks_resume_with_bit_identical_steps(run):
    def resume(rank):
        zckpt.load(run[0], state := build(1))
        return [step(state), step(state)], own_state(state)

    assert on_ranks(4, resume, **PATIENCE) == run[2]


@pytest.mark.parametrize("size", [3, 5, None], ids=["three ranks", "five ranks", "one plain process"])
def test_another_world_size_is_refused_and_then_resharded_exactly(run, size):
    def resume(rank=0):
        before = own_state(state := build(1))
        with pytest.raises(zckpt.WorldSizeMismatchError, match=f"size 4.*size {size or 1}.*reshard=True"):
            zckpt.load(run[0], state)
        assert own_state(state) == before
        assert zckpt.load(run[0], state, reshard=True).kept == ("rng",)
        assert state["model"].lm_head.weight is state["model"].transformer.wte.weight
        return truth(state)

    assert (on_ranks(size, resume, **PATIENCE) if size else [alone(resume, **PATIENCE)]) == [run[1]] * (size or 1)


def test_stock_readers_read_the_saved_bytes(run):
    arrays = run[0] / "arrays"
    stored = {name: value for name, value in run[1][0].items() if name != "model/lm_head.weight"}
    assert {str(path.parent.relative_to(arrays)) for path in arrays.rglob("c*") if path.is_file()} == set(stored)
    for name, expected in stored.items():
        store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{arrays / name}"}, read=True).result()
        assert digest(store.read().result().tobytes()) == expected, name
        if name != "model/scale":
            assert digest(zarr.open_array(arrays / name, mode="r")[...].tobytes()) == expected, name
    assert digest(zckpt.open(run[0])["model/lm_head.weight"][...].tobytes()) == stored[WTE]


def flip(path):
    data = bytearray(path.read_bytes())
    data[100] ^= 4
    path.unlink()  # it is a link to the good one
    path.write_bytes(data)


def truncate(path):
    data = path.read_bytes()[:100]
    path.unlink()
    path.write_bytes(data)


def damaged(good, copy, name, damage):
    shutil.copytree(good, copy, copy_function=os.link)
    damage(file := copy / name)
    return copy, str(file)


def test_damage_that_one_rank_meets_is_raised_on_all_and_only_a_fast_load_touches_the_state(run, tmp_path):
    moment = "arrays/optim/state/transformer.wte.weight/exp_avg/c.3.0"
    files = [f"arrays/{WTE}/c.0.0", moment, "index/00002.json", "manifest.json"]
    pairs = [(file, damage) for file in files for damage in (flip, truncate, os.unlink)]
    cases = [damaged(run[0], tmp_path / str(at), *pair) for at, pair in enumerate(pairs)]

    def load(rank):
        state = build(1)
        for has_moments in (False, True):
            before = own_state(state)
            for path, file in cases:
                with pytest.raises(zckpt.CorruptCheckpointError) as raised:
                    zckpt.load(path, state)
                assert file in str(raised.value)
            assert own_state(state) == before
            assert bool(state["optim"].state) == has_moments
            step(state)

        with pytest.raises(zckpt.PartialLoadError, match=f"On rank 0: .*{WTE}"):
            zckpt.load(cases[0][0], state, verify="fast")
        zckpt.load(run[0], state, verify="fast")
        return [step(state), step(state)], own_state(state)

    assert on_ranks(4, load, **PATIENCE) == run[2]
