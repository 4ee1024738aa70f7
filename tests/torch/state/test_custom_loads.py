"""Modules with code of their own for saving or loading end as after torch's load, or are refused untouched."""

import contextlib
import copy
import functools
import tracemalloc
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import zckpt
from tests.engine.load import test_matching
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen
from tests.torch.parallel import mesh_of
from zckpt.engine.load import trials

load = test_matching.load
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(params=["backed up", "too large to back up"])
def any_size(request, monkeypatch):
    if request.param != "backed up":
        monkeypatch.setattr(trials, "MAX_BACKUP_BYTES", 0)


class Pair(nn.Module):
    def __init__(self, names="ab", rows=4):
        super().__init__()
        for name in names:
            self.add_module(name, nn.Linear(4, rows, bias=False))


class Swapping(Pair):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            a, b = f"{prefix}a.weight", f"{prefix}b.weight"
            state[a], state[b] = state[b], state[a]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Renaming(Pair):
    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}x.weight" in state:
            state[f"{prefix}b.weight"] = state.pop(f"{prefix}x.weight")
        super()._load_from_state_dict(state, prefix, *rest)


class Tolerant(Pair):
    def load_state_dict(self, state):
        return super().load_state_dict(state, strict=False)


def splitting(rows=4):
    def split(_, state, prefix, metadata):
        state[f"{prefix}q"], state[f"{prefix}k"] = state.pop(f"{prefix}weight").chunk(2)

    def join(_, state, prefix, *rest):
        state[f"{prefix}weight"] = torch.cat([state.pop(f"{prefix}q"), state.pop(f"{prefix}k")])

    layer = nn.Linear(4, rows)
    layer.register_state_dict_post_hook(split)
    layer.register_load_state_dict_pre_hook(join)
    return layer


def observing(batches):
    layer = nn.Sequential(nn.Linear(4, 6)).train()
    layer.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    layer = quantization.prepare_qat(layer)
    for _ in range(batches):
        layer(torch.randn(3, 4))
    return layer


def model(inner, head=3):
    return nn.Sequential(OrderedDict(before=nn.Linear(2, 2), inner=inner, head=nn.Linear(2, head)))


class Wrapper:
    def __init__(self, inner, **options):
        self.parts, self.options = {"model": [inner]}, options

    def state_dict(self):
        return self.parts["model"][0].state_dict()

    def load_state_dict(self, state):
        self.parts["model"][0].load_state_dict(state, **self.options)


PAIRS = {
    "swap": (Pair, Swapping),
    "rename": (lambda: Pair("ax"), Renaming),
    "split": (splitting, splitting),
    "resize": (lambda: observing(2), lambda: observing(0)),
    "old weight norm": (
        lambda: nn.utils.weight_norm(Pair().a),
        lambda: nn.utils.parametrizations.weight_norm(Pair().a),
    ),
    "scripted": (lambda: torch.jit.script(nn.BatchNorm1d(2)), lambda: torch.jit.script(nn.BatchNorm1d(2))),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [lambda one: one, Wrapper], ids=["direct", "wrapped"])
@pytest.mark.parametrize("kind", PAIRS)
def test_a_load_ends_as_torchs_does(load, any_size, kind, wrap):
    saved, expected, got = (model(PAIRS[kind][at]()) for at in (0, 1, 1))
    expected.load_state_dict(copy.deepcopy(saved.state_dict()))
    is_renamed_unseen = wrap is Wrapper and list(saved.state_dict()) != list(got.state_dict())
    with pytest.warns(RuntimeWarning, match="Unless it converts") if is_renamed_unseen else contextlib.nullcontext():
        load({"model": wrap(saved)}, {"model": wrap(got)})
    assert frozen(got) == frozen(expected)


def test_saving_or_loading_does_not_keep_an_observer_from_resizing(load):
    saved, state = observing(0), observing(0)
    load({"model": saved}, {"model": state})
    x = torch.randn(3, 4)
    assert frozen(state(x)) == frozen(saved(x))


def test_hooks_run_once_after_the_rest_of_the_model_is_loaded_and_may_remove_themselves(load, any_size):
    saved, got, seen = model(Pair()), model(Pair()), []

    def hook(*_):
        seen.append(frozen(got.before))
        handle.remove()

    handle = got.inner.register_load_state_dict_pre_hook(hook)
    load({"model": saved}, {"model": got})
    assert (seen, got.inner._load_state_dict_pre_hooks) == ([frozen(saved.before)], OrderedDict())


