import shutil

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zckpt

ARRAYS = {name: np.random.default_rng(at).normal(size=(4, 5, 6)).astype("float32") for at, name in enumerate("abc")}


@pytest.fixture(scope="module", params=["zckpt", "compressed", "safetensors", "npz"])
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("derive")
    zckpt.save(folder / "zckpt", ARRAYS, compression="zstd" if request.param == "compressed" else None)
    if request.param in ("zckpt", "compressed"):
        return folder / "zckpt"
    zckpt.convert(folder / "zckpt", folder / f"c.{request.param}")
    return folder / f"c.{request.param}"


def recipe_of(draw):
    """Random operations, which work on numpy's arrays and on saved tensors alike."""
    steps = []
    example = ARRAYS["a"]
    for _ in range(draw(st.integers(1, 5))):
        kind = draw(st.sampled_from(["index", "transpose", "concatenate", "stack", "split"]))
        axis = draw(st.integers(0, max(0, example.ndim - 1)))
        if kind == "index":
            bounds = st.none() | st.integers(-7, 7)
            terms = [st.builds(slice, bounds, bounds) | st.integers(-n, n - 1) for n in example.shape if n]
            index = draw(st.tuples(*terms[: draw(st.integers(0, len(terms)))])) if example.size else ()
            steps.append(lambda xs, index=index: [x[(*index, ..., None)][..., 0] for x in xs])
        elif kind == "transpose":
            order = draw(st.permutations(range(example.ndim)))
            steps.append(lambda xs, order=order: [np.transpose(x, order) for x in xs])
        elif kind == "stack" or not example.ndim:
            steps.append(lambda xs, axis=axis: [np.stack([x, xs[at - 1]], axis) for at, x in enumerate(xs)])
        elif kind == "concatenate":
            steps.append(lambda xs, axis=axis: [np.concatenate([xs[at - 1], x, x], axis) for at, x in enumerate(xs)])
        else:
            cut = draw(st.integers(0, 5))
            steps.append(lambda xs, axis=axis, cut=cut: [np.split(x, [cut], axis=axis)[1] for x in xs])
        example = steps[-1]([example] * 3)[0]

    def recipe(saved):
        tensors = [saved[name] for name in "abc"]
        for step in steps:
            tensors = step(tensors)
        return {"a": tensors[0], "new/b": tensors[1]}

    return recipe


@given(st.data())
def test_any_recipe_gives_what_numpy_does_in_any_box_and_dtype(source, data):
    recipe = recipe_of(data.draw)
    expected = recipe(ARRAYS)
    shape = expected["a"].shape
    corners = [sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size)))) for size in shape]
    box = (*(slice(*pair) for pair in corners), ...)
    local = np.zeros_like(expected["a"][box], order=data.draw(st.sampled_from("CF")))
    state = {
        "a": zckpt.Shard(local, shape=shape, offset=[start for start, _ in corners]),
        "new": {"b": np.zeros(shape, "float64")},
    }
    zckpt.load(source, state, derive=recipe, cast="new/b")
    np.testing.assert_array_equal(local, expected["a"][box])
    np.testing.assert_array_equal(state["new"]["b"], expected["new/b"])


def test_only_the_share_that_is_asked_for_is_read(tmp_path):
    experts = {f"e{at}": np.full((512, 512), at, "float32") for at in range(4)}
    zckpt.save(tmp_path / "c", experts)
    for other in ("e0", "e1", "e3"):
        shutil.rmtree(tmp_path / "c/arrays" / other)
    local = np.zeros((1, 256, 512), "float32")
    state = {"w": zckpt.Shard(local, shape=(4, 512, 512), offset=(2, 256, 0))}
    report = zckpt.load(tmp_path / "c", state, derive=lambda saved: {"w": np.stack(list(saved.values()))})
    assert report.bytes == local.nbytes
    assert (local == 2).all()


def test_damage_under_a_view_is_found_before_the_state_changes(tmp_path):
    zckpt.save(tmp_path / "c", ARRAYS)
    (chunk,) = (tmp_path / "c/arrays/b").glob("c.*")
    chunk.write_bytes(bytes(chunk.stat().st_size))
    state = {"w": np.ones((8, 5, 6), "float32")}
    with pytest.raises(zckpt.CorruptCheckpointError, match="'b'"):
        zckpt.load(tmp_path / "c", state, derive=lambda saved: {"w": np.concatenate([saved["a"], saved["b"]])})
    assert (state["w"] == 1).all()


def test_convert_derives_and_keeps_other_values_and_ties(source, tmp_path):
    def turn(saved):
        saved["tied"], saved["a"] = saved["a"].T, saved["a"].T
        saved["moved"] = saved.pop("b")

    zckpt.convert(source, tmp_path / "out", derive=turn, dtype="bfloat16")
    ckpt = zckpt.open(tmp_path / "out")
    assert list(ckpt) == ["a", "c", "tied", "moved"]
    assert ckpt["a"].path == ckpt["tied"].path
    np.testing.assert_array_equal(ckpt["a"], ARRAYS["a"].T.astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(ckpt["moved"], ARRAYS["b"].astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (lambda saved: {"a": saved["a"] * 2}, "can only slice"),
        (lambda saved: {"a": saved["a"].reshape(-1)}, "no 'reshape'"),
        (lambda saved: {"a": np.flip(saved["a"])}, "Cannot apply flip"),
        (lambda saved: {"a": saved["a"][::2]}, "without a step"),
        (lambda saved: {"a": np.stack([saved["a"], saved["b"].T])}, "shapes differ"),
        (lambda saved: {"a": np.stack([saved["a"], ARRAYS["b"]])}, "only join saved"),
        (lambda saved: {"a": np.split(saved["a"], 3)[0]}, "3 equal parts"),
        (lambda saved: {"a": ARRAYS["a"]}, "gave 'a' a ndarray"),
        (lambda saved: {"a": saved["a"], "a/b": saved["b"]}, "puts others below"),
        (lambda saved: {"step": saved["a"]}, "another kind of value"),
        (lambda saved: [saved["a"]], "Return a dict"),
        (lambda saved: {"a": saved["typo"]}, "typo"),
        ({"a": "b"}, "Pass a function"),
    ],
)
def test_a_recipe_that_cannot_work_says_why_and_changes_nothing(tmp_path, recipe, message):
    zckpt.save(tmp_path / "c", ARRAYS | {"step": 3})
    state = {"a": np.ones((4, 5, 6), "float32")}
    with pytest.raises(zckpt.CheckpointError, match=message):
        zckpt.load(tmp_path / "c", state, derive=recipe)
    assert (state["a"] == 1).all()
