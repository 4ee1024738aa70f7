"""A Hugging Face GPT-2 under FSDP2: resumed, resharded, read by stock readers, and refused when damaged.

It is tiny and random. With ZCKPT_TEST_PRETRAINED=1 it is distilbert/distilgpt2, which is downloaded.
"""

import os
import re
import shutil

import pytest
import tensorstore
import torch
import torch.distributed as dist
import xxhash
import zarr
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen

pytest.importorskip("transformers")
IS_PRETRAINED = os.environ.get("ZCKPT_TEST_PRETRAINED") == "1"
pytestmark = pytest.mark.timeout(3000)
WTE = "model/transformer.wte.weight"
# Only one rank needs each of the chunks.
FILES = [f"arrays/{WTE}/c.0.0", "arrays/optim/state/transformer.wte.weight/exp_avg/c.3.0", "index/00002.json"]
DAMAGE = [(file, damage) for file in (*FILES, "manifest.json") for damage in ("flipped", "cut", "deleted")]


def build(seed, mesh=None):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    if IS_PRETRAINED:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").train()
    else:
        model = GPT2LMHeadModel(GPT2Config(vocab_size=101, n_positions=8, n_embd=12, n_layer=1, n_head=2))
    model.register_buffer("scale", torch.rand(7, dtype=torch.bfloat16))  # a dtype outside Zarr's core
    if mesh:
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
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
    return xxhash.xxh3_128_hexdigest(data)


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


def refusal(path, state, **options):
    """The error of a load, and whether the state is as it was."""
    before = own_state(state)
    with pytest.raises(zckpt.CheckpointError) as raised:
        zckpt.load(path, state, **options)
    return raised.type, str(raised.value), own_state(state) == before


def resharded(path, mesh=None):
    state, group = build(1, mesh), mesh.get_group() if mesh else None
    refused = refusal(path, state, group=group)
    report = zckpt.load(path, state, reshard=True, group=group)
    return refused, report.kept, state["model"].lm_head.weight is state["model"].transformer.wte.weight, truth(state)


def damaged(good, copy, file, damage):
    shutil.copytree(good, copy, copy_function=os.link)
    data = (copy / file).read_bytes()
    (copy / file).unlink()
    if damage != "deleted":
        (copy / file).write_bytes(data[:100] if damage == "cut" else data[:100] + bytes([data[100] ^ 4]) + data[101:])


def on_four(folder, mesh):
    state, group, found = build(0, mesh), mesh.get_group(), {}
    step(state), step(state)
    zckpt.save(folder / "c", state, step=2, group=group)
    found["truth"], found["later"] = truth(state), ([step(state), step(state)], own_state(state))
    if dist.get_rank() == 0:
        for at, case in enumerate(DAMAGE):
            damaged(folder / "c", folder / str(at), *case)
    dist.barrier(group)
    used, fresh = state, build(1, mesh)
    for at, case in enumerate(DAMAGE):
        found[case] = [refusal(folder / str(at), state, group=group) for state in (fresh, used)]
    found["fast"] = refusal(folder / "0", used, group=group, verify="fast")
    for name, state, verify in (("resumed", fresh, "full"), ("recovered", used, "fast")):
        zckpt.load(folder / "c", state, group=group, verify=verify)
        found[name] = [step(state), step(state)], own_state(state)
    return found


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The checkpoint, and what each rank found. Five processes play all parts, since each must import transformers."""
    folder = tmp_path_factory.mktemp("gpt2")

    def work(rank):
        meshes = {size: DeviceMesh("cpu", list(range(size))) for size in (3, 4, 5)}
        found = on_four(folder, meshes[4]) if rank < 4 else {}
        dist.barrier()
        return found | {size: resharded(folder / "c", meshes[size]) for size in (3, 5) if rank < size}

    yield folder / "c", on_ranks(5, work, timeout=2800, group_timeout=2400)
    shutil.rmtree(folder)


def test_four_ranks_resume_with_bit_identical_steps(run):
    assert [found["resumed"] for found in run[1][:4]] == [found["later"] for found in run[1][:4]]


@pytest.mark.parametrize("size", [3, 5, 1])
def test_another_world_size_is_refused_and_then_resharded_exactly(run, size):
    for (kind, message, is_untouched), *loaded in (
        [one[size] for one in run[1][:size]] if size > 1 else [resharded(run[0])]
    ):
        assert (kind, is_untouched) == (zckpt.WorldSizeMismatchError, True)
        assert re.search(f"size 4.*size {size}.*reshard=True", message)
        assert loaded == [("rng",), True, run[1][0]["truth"]]


def test_stock_readers_read_the_saved_bytes(run):
    arrays = run[0] / "arrays"
    stored = {name: value for name, value in run[1][0]["truth"][0].items() if name != "model/lm_head.weight"}
    assert {str(path.parent.relative_to(arrays)) for path in arrays.rglob("c*") if path.is_file()} == set(stored)
    for name, expected in stored.items():
        store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{arrays / name}"}, read=True).result()
        assert digest(store.read().result().tobytes()) == expected, name
        if name != "model/scale":
            assert digest(zarr.open_array(arrays / name, mode="r")[...].tobytes()) == expected, name
    assert digest(zckpt.open(run[0])["model/lm_head.weight"][...].tobytes()) == stored[WTE]


@pytest.mark.parametrize(("file", "damage"), DAMAGE)
def test_damage_is_raised_on_every_rank_with_the_state_untouched(run, file, damage):
    for found in run[1][:4]:
        for kind, message, is_untouched in found[file, damage]:
            assert (issubclass(kind, zckpt.CorruptCheckpointError), file in message, is_untouched) == (True,) * 3


def test_a_fast_load_that_meets_damage_on_one_rank_is_partial_on_all_until_another_succeeds(run):
    for found in run[1][:4]:
        assert found["fast"][0] is zckpt.PartialLoadError
        assert re.search(f"On rank 0: .*{WTE}", found["fast"][1])
        assert found["recovered"] == found["later"]