@pytest.mark.parametrize(
    ("saved", "make", "cause"),
    [
        (lambda: Pair("ay"), Renaming, r"(?s)inner\.b\.weight: missing.*inner\.y\.weight: in the checkpoint"),
        (lambda: Pair("ax", rows=5), Renaming, r"inner\.b\.weight: float32\[4, 4\] in the state, float32\[5, 4\]"),
        (lambda: Pair("a"), Swapping, r"model: its own load_state_dict failed with KeyError"),
        (lambda: nn.ModuleList([observing(1), Pair("a")]), lambda: nn.ModuleList([observing(0), Swapping()]), "KeyErr"),
    ],
)
def test_what_torch_refuses_is_refused_with_the_state_untouched(load, any_size, saved, make, cause):
    state = {"step": 0, "model": model(make()), "w": torch.zeros(2)}
    before = frozen(state)
    with pytest.raises(zckpt.StateMismatchError, match=cause):
        load({"step": 1, "model": model(saved()), "w": torch.ones(2)}, state)
    assert frozen(state) == before


def test_an_unforeseeable_refusal_is_undone_or_else_called_partial(load, monkeypatch):
    def refuse(module, *_):
        module.was_told = True
        module.a.weight = nn.Parameter(torch.zeros(1))
        raise ValueError("not today")

    got = model(Pair())
    got.inner.register_load_state_dict_post_hook(refuse)
    before, weight = frozen(got), got.inner.a.weight
    for wrap in (lambda one: one, Wrapper):
        with pytest.raises(zckpt.StateMismatchError, match="ValueError: not today"):
            load({"model": model(Pair())}, {"model": wrap(got)})
        assert (frozen(got), got.inner.a.weight is weight, hasattr(got.inner, "was_told")) == (before, True, False)
    monkeypatch.setattr(trials, "MAX_BACKUP_BYTES", 0)
    with pytest.raises(zckpt.PartialLoadError, match="ValueError: not today"):
        load({"model": model(Pair())}, {"model": got})


@pytest.mark.parametrize("options", [{"exclude": "model/head"}, {"strict": False}, {"pad": True}], ids=str)
def test_options_reach_through_a_hook_on_the_whole_model(load, any_size, options):
    saved, got = model(observing(1)), model(observing(0), head=5)
    got.register_load_state_dict_pre_hook(lambda *_: None)
    head = got.head.weight.detach().clone()
    if "pad" in options:
        head[:3] = saved.head.weight.detach()
    before = frozen(got)
    preview = load({"model": saved}, {"model": got}, dry_run=True, **options)
    assert frozen(got) == before
    report = load({"model": saved}, {"model": got}, **options)
    assert (frozen(got.inner), frozen(got.head.weight)) == (frozen(saved.inner), frozen(head))
    for one in (preview, report):
        assert {*one.skipped, *one.mismatched, *one.padded} == {"model/head.weight", "model/head.bias"}


def test_pad_leaves_it_to_a_wrapped_observer_to_resize_itself(load):
    saved, got = observing(1), observing(0)
    load({"model": Wrapper(saved)}, {"model": Wrapper(got)}, pad=True)
    assert frozen(got) == frozen(saved)


def test_a_hook_sees_the_objects_before_it_loaded_and_a_refusal_puts_those_back(load):
    def build(inner, count):
        return {
            "box": test_matching.Box(count=count),
            "generator": torch.Generator().manual_seed(count),
            "model": inner,
        }

    state, seen = build(Swapping(), 0), []
    state["model"].register_load_state_dict_post_hook(lambda *_: seen.append(state["box"].contents["count"]))
    before = frozen(state), frozen(state["generator"].get_state())
    with pytest.raises(zckpt.StateMismatchError, match="KeyError"):
        load(build(Pair("a"), 5), state)
    assert (frozen(state), frozen(state["generator"].get_state())) == before
    load(build(Pair(), 5), state)
    assert seen == [5]


