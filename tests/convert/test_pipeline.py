import contextlib
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest

import zckpt
from tests.convert.samples import FOREIGN, files_below, needs_torch, plain, random_array, saved, training_state
from zckpt.convert import run_conversion
from zckpt.convert.state import contents
from zckpt.engine.state.tensors import describe_array
from zckpt.errors import UnsupportedValueError, UsageError
from zckpt.format.dtypes import UNPACKED, numpy_dtype
from zckpt.format.sealing import seal
from zckpt.plan.ownership import whole_layout


@pytest.fixture
def source(tmp_path):
    zckpt.save(tmp_path / "source", training_state(), step=7, metadata={"run": "a", "loss": 0.5})
    return tmp_path / "source"


@pytest.mark.parametrize("to", FOREIGN)
def test_a_round_trip_keeps_values_types_ties_step_and_metadata(source, tmp_path, to):
    zckpt.convert(source, tmp_path / "foreign", to=to, **({"max_shard_size": 100} if to == "hf" else {}))
    zckpt.convert(tmp_path / "foreign", tmp_path / "back")
    back = zckpt.open(tmp_path / "back")
    assert saved(tmp_path / "back") == plain(training_state())
    assert (back.step, back.metadata["run"], back.metadata["loss"]) == (7, "a", 0.5)
    assert [path.name for path in (tmp_path / "back/arrays/model").glob("[eh]*")] == ["embed"]


@pytest.mark.parametrize("to", FOREIGN)
def test_every_dtype_and_shape_comes_back_bit_for_bit_through_small_slabs(tmp_path, monkeypatch, to):
    monkeypatch.setattr(contents, "_SLAB_ELEMENTS", 7)
    dtypes = [dtype for dtype in UNPACKED if dtype != "complex128" or to not in ("safetensors", "hf")]
    state = {dtype: random_array(dtype, (3, 5)) for dtype in dtypes}
    state |= {str(shape): random_array("int16", shape) for shape in [(), (0,), (2, 0, 3), (1, 1), (2, 3, 11)]}
    zckpt.save(tmp_path / "source", state, packed=True)
    zckpt.convert(tmp_path / "source", tmp_path / "foreign", to=to)
    zckpt.convert(tmp_path / "foreign", tmp_path / "back", packed=True)
    assert saved(tmp_path / "back") == plain(state)


@pytest.mark.parametrize("to", ["zckpt", *FOREIGN])
def test_progress_runs_from_zero_to_the_total(source, tmp_path, to):
    heard = []
    run_conversion(source, tmp_path / "out", to=to, dtype="float64", progress=lambda *pair: heard.append(pair))
    total = 24 * 8 * (2 if to in ("safetensors", "hf", "npz") else 1) + 8 + 5 * 8 + 24 * 8
    assert (heard[0], heard[-1]) == ((0, total), (total, total))
    assert heard == sorted(heard)


def test_the_name_decides_the_target_and_the_content_the_source(source, tmp_path):
    zckpt.convert(source, tmp_path / "out.NPZ")
    (tmp_path / "out.NPZ").rename(tmp_path / "lying.safetensors")
    assert "model/embed" in np.load(tmp_path / "lying.safetensors")
    zckpt.convert(f"file://{tmp_path}/lying.safetensors", tmp_path / "step_1.5")
    assert saved(tmp_path / "step_1.5") == plain(training_state())


@pytest.mark.parametrize(
    ("subtree", "expected"),
    [
        ("app", {"layer.0.w": 1, "layer.1.w": 2, "lr": 3}),
        ("app/layer", {"0.w": 1, "1.w": 2}),
        ("/app/lr/", {"lr": 3}),
        ("a/b", {"c": 4}),
        ("a/b/c", {"c": 4}),
        ("list/1", {5: 6}),
    ],
)
def test_a_subtree_loses_its_prefix(tmp_path, subtree, expected):
    state = {"app": {"layer.0.w": 1, "layer.1.w": 2, "lr": 3}, "a/b": {"c": 4}, "list": [0, {5: 6}]}
    zckpt.save(tmp_path / "source", state)
    zckpt.convert(tmp_path / "source", tmp_path / "out", subtree=subtree)
    assert zckpt.open(tmp_path / "out").state == expected


