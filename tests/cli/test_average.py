import copy
import os
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

import zckpt
from tests.cli.files import contents, flip
from zckpt.convert.state import means
from zckpt.format.dtypes import numpy_dtype


def save_all(*states):
    names = [f"s{number}" for number in range(len(states))]
    for step, (name, state) in enumerate(zip(names, states, strict=True)):
        zckpt.save(name, state, step=step, metadata={"name": name}, packed=True)
    return names


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "complex64"])
def test_the_mean_is_numpys_in_double_precision_whatever_the_grids_and_formats(cli, monkeypatch, dtype):
    monkeypatch.setattr(means, "_SLAB_BYTES", 64)
    real, imaginary = np.random.default_rng(0).normal(3e4, 5e3, (2, 4, 7, 10))  # a float16 sum would overflow
    terms = (real + 1j * imaginary if dtype == "complex64" else real).astype(numpy_dtype(dtype))
    save_all(*({"w": term, "scalar": term[0, 0, ...], "empty": term[:0]} for term in terms))
    zckpt.convert("s0", "zstd", compression="zstd")
    zckpt.convert("s1", "other.safetensors")
    zckpt.reshard("s2", "rows", world_size=2, rechunk=True)
    zckpt.reshard("s3", "columns", world_size=3, axis=1, rechunk=True)
    cli("average", "mean", "zstd", "other.safetensors", "rows", "columns")
    expected = terms.astype(np.complex128 if dtype == "complex64" else np.float64).mean(axis=0).astype(terms.dtype)
    mean = zckpt.open("mean")
    assert mean["w"][...].tobytes() == expected.tobytes()
    assert (mean["scalar"][()], mean["empty"].shape, mean.world_size) == (expected[0, 0], (0, 10), 3)
    assert zckpt.verify("mean").ok


@pytest.mark.skipif(np.finfo(np.longdouble).bits == 64, reason="this platform has nothing wider than float64")
def test_float64_is_summed_in_more_than_float64(cli):
    terms = np.array([[1.0, 1.5e308], [2.0**-55, 1.5e308], [-1.0, 1.5e308]])
    cli("average", "mean", *save_all(*({"w": term} for term in terms)))
    assert list(zckpt.open("mean")["w"]) == [float(sum(map(Fraction, column)) / 3) for column in terms.T]


def test_equal_sources_keep_their_bits_and_a_nan_is_warned_of(cli):
    same = {"w": np.array([0.1, -0.0, -np.inf, 1e-45], np.float32), "z": np.array([complex(np.inf, 0.1)])}
    names = save_all(*(same | {"bad": np.array([value])} for value in (1.0, np.nan, 2.0)))
    assert "NaN in 'bad'." in cli("average", "mean", *names).err
    assert all(zckpt.open("mean")[name][...].tobytes() == values.tobytes() for name, values in same.items())


def test_counters_values_optimizers_and_per_rank_values_are_the_last_sources(cli):
    def state(number):
        optim = {"state": {"w": {"exp_avg": np.full(2, number * 1.0)}} if number else {}, "param_groups": [{"lr": 1}]}
        model = {"w": np.full(2, number * 1.0), "seen": np.array(number), "mask": np.eye(2, dtype=bool)}
        return {"model": model, "optim": optim, "own": zckpt.PerRank(np.array(number * 1.0)), "lr": number / 10}

    names = save_all(state(0), state(1), state(5))
    assert cli("average", "mean", *names, "--json").json == {
        "src": names,
        "dst": "mean",
        "averaged": ["model/w"],
        "identical": ["model/mask"],
        "from_last": ["model/seen", "optim/state/w/exp_avg", "own/0"],
    }
    assert list(zckpt.open("mean")["model/w"]) == [2, 2]
    assert [one["name"] for one in cli("diff", "s2", "mean", "--json", status=1).json["differences"]] == ["model/w"]


def test_an_optimizer_is_recognised_with_flat_keys_too(cli):
    states = [
        {"w": np.ones(1), "optim": {"state.w.step": np.array(step), "param_groups.w.lr": 1}} for step in (1.0, 2.0)
    ]
    assert cli("average", "mean", *save_all(*states), "--json").json["from_last"] == ["optim/state.w.step"]


def test_names_stay_tied_only_if_they_are_tied_in_every_source(cli):
    one, three, five = np.ones(2), np.full(2, 3.0), np.full(2, 5.0)
    cli("average", "mean", *save_all({"a": one, "b": one, "c": five}, {"a": three, "b": three, "c": three}))
    mean = zckpt.open("mean")
    assert [lazy[0] for lazy in mean.values()] == [2, 2, 4]
    assert mean["a"].path == mean["b"].path


@pytest.mark.parametrize(
    ("first", "complaint"),
    [
        ({}, "x: absent vs float64[2]"),
        ({"x": np.ones(2), "y": np.ones(1)}, "y: float64[1] vs absent"),
        ({"x": np.ones((2, 1))}, "x: float64[2, 1] vs float64[2]"),
        ({"x": np.ones(2, np.float32)}, "x: float32[2] vs float64[2]"),
        ({"x": np.ones(2, np.int64)}, "x: int64[2] vs float64[2]"),
        ({"x": zckpt.PerRank(np.ones(2))}, "x: absent vs float64[2]"),
    ],
)
def test_sources_that_do_not_fit_are_refused_unless_the_last_is_to_decide(cli, first, complaint):
    names = save_all({"w": np.zeros(1), **first}, {"w": np.ones(1), "x": np.ones(2)})
    assert complaint in cli("average", "mean", *names, status=1).err
    assert sorted(os.listdir()) == names
    cli("average", "mean", *names, "--from-last", "[xy]")
    assert {name: list(lazy) for name, lazy in zckpt.open("mean").items()} == {"w": [0.5], "x": [1, 1]}