def test_a_refusal_puts_back_the_attributes_of_a_schedulers_callable(load):
    def build(inner, factor):
        def rate(step):
            return 1

        scaled = functools.partial(rate)
        scaled.factor = factor
        sched = torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD(inner.parameters()), scaled)
        return {"sched": sched, "model": inner}

    state = build(Swapping(), 1)
    with pytest.raises(zckpt.StateMismatchError, match="KeyError"):
        load(build(Pair("a"), 2), state)
    assert state["sched"].lr_lambdas[0].factor == 1


def test_include_goes_by_the_name_that_a_hook_gives(load, any_size):
    saved, got = Pair("axy"), Renaming()
    before = frozen(got.a)
    load({"model": saved}, {"model": got}, include="model/b")
    assert (frozen(got.a), frozen(got.b)) == (before, frozen(saved.x))


def test_an_excluded_weight_does_not_pass_through_its_hooks(load):
    got = model(splitting())
    got.inner.register_load_state_dict_pre_hook(lambda _, state, prefix, *rest: state[f"{prefix}weight"].zero_())
    before = frozen(got.inner)
    load({"model": model(splitting())}, {"model": got}, exclude="model/inner")
    assert frozen(got.inner) == before


def test_an_excluded_entry_stays_though_a_hook_moves_another_onto_it(load):
    got = Swapping()
    before = frozen(got.a)
    load({"model": Pair()}, {"model": got}, exclude="model/a")
    assert frozen(got.a) == before


def test_a_tie_across_a_hook_ends_in_torchs_order_and_needs_only_one_name(load):
    def tied():
        made = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        made[1].weight = made[0].weight
        made[0].register_load_state_dict_pre_hook(lambda _, state, *rest: state.update({"0.weight": torch.ones(2, 2)}))
        return made

    saved = tied()
    for entries in (saved.state_dict(), {"0.weight": saved[0].weight}):
        with pytest.warns(RuntimeWarning, match=r"'model/0\.weight' share memory with other entries"):
            load({"model": entries}, {"model": (got := tied())})
        assert frozen(got) == frozen(saved)


def test_an_override_that_is_not_strict_loads_with_a_warning(load):
    saved, got = Pair("ax"), Tolerant()
    with pytest.warns(RuntimeWarning, match=r"object has 'model/b\.weight'; only the checkpoint has 'model/x"):
        report = load({"model": saved}, {"model": got})
    assert (report.missing, report.unexpected) == (("model/b.weight",), ("model/x.weight",))
    assert frozen(got.a) == frozen(saved.a)


def test_a_wrapper_that_loads_nothing_is_reported_and_one_that_grows_is_not(load):
    with pytest.warns(RuntimeWarning, match=r"object has 'model/b\.weight'; only the checkpoint has 'model/a") as heard:
        report = load({"model": Wrapper(Pair("a"))}, {"model": Wrapper(Pair("b"), strict=False)})
    assert (report.missing, report.unexpected) == (("model/b.weight",), ("model/a.weight",))
    assert (report.warnings, heard[0].filename) == ((str(heard[0].message),), test_matching.__file__)
    grown = test_matching.Box(a=torch.ones(3), b=torch.ones(1))
    assert load({"box": grown}, {"box": test_matching.Box(a=torch.ones(1), c=torch.ones(1))}).warnings == ()


def test_versions_follow_a_renamed_module_and_their_absence_warns(load):
    saved = nn.ModuleDict({"old": Swapping()})
    load({"model": saved}, {"model": (got := nn.ModuleDict({"new": Swapping()}))}, rename={"old": "new"})
    assert frozen(got.new) == frozen(saved.old)
    with pytest.warns(RuntimeWarning, match="which version of the modules 'new'"):
        load({"model": dict(saved.state_dict())}, {"model": got}, rename={"old": "new"})
    assert frozen(got.new.a) == frozen(saved.old.b)


def test_torch_finds_the_versions_under_activation_checkpointing(load):
    saved, got = (nn.Sequential(checkpoint_wrapper(Swapping())) for _ in range(2))
    load({"model": saved}, state := {})
    got.load_state_dict(state["model"])
    assert frozen(got) == frozen(saved)


class Negating(Pair):
    def state_dict(self, **options):
        return {name: -value for name, value in super().state_dict(**options).items()}

    def load_state_dict(self, state):
        return super().load_state_dict({name: -value for name, value in state.items()})


def test_compiling_does_not_switch_off_a_models_own_methods(load):
    def compiled(one):
        return torch.compile(one, backend="eager")

    saved = Negating()
    for source in (saved, compiled(saved), compiled(saved).state_dict()):
        load({"model": source}, {"model": compiled(got := Negating())})
        assert frozen(got) == frozen(saved)


