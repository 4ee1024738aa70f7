import itertools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen
from tests.torch.parallel import mesh_of
from tests.torch.state.test_custom_loads import Wrapper


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        # An attribute called "module" is no wrapper.
        self.module, self.norm, self.out = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.out.weight = self.module.weight

    def forward(self, x):
        return self.out(self.norm(self.module(x)))


class Hooked(Net):
    def load_state_dict(self, *args, **options):
        self.was_told = True
        return super().load_state_dict(*args, **options)


def with_inner(wrap):
    def apply(net):
        net.norm = wrap(net.norm)
        return net

    return apply


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = [
    lambda net: net,
    compiled,
    DistributedDataParallel,
    with_inner(checkpoint_wrapper),
    lambda net: compiled(DistributedDataParallel(with_inner(lambda one: compiled(checkpoint_wrapper(one)))(net))),
]


def test_wrappers_do_not_show_in_names_and_load_each_others_checkpoints(tmp_path):
    def run(rank):
        bare = Net(0).state_dict()
        for at, wrap in enumerate(WRAPPERS):
            model = wrap(Net(0))
            zckpt.save(tmp_path / str(at), {"model": model, "optim": torch.optim.SGD(model.parameters())})
            saved = zckpt.open(tmp_path / str(at)).state
            assert list(saved["model"]) == list(bare)
            assert saved["model"]._metadata == bare._metadata
            assert saved["optim"]["param_groups"][0]["params"] == [name for name, _ in Net(0).named_parameters()]
        for at, wrap, cls in itertools.product(range(len(WRAPPERS)), WRAPPERS, [Net, Hooked]):
            model = wrap(net := cls(1))
            zckpt.load(tmp_path / str(at), {"model": model})
            assert frozen(list(net.state_dict().values())) == frozen(list(bare.values()))
            assert net.out.weight is net.module.weight

    on_ranks(1, run)


def test_tied_weights_are_stored_once_and_read_under_both_names(tmp_path):
    zckpt.save(tmp_path / "c", {"model": (net := Net(0))})
    assert [path.parent.name for path in tmp_path.glob("c/arrays/model/*weight/c.0.0")] == ["module.weight"]
    assert zckpt.open(tmp_path / "c")["model/out.weight"][...].tolist() == net.module.weight.tolist()


class Versioned(nn.Linear):
    def _load_from_state_dict(self, state_dict, prefix, metadata, *rest):
        self.saved_by = metadata["version"]
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def test_a_module_is_told_the_version_that_saved_it(tmp_path):
    old, new = Versioned(1, 1), Versioned(1, 1)
    old._version, new._version = 3, 4
    zckpt.save(tmp_path / "c", {"model": nn.Sequential(old)})
    zckpt.load(tmp_path / "c", {"model": compiled(nn.Sequential(checkpoint_wrapper(new)))})
    assert new.saved_by == 3


class Extra(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


@pytest.mark.parametrize("blank", [None, torch.zeros(0), {"old": 1}], ids=str)
@pytest.mark.parametrize("extra", [torch.arange(3.0), {"scale": torch.ones(2), "count": 3}], ids=["tensor", "dict"])
def test_extra_state_takes_the_saved_structure(tmp_path, extra, blank):
    zckpt.save(tmp_path / "c", {"model": nn.Sequential(Extra(extra))})
    zckpt.load(tmp_path / "c", {"model": (model := nn.Sequential(Extra(blank)))})
    assert frozen(model[0].extra) == frozen(extra)


def test_a_module_whose_state_dict_gives_copies_is_loaded(tmp_path):
    def copying(seed):
        net = Net(seed)
        net.register_state_dict_post_hook(
            lambda _, state, *rest: state.update({k: v.clone() for k, v in state.items()})
        )
        return net

    zckpt.save(tmp_path / "c", {"model": copying(0)})
    zckpt.load(tmp_path / "c", {"model": (net := copying(1))})
    assert frozen(net) == frozen(Net(0))


def test_load_hooks_run_after_the_values_are_in_place_and_only_if_something_is_loaded(tmp_path):
    zckpt.save(tmp_path / "c", {"model": Net(0), "step": 1})
    net, seen = Net(1), []
    net.out.register_load_state_dict_post_hook(lambda module, _: seen.append(frozen(module.bias)))
    zckpt.load(tmp_path / "c", {"model": net, "step": 0}, include="step")
    zckpt.load(tmp_path / "c", {"model": net})
    assert seen == [frozen(Net(0).out.bias)]


def test_what_is_excluded_may_be_on_the_meta_device(tmp_path):
    zckpt.save(tmp_path / "c", {"model": Net(0)})
    net = Net(1)
    net.norm.to("meta")
    zckpt.load(tmp_path / "c", {"model": net}, exclude="model/norm")
    assert frozen(net.out) == frozen(Net(0).out)


def sharded(net):
    return fully_shard(net, mesh=mesh_of(2), reshard_after_forward=False)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded, lambda net: net], ids=["ddp", "fsdp2", "bare"])
def test_running_statistics_all_come_from_the_lowest_rank(tmp_path, wrap):
    def run(rank):
        model = wrap(net := Net(0))
        model(torch.randn(4, 3) * (1 + rank))
        net.norm.num_batches_tracked += rank
        zckpt.save(tmp_path / "c", {"model": model})
        return {f"model/{name}": buffer.tolist() for name, buffer in net.named_buffers()}

    first, second = on_ranks(2, run)
    assert all(first[name] != second[name] for name in first)
    assert {name: zckpt.open(tmp_path / "c")[name][...].tolist() for name in first} == first


