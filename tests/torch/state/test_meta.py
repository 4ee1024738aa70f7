"""`load(..., device=)`. The right answer is that of a model that was built with memory."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen
from zckpt.engine.load import trials


class Net(nn.Module):
    """With a tie, sizes that no number of ranks divides, and a parameter of which a rank gets no row."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 4)
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)
        self.gain = nn.Parameter(torch.rand(1, 4))
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(4))

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens)).relu()) * self.gain + self.shift)


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def is_on_meta(model):
    tensors = [*model.parameters(), *model.buffers()]
    return all(tensor.is_meta and (not isinstance(tensor, DTensor) or tensor.to_local().is_meta) for tensor in tensors)


def train(model, optim, steps=2):
    losses = []
    for _ in range(steps):
        loss = model(torch.arange(7)).square().mean()
        loss.backward()
        optim.step()
        optim.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.fixture
def saved(tmp_path):
    zckpt.save(tmp_path / "c", {"model": Net()})
    return tmp_path / "c"


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_training_goes_on_with_an_optimizer_that_was_made_on_the_meta_device(tmp_path, kind):
    net = Net()
    optim = kind(net.parameters(), lr=0.1)
    train(net, optim)
    with zckpt.CheckpointManager(tmp_path) as run:
        run.save(2, {"model": net, "optim": optim})
        run.wait()
        new = on_meta(Net, 1)
        new_optim = kind(new.parameters(), lr=0.1)
        assert run.restore({"optim": new_optim, "model": new}, device="cpu") == 2
    assert new.head.weight is new.embed.weight
    assert train(new, new_optim) == train(net, optim)
    assert frozen(new) == frozen(net)


def test_a_parameter_keeps_its_class_attributes_hooks_and_order_in_memory(tmp_path):
    class Tagged(nn.Parameter):
        pass

    def build():
        conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        conv.bias = Tagged(conv.bias.data, requires_grad=False)
        return conv

    zckpt.save(tmp_path / "c", {"model": build()})
    conv, calls = on_meta(build), []
    weight = conv.weight
    weight.no_decay = True
    weight.register_hook(lambda _: calls.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    with torch.inference_mode():
        zckpt.load(tmp_path / "c", {"model": conv}, device="cpu")
    conv(torch.ones(1, 3, 2, 2)).sum().backward()
    assert calls == ["gradient", "accumulated"]
    assert conv.weight is weight
    assert weight.no_decay
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert (type(conv.bias), conv.bias.requires_grad) == (Tagged, False)


def test_views_of_one_storage_stay_so_and_an_lstm_finds_its_weights(tmp_path):
    def build():
        net = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4), nn.LSTM(4, 2))
        net[1].weight = nn.Parameter(net[0].weight.t())
        return net

    zckpt.save(tmp_path / "c", {"model": (net := build())})
    zckpt.load(tmp_path / "c", {"model": (new := on_meta(build))}, device="cpu")
    assert new[0].weight.data_ptr() == new[1].weight.data_ptr()
    assert torch.equal(new(torch.ones(2, 4))[0], net(torch.ones(2, 4))[0])


def test_loose_meta_tensors_are_filled_or_refused(tmp_path):
    zckpt.save(tmp_path / "c", {"whole": [torch.arange(4.0)], "part": torch.arange(6.0)})
    whole, part = torch.empty(4, device="meta"), torch.empty(2, device="meta")
    state = {"whole": [whole], "part": zckpt.Shard(part, shape=(6,), offset=(3,))}
    with pytest.raises(zckpt.StateMismatchError, match="'part' are on the meta device"):
        zckpt.load(tmp_path / "c", state, device="cpu", include="whole")
    zckpt.load(tmp_path / "c", state, device="cpu")
    assert (whole.tolist(), part.tolist()) == ([0, 1, 2, 3], [3, 4])


def with_unsaved(net):
    net.up.register_buffer("odd", torch.ones(2), persistent=False)


def with_new(net):
    net.up.odd = nn.Parameter(torch.ones(2))


def with_wider(net):
    net.up.bias = nn.Parameter(torch.ones(9))