def test_a_cast_leaves_integers_and_step_counts_alone_and_reports_overflow(tmp_path, caplog):
    state = {
        "fits": np.array([1.0, 1 / 3, np.inf, np.nan], "float32"),
        "large": np.array([1e6], "float64"),
        "ids": np.arange(3),
        "wave": np.ones(2, "complex64"),
        "adam": {"step": np.array(70_001, "float32")},
    }
    zckpt.save(tmp_path / "source", state)
    zckpt.convert(tmp_path / "source", tmp_path / "out", dtype=np.float16)
    cast = {"fits": state["fits"].astype("float16"), "large": np.array([np.inf], "float16")}
    assert saved(tmp_path / "out") == plain(state | cast)
    assert caplog.messages == ["Values that float16 cannot hold became inf or NaN in 'large'."]


def test_packing_and_compression_stay_as_they_are_unless_asked_for(source, tmp_path):
    def layout(name):
        manifest = (tmp_path / name / "manifest.json").read_text()
        assert saved(tmp_path / name) == plain(training_state())
        return (tmp_path / name / "packs").exists(), '"compression":"zstd"' in manifest

    zckpt.convert(source, tmp_path / "a", packed=True)
    zckpt.convert(tmp_path / "a", tmp_path / "b", compression="zstd")
    zckpt.convert(tmp_path / "b", tmp_path / "c", packed=False)
    zckpt.convert(tmp_path / "c", tmp_path / "d", compression="none")
    assert list(map(layout, "abcd")) == [(True, False), (True, True), (False, True), (False, False)]