def test_fsdp2_uses_the_loaded_weights_though_it_had_gathered_the_old_ones(tmp_path):
    def run(rank):
        zckpt.save(tmp_path / "c", {"model": sharded(Net(0))})
        with torch.device("meta"):
            empty = sharded(Net(0))
        empty.to_empty(device="cpu")
        used, x = sharded(Net(1)), torch.randn(4, 3)
        with torch.no_grad():
            used(x)
            for model in (used, empty):
                zckpt.load(tmp_path / "c", {"model": model})
                assert frozen(model(x)) == frozen(Net(0)(x))

    on_ranks(2, run)


def test_names_that_show_a_wrapper_load_into_any_other(tmp_path):
    def run(rank):
        for at, wrap in enumerate(WRAPPERS):
            zckpt.save(tmp_path / str(at), {"model": wrap(Net(0)).state_dict()})
            for other in WRAPPERS:
                zckpt.load(tmp_path / str(at), {"model": other(net := Net(1))})
                assert frozen(list(net.parameters())) == frozen(list(Net(0).parameters()))

    on_ranks(1, run)


def test_a_normalization_layer_loads_from_before_it_counted_batches(tmp_path):
    old = {name: value + 1 for name, value in nn.BatchNorm1d(2).state_dict().items() if "batches" not in name}
    zckpt.save(tmp_path / "c", {"model": old})
    expected, got = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    expected.load_state_dict(old)
    zckpt.load(tmp_path / "c", {"model": got})
    assert frozen(got) == frozen(expected)


def test_the_advice_on_a_meta_model_names_what_to_empty_spoils_and_a_lost_tie_warns(tmp_path):
    zckpt.save(tmp_path / "c", {"model": Net(0)})
    with torch.device("meta"):
        net = Net(1)
        net.out.register_buffer("inv_freq", torch.ones(2), persistent=False)
    with pytest.raises(zckpt.CheckpointError, match=r"to_empty.*'out\.inv_freq'.*'out\.weight = module\.weight'"):
        zckpt.load(tmp_path / "c", {"model": net})
    with pytest.warns(RuntimeWarning, match=r"ties 'model/out\.weight = model/module\.weight', which the model lacks"):
        zckpt.load(tmp_path / "c", {"model": net.to_empty(device="cpu")})


def test_a_parameter_that_is_a_view_of_another_loads_only_values_that_agree(tmp_path):
    def autoencoder(is_tied):
        net = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 4, bias=False))
        if is_tied:
            net[1].weight = nn.Parameter(net[0].weight.t())
        return net

    zckpt.save(tmp_path / "untied", {"model": autoencoder(False)})
    zckpt.save(tmp_path / "tied", {"model": (saved := autoencoder(True))})
    before = frozen(net := autoencoder(True))
    with pytest.raises(zckpt.StateMismatchError, match=r"'model/0\.weight' shares memory with \['model/1\.weight'\]"):
        zckpt.load(tmp_path / "untied", {"model": net})
    assert frozen(net) == before
    zckpt.load(tmp_path / "tied", {"model": net})
    assert frozen(net) == frozen(saved)


def test_buffers_that_nothing_keeps_equal_return_to_their_ranks(tmp_path):
    syncs_buffers = "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers"

    def run(rank):
        wrappers = {
            "fsdp2": sharded,
            "silent": lambda net: DistributedDataParallel(net, **{syncs_buffers: False}),
            "ddp": DistributedDataParallel,
        }
        for name, wrap in wrappers.items():
            net = Net(0)
            net.register_buffer("scale", torch.zeros(2))
            model = wrap(net)
            net.scale.fill_(1 + rank)
            zckpt.save(tmp_path / name, {"model": model})
            net.scale.fill_(-1)
            assert zckpt.load(tmp_path / name, {"model": model}).warnings == ()
            assert net.scale.tolist() == [1 if name == "ddp" else 1 + rank] * 2

    on_ranks(2, run)
    with pytest.warns(RuntimeWarning, match="own values of the buffers 'model/scale'"):
        zckpt.load(tmp_path / "fsdp2", state := {}, reshard=True)
    assert state["model"]["scale"].tolist() == [1, 1]


@pytest.mark.parametrize(("mark", "framework"), [("_hp_mapping", "DeepSpeed"), ("main_param", "Megatron")])
def test_a_load_that_a_frameworks_next_step_would_undo_is_refused(tmp_path, mark, framework):
    net = Net(1)
    setattr(net.out.bias, mark, None)
    zckpt.save(tmp_path / "c", {"model": net})
    with pytest.raises(zckpt.CheckpointError, match=f"{framework}'s optimizer keeps master copies of 'model/out.bias'"):
        zckpt.load(tmp_path / "c", {"model": net})


def test_a_placeholder_of_zero_3_is_not_saved(tmp_path):
    net = Net(0)
    net.out.bias.ds_shape, net.out.bias.data = net.out.bias.shape, torch.empty(0)
    for value in (net, Wrapper(net)):
        with pytest.raises(zckpt.CheckpointError, match=r"out\.bias' is a placeholder: DeepSpeed"):
            zckpt.save(tmp_path / "c", {"model": value})