@pytest.mark.parametrize("is_hooked", [False, True], ids=["plain", "hooked"])
@pytest.mark.parametrize(
    ("change", "options", "name"),
    [
        (with_unsaved, {}, "up.odd"),
        (with_new, {"strict": False}, "up.odd"),
        (with_wider, {"strict": False}, "up.bias"),
        (with_wider, {"pad": True}, "up.bias"),
        (None, {"exclude": "model/up.bias"}, "up.bias"),
        (None, {"exclude": "model/shift", "dry_run": True}, "shift"),
    ],
    ids=["unsaved", "missing", "mismatched", "padded", "excluded", "dry-run"],
)
def test_what_would_stay_garbage_is_refused_by_name(saved, monkeypatch, is_hooked, change, options, name):
    net = on_meta(Net)
    if change:
        on_meta(change, net)
    if is_hooked:
        monkeypatch.setattr(trials, "MAX_BACKUP_BYTES", 0)
        net.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(zckpt.StateMismatchError, match=f" 'model/{name}' are on the meta device"):
        zckpt.load(saved, {"model": net}, device="cpu", **options)
    assert is_on_meta(net)


def test_a_buffer_that_has_values_already_is_left_alone(saved):
    net = on_meta(Net)
    with_unsaved(net)
    zckpt.load(saved, {"model": net}, device="cpu")
    assert net.up.odd.tolist() == [1, 1]


def test_a_hook_may_rename_but_not_hand_back_what_the_module_held(tmp_path):
    def rename(module, entries, prefix, *_):
        entries[prefix + "bias"] = entries.pop(prefix + "old")

    def extend(module, entries, prefix, *_):
        entries[prefix + "bias"] = torch.cat([entries.pop(prefix + "old")[:2], module.bias[2:]])

    zckpt.save(tmp_path / "c", {"model": {"weight": torch.ones(3, 2), "old": torch.arange(3.0)}})
    renaming, extending = on_meta(nn.Linear, 2, 3), on_meta(nn.Linear, 2, 3)
    renaming.register_load_state_dict_pre_hook(rename)
    extending.register_load_state_dict_pre_hook(extend)
    zckpt.load(tmp_path / "c", {"model": renaming}, device="cpu")
    assert renaming.bias.tolist() == [0, 1, 2]
    with pytest.raises(zckpt.StateMismatchError, match="'model/bias' are on the meta device"):
        zckpt.load(tmp_path / "c", {"model": extending}, device="cpu")
    assert is_on_meta(extending)


def test_the_model_stays_on_the_meta_device_after_a_dry_run_or_damage(saved):
    net = on_meta(Net)
    zckpt.load(saved, {"model": net}, device="cpu", dry_run=True)
    assert is_on_meta(net)
    chunk = saved / "arrays" / "model" / "up.bias" / "c.0"
    chunk.write_bytes(bytes(chunk.stat().st_size))
    with pytest.raises(zckpt.CorruptCheckpointError):
        zckpt.load(saved, {"model": net}, device="cpu")
    assert is_on_meta(net)


@pytest.mark.parametrize(
    ("device", "text"),
    [(None, "Pass device="), ("meta", "has no memory"), ("gpu", "cannot use"), ("cuda:99", "cannot use")],
)
def test_a_missing_or_unusable_device_is_explained(saved, device, text):
    with pytest.raises(zckpt.CheckpointError, match=text):
        zckpt.load(saved, {"model": on_meta(Net)}, device=device)


def test_sharded_models_train_as_if_they_had_been_built_with_memory(saved):
    def fsdp2(net, mesh):
        fully_shard(net.up, mesh=mesh)
        return fully_shard(net, mesh=mesh)

    def tensor_parallel(net, mesh):
        return parallelize_module(net, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})

    def run(rank):
        mesh = init_device_mesh("cpu", (2,))
        for shard in (fsdp2, tensor_parallel):
            expected, net = shard(Net(), mesh), shard(on_meta(Net, 1), mesh)
            optim = torch.optim.AdamW(net.parameters(), lr=0.1, foreach=False)
            # Only one rank has a reason to refuse.
            with pytest.raises(zckpt.StateMismatchError, match="'model/gain' are on the meta device"):
                zckpt.load(saved, {"model": net}, device="cpu", reshard=True, exclude="model/gain")
            assert is_on_meta(net)
            zckpt.load(saved, {"model": net}, device="cpu", reshard=True)
            live = net.state_dict()
            expected_optim = torch.optim.AdamW(expected.parameters(), lr=0.1, foreach=False)
            assert train(net, optim, 3) == train(expected, expected_optim, 3)
            if shard is fsdp2 and torch.__version__ < "2.10":
                live = net.state_dict()  # its first step moves every uneven shard, wherever that lies
            assert frozen(live) == frozen(expected.state_dict())
        wrapped = nn.parallel.DistributedDataParallel(Net())
        wrapped.module.gain = on_meta(Net).gain
        with pytest.raises(zckpt.CheckpointError, match="Load the model first, and wrap it then"):
            zckpt.load(saved, {"model": wrapped}, device="cpu", reshard=True)

    on_ranks(2, run)