@needs_torch
def test_owners_and_per_rank_values_survive_a_subtree_and_a_cast(tmp_path, caplog):
    from tests.support.ranks import on_ranks

    weight = np.arange(14, dtype="float32").reshape(7, 2)

    def state_of(rank, dtype, fill):
        start, stop = (0, 4) if rank == 0 else (4, 7)
        shard = zckpt.Shard((weight[start:stop] * fill).astype(dtype), shape=(7, 2), offset=(start, 0))
        return {"w": shard, "own": zckpt.PerRank({"n": rank * fill, "t": np.full(2, rank * fill)})}

    def job(rank):
        zckpt.save(tmp_path / "source", {"app": state_of(rank, "float32", 1), "other": 1}, step=3)
        if rank == 0:  # alone, although a process group is running
            zckpt.convert(tmp_path / "source", tmp_path / "out", subtree="app", dtype="bf16", compression="lz4")
        import torch.distributed

        torch.distributed.barrier()
        zckpt.load(tmp_path / "out", state := state_of(rank, numpy_dtype("bfloat16"), 0))
        return state["w"].local.tolist(), state["own"].value["n"], state["own"].value["t"].tolist()

    assert on_ranks(2, job) == [(weight[:4].tolist(), 0, [0, 0]), (weight[4:].tolist(), 1, [1, 1])]
    out = zckpt.open(tmp_path / "out")
    assert (out.step, out.regions("w")) == (3, zckpt.open(tmp_path / "source").regions("app/w"))
    assert zckpt.verify(tmp_path / "out").ok

    zckpt.convert(tmp_path / "source", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["app/own/1/t"].tolist() == [1, 1]
    assert "lists with an entry per rank: 'app/own'" in caplog.text


@pytest.mark.parametrize(
    ("dst", "options", "words"),
    [
        ("out", {"to": "onnx"}, "Use one of zckpt, safetensors"),
        ("out.npz", {"packed": False}, "packed applies to the format zckpt"),
        ("out.safetensors", {"compression": "zstd"}, "compression applies"),
        ("out", {"compression": "gzip"}, "Use 'zstd'"),
        ("out", {"max_shard_size": "1GB"}, "--to hf"),
        ("out", {"to": "hf", "max_shard_size": "lots"}, "such as '5GB'"),
        ("out", {"to": "hf", "max_shard_size": 0}, "such as '5GB'"),
        ("out", {"dtype": "int8"}, "bfloat16"),
        ("out", {"dtype": 3}, "bfloat16"),
        ("out", {"trust_pickle": "no"}, "True or False"),
        ("out", {"subtree": ""}, "such as 'model'"),
        ("out", {"subtree": "modle"}, "'model', 'optim'"),
        ("out", {"subtree": "best/deeper"}, "no subtree"),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_is_written(source, tmp_path, dst, options, words):
    with pytest.raises(UsageError, match=words):
        zckpt.convert(source, tmp_path / dst, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (None, zckpt.CheckpointNotFoundError, "no checkpoint"),
        (b"", zckpt.CorruptCheckpointError, "none of the formats"),
        (b"<html>Sign in</html>", zckpt.CorruptCheckpointError, "none of the formats"),
        (b'{"hidden_size": 8}', zckpt.CorruptCheckpointError, "not an index"),
        (b"version https://git-lfs.github.com/spec/v1\n", zckpt.CorruptCheckpointError, "git lfs pull"),
    ],
)
def test_a_source_that_is_no_checkpoint_is_named(tmp_path, content, error, words):
    if content is not None:
        (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(error, match=words):
        zckpt.convert(tmp_path / "model.safetensors", tmp_path / "out")


@pytest.mark.parametrize(
    ("to", "state"),
    [
        ("safetensors", {"wave": np.ones(1, "complex128")}),
        ("safetensors", {"__metadata__": np.ones(1)}),
        ("npz", {"a\0b": np.ones(1)}),
        pytest.param("dcp", {"a.b": 1, "a": {"b": 2}}, marks=needs_torch),
    ],
)
def test_what_the_target_cannot_hold_is_refused(tmp_path, to, state):
    zckpt.save(tmp_path / "source", state)
    with pytest.raises(UnsupportedValueError, match="another format"):
        zckpt.convert(tmp_path / "source", tmp_path / "out", to=to)


@pytest.mark.parametrize("to", FOREIGN)
def test_a_damaged_checkpoint_is_not_exported(source, tmp_path, to):
    (source / "arrays/layers/0/c.0.0.0").write_bytes(bytes(24 * 8))
    with pytest.raises(zckpt.CorruptCheckpointError, match="layers/0"):
        zckpt.convert(source, tmp_path / "out", to=to)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("to", FOREIGN)
def test_damage_to_a_foreign_file_raises_a_checkpoint_error(tmp_path, to):
    """A flipped bit may go unnoticed only where it is harmless, or where the format has no checksum."""
    state = {"w": random_array("float32", (4, 30)), "n": {"lr": 0.5}}
    zckpt.save(tmp_path / "source", state)
    (foreign := tmp_path / "foreign").mkdir()
    zckpt.convert(tmp_path / "source", foreign / "out", to=to)
    rng, refused = np.random.default_rng(0), 0
    for name, data in sorted(files_below(foreign).items()):
        for at in rng.integers(0, len(data), 20) if data else ():
            flipped = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
            for damaged in (flipped, data[:at]):
                (foreign / name).write_bytes(damaged)
                try:
                    zckpt.convert(foreign / "out", tmp_path / "back", packed=True, overwrite=True)
                except zckpt.CheckpointError:
                    refused += 1
                    continue
                if to in ("npz", "torch") or name.endswith(".distcp"):
                    assert plain(zckpt.open(tmp_path / "back")["w"]) == plain(state["w"])
            (foreign / name).write_bytes(data)
    assert refused >= 20


def test_a_source_that_changes_meanwhile_is_refused(source, tmp_path):
    zckpt.convert(source, file := tmp_path / "in.safetensors")

    def replace(done, total):
        if not done:
            (tmp_path / "new").write_bytes(file.read_bytes())
            (tmp_path / "new").replace(file)

    with pytest.raises(zckpt.CheckpointError, match="changed while it was being read"):
        run_conversion(file, tmp_path / "out", progress=replace)


def test_safetensors_and_npz_need_no_torch(source, tmp_path):
    script = """
import sys
import zckpt
assert "zckpt.convert.pipeline" not in sys.modules
sys.modules["torch"] = sys.modules["safetensors"] = None
zckpt.convert("source", "a.safetensors")
zckpt.convert("a.safetensors", "b.npz")
zckpt.convert("b.npz", "c", to="hf")
zckpt.convert("c", "d")
try:
    zckpt.convert("d", "e.pt")
except zckpt.CheckpointError as error:
    print(error)
"""
    root = str(Path(zckpt.__file__).parents[1])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r})\n{script}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "needs torch" in done.stdout, done.stderr
    assert saved(tmp_path / "d") == plain(training_state())


def test_a_zckpt_checkpoint_may_lie_in_a_bucket(source, tmp_path, s3):
    url = s3.new_url()
    zckpt.convert(source, tmp_path / "a.safetensors")
    zckpt.convert(tmp_path / "a.safetensors", url, storage_options=s3.options)
    assert zckpt.verify(url, storage_options=s3.options).ok
    zckpt.convert(url, tmp_path / "b.safetensors", storage_options=s3.options)
    zckpt.convert(tmp_path / "b.safetensors", tmp_path / "back")
    assert saved(tmp_path / "back") == plain(training_state())
    with pytest.raises(UsageError, match="is a URL"):
        zckpt.convert(source, f"{url}/out.npz", storage_options=s3.options)


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensor", "model.H5", "step.1000", "model.v2", "run.zckpt"])
def test_an_unknown_file_type_gives_a_checkpoint_and_a_warning(source, tmp_path, caplog, name):
    zckpt.convert(source, tmp_path / name)
    assert zckpt.open(tmp_path / name).step == 7
    assert ("safetensors (.safetensors), npz" in caplog.text) == name.endswith(("gguf", "safetensor", "H5"))
    caplog.clear()
    zckpt.convert(source, tmp_path / name, to="zckpt", overwrite=True)
    assert caplog.messages == []


def test_what_a_result_lacks_is_named(tmp_path, caplog):
    zckpt.save(source := tmp_path / "source", {"model": {"fc.weight": np.zeros(0)}, "model.ema": 1})
    (source / "config.json").write_text("{}")
    zckpt.convert(source, tmp_path / "out.npz", subtree="model")
    for words in ("not 'config.json'", "left out: 'model.ema'", "no elements in the source: 'fc.weight'"):
        assert words in caplog.text


def test_a_flat_state_keeps_its_ties(tmp_path):
    zckpt.save(tmp_path / "source", {"a": (tied := np.ones(2)), "b": tied})
    zckpt.convert(tmp_path / "source", tmp_path / "out.safetensors")
    zckpt.convert(tmp_path / "out.safetensors", tmp_path / "back")
    assert [path.name for path in (tmp_path / "back/arrays").glob("?")] == ["a"]


@contextlib.contextmanager
def resealed(path):
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["manifest_sha256"]
    yield manifest
    (path / "manifest.json").write_bytes(seal(json.dumps(manifest).encode()))


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"compression": "lz4"}, {"to": "npz"}])
def test_chunks_that_a_manifest_only_claims_are_refused_before_they_are_planned(tmp_path, options):
    zckpt.save(tmp_path / "source", {"w": np.ones(1, "float32")})
    count = 1 << 24
    with resealed(tmp_path / "source") as manifest:
        manifest["tensors"]["w"] |= {"shape": [count], "chunks": [1]}
        manifest |= {"layouts": [msgspec.to_builtins(whole_layout((count,), [0]))], "writers": [[[0, 0, 1, count]]]}
    tracemalloc.start()
    try:
        with pytest.raises(zckpt.CorruptCheckpointError, match="no entry for chunk"):
            zckpt.convert(tmp_path / "source", tmp_path / "out", **options)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@needs_torch