def test_a_wrapper_whose_state_cannot_be_put_back_makes_a_partial_load(load):
    class Hiding(Wrapper):
        count = 0

        def state_dict(self):
            return {"count": Hiding.count, "model": super().state_dict()}

        def load_state_dict(self, state):
            Hiding.count = state["count"]
            super().load_state_dict(state["model"])

    with pytest.raises(zckpt.PartialLoadError, match=r"(?s)could not put it back.*Missing key"):
        load({"app": {"count": 5, "model": Pair("a")}}, {"app": Hiding(Pair("b"))})


def test_an_object_without_state_needs_no_entry(load):
    state = {"step": 0, "activation": nn.ReLU(), "scaler": torch.amp.GradScaler("cpu", enabled=False)}
    assert load({"step": 1}, state).missing == ()


def test_optimizer_state_follows_a_parameter_that_a_hook_renames(load):
    saved, got = Pair("ax"), Renaming()
    optimizers = [torch.optim.Adam(one.parameters()) for one in (saved, got)]
    saved.x(saved.a(torch.ones(4))).sum().backward()
    optimizers[0].step()
    states = [{"model": saved, "optim": optimizers[0]}, {"model": got, "optim": optimizers[1]}]
    assert load(*states, strict=False).missing == ("optim/state/b.weight",)  # it may as well be a new layer
    with pytest.warns(RuntimeWarning, match="'b.weight' were saved under other names"):
        load(*states)
    assert frozen(optimizers[1]) == frozen(optimizers[0])


class Scaled(Renaming):
    """Its extra state lies in a helper, and its hook changes a layer's class."""

    class Helper:
        pass

    def __init__(self, names, value):
        super().__init__(names)
        self.helper = self.Helper()
        self.helper.scale, self.helper.count = torch.full((2,), value), value

    def get_extra_state(self):
        return dict(vars(self.helper))

    def set_extra_state(self, state):
        self.helper.scale.copy_(state["scale"])
        self.helper.count = state["count"]

    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self.a.__class__ = type("Converted", (nn.Linear,), {})


@pytest.mark.parametrize("options", [{"dry_run": True}, {}], ids=str)
def test_a_rehearsal_or_an_undo_leaves_helpers_and_classes_as_they_were(load, any_size, options):
    before = frozen(got := Scaled("ab", 1.0))
    with pytest.raises(zckpt.StateMismatchError, match=r"y\.weight"):
        load({"model": Scaled("axy", 2.0)}, {"model": got}, **options)
    assert (frozen(got), type(got.a)) == (before, nn.Linear)


def test_only_the_entries_that_a_hook_sees_take_new_memory(load, monkeypatch):
    monkeypatch.setattr(trials, "MAX_BACKUP_BYTES", 0)
    saved, got = (nn.ModuleDict({"large": nn.Linear(1000, 1000), "inner": cls()}) for cls in (Pair, Swapping))
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        load({"model": saved}, {"model": got})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, *(event.cpu_memory_usage for event in profile.events())) < got.large.weight.nbytes
    assert frozen(got.large) == frozen(saved.large)


def test_hooks_work_on_sharded_models_and_on_pipeline_stages(tmp_path):
    def run(rank):
        for kind in ("swap", "rename"):
            torch.manual_seed(0)
            saved, expected, got = (model(PAIRS[kind][at]()) for at in (0, 1, 1))
            expected.load_state_dict(saved.state_dict())
            for one in (saved, expected, got):
                fully_shard(one, mesh=mesh_of(2))
            zckpt.save(tmp_path / kind, {"model": saved})
            zckpt.load(tmp_path / kind, {"model": got})
            assert frozen(got) == frozen(expected)

        saved, got = Pair("ax"[rank]), Renaming("ab"[rank]) if rank else Pair("a")
        zckpt.save(tmp_path / "stages", {"model": saved})
        with pytest.raises(zckpt.StateMismatchError, match=r"model/a\.weight: in the checkpoint"):
            zckpt.load(tmp_path / "stages", {"model": Renaming("b")})
        zckpt.load(tmp_path / "stages", {"model": got})
        assert frozen(list(got.parameters())) == frozen(list(saved.parameters()))

    on_ranks(2, run)