@pytest.mark.parametrize(
    "make",
    [
        lambda number: np.full((2, 2), number, np.int8),
        lambda number: np.full(2, number, numpy_dtype("float8_e4m3fn")),
        lambda number: np.full(2, number, np.uint8).view(numpy_dtype("float4_e2m1fn_x2")),
        lambda number: {"__tensor__": {"class": "Q"}, "codes": np.full(4, number, np.uint8), "scale": np.ones(1)},
    ],
    ids=["int8", "float8", "float4", "subclass"],
)
def test_quantized_weights_are_kept_if_they_are_frozen_and_else_refused(cli, make):
    save_all(*({"w": np.ones(1), "q": make(number)} for number in (1, 1, 2)))
    assert cli("average", "frozen", "s0", "s1", "--json").json["averaged"] == ["w"]
    assert "no meaningful mean" in cli("average", "mean", "s0", "s1", "s2", status=1).err
    assert not os.path.exists("mean")


def test_wrong_usage_changes_nothing(cli):
    save_all(*({"w": np.full(1, float(number)), "counts": {"n": np.array(1)}} for number in range(3)))
    before = contents(".")
    assert "two or more" in cli("average", "s0", "s1", status=2).err
    assert "already" in cli("average", "s0", "s1", "s2", status=1).err
    assert "both DST and a source" in cli("average", "s0", "./s0", "s1", "--overwrite", status=2).err
    assert "matches no tensor" in cli("average", "mean", "s0", "s1", "--from-last", "v", status=2).err
    assert "no floating-point" in cli("average", "mean", "s0", "s1", "--subtree", "counts", status=2).err
    assert "no checkpoint at" in cli("average", "mean", "s9", "s1", status=1).err
    assert contents(".") == before
    cli("average", "s0", "s1", "s2", "--overwrite")
    assert zckpt.open("s0")["w"][0] == 1.5


@pytest.mark.parametrize("damaged", ["s0/packs/00000.0.bin", "s1/packs/00000.0.bin", "first.npz", "last.npz"])
def test_damage_in_any_source_leaves_no_average(cli, damaged):
    state = {"w": np.ones(300_000)}
    for name in ("first.npz", "last.npz"):
        np.savez(name, **state)
    names = ["first.npz", *save_all(state, state), "last.npz"]
    flip(damaged)
    assert cli("average", "mean", *names, "--json", status=1).json["error"]["type"] == "CorruptCheckpointError"
    assert sorted(os.listdir()) == sorted(names)


def test_memory_grows_neither_with_a_tensor_nor_with_the_sources(cli, monkeypatch):
    values = np.ones((4096, 2048), np.float32)
    zckpt.save("a", {"x": values})
    monkeypatch.setenv("ZCKPT_THREADS", "1")
    monkeypatch.setattr(means, "_SLAB_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        cli("average", "mean", *["a"] * 6)
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()


def test_the_average_of_a_run_loads_into_the_model_and_is_torchs_own_in_float64(cli):
    torch = pytest.importorskip("torch")

    def build():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return {"model": model, "optim": torch.optim.Adam(model.parameters(), 0.1), "rng": zckpt.RngState()}

    state, history = build(), []
    for step in range(3):
        state["model"](torch.randn(8, 4)).square().sum().backward()
        state["optim"].step()
        zckpt.save(f"s{step}", state, packed=True)
        history.append(copy.deepcopy(state["model"].state_dict()))
    expected = {name: torch.stack([one[name].double() for one in history]).mean(0).float() for name in history[0]}
    expected["1.num_batches_tracked"] = torch.tensor(3)

    cli("average", "mean", "s0", "s1", "s2")
    cli("average", "mean.safetensors", "s0", "s1", "s2", "--subtree", "model")
    resumed, exported = build(), build()["model"]
    zckpt.load("mean", resumed)
    zckpt.load("mean.safetensors", {"model": exported})
    for model in (resumed["model"], exported):
        torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
    torch.testing.assert_close(resumed["optim"].state_dict()["state"], state["optim"].state_dict()["state"])


def test_from_last_takes_neither_half_of_a_tie_nor_codes_without_their_scales(cli):
    def state(number):
        tied = np.full(2, number * 1.0)
        quantized = {"fc.weight": np.full((2, 2), number, np.int8), "fc.weight_scale": np.full(2, 1 / number)}
        return {"embed": tied, "head": tied, "fc.bias": np.full(2, number * 1.0), **quantized}

    command = ["average", "mean", *save_all(state(1), state(2)), "--from-last"]
    assert "'fc.weight_scale', which seems to be its scale" in cli(*command, "fc.weight", status=2).err
    assert "'embed', which is tied" in cli(*command, "fc.weight*", "--from-last", "head", status=2).err
    cli(*command, "fc.weight*")
    assert [lazy[...].flat[0] for lazy in zckpt.open("mean").values()] == [1.5, 1.5, 1.5, 2, 0.5]


def test_a_step_that_was_set_aside_is_warned_of(cli):
    names = ["step_00000001", "step_00000002.rolled-back-0123abcd"]
    for name in names:
        zckpt.save(name, {"w": np.ones(1)})
    assert f"found corrupt: '{names[1]}'." in cli("average", "mean", *names).err