def test_rank_copies_placements_and_the_optimizers_class_survive_a_subtree_and_a_cast(tmp_path, caplog):
    import torch

    from tests.support.ranks import on_ranks

    def job(rank):
        from torch.distributed.fsdp import fully_shard

        model = torch.nn.Linear(2, 2)
        scale = describe_array(np.full(2, rank + 1, "float32"), "scale")
        scale.lowest = scale.keeps_rank_copies = True
        optim = torch.optim.AdamW(fully_shard(model).parameters())
        zckpt.save(tmp_path / "source", {"app": {"model": model, "optim": optim, "scale": scale}})

    on_ranks(2, job)
    zckpt.convert(tmp_path / "source", tmp_path / "out", subtree="app", dtype="float64")
    assert zckpt.verify(tmp_path / "out").ok
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["tensors"]["model/weight"]["placements"] == [0]
    assert manifest["state"]["optim"]["class"] == "torch.optim.adamw.AdamW"
    held = manifest["rank_copies"]["scale"]["held"]
    values = [np.fromfile(tmp_path / "out" / manifest["tensors"][one["tensor"]]["path"] / "c.0") for one in held]
    assert ([one["ranks"][0][0] for one in held], np.stack(values).tolist()) == ([0, 1], [[1, 1], [2, 2]])
    assert "rank copies" not in caplog.text

    zckpt.convert(tmp_path / "out", tmp_path / "out.pt")
    exported = torch.load(tmp_path / "out.pt")
    assert (exported["scale"].tolist(), list(exported["optim"])) == ([1, 1], ["state", "param_groups"])
    assert "only the lowest rank's is written: 'scale'" in caplog.text


def test_a_tensor_outside_the_state_is_named(tmp_path, caplog):
    zckpt.save(tmp_path / "source", {"w": np.ones(1), "stray": np.ones(1), "own": zckpt.PerRank(np.ones(1))})
    with resealed(tmp_path / "source") as manifest:
        del manifest["state"]["stray"]
    zckpt.convert(tmp_path / "source", tmp_path / "out", dtype="float32")
    assert caplog.messages == ["Nothing in the state refers to these tensors, which are not converted: 'stray'."]
