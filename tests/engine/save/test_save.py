import numpy as np
import pytest

import zckpt
from zckpt.engine.chunks import writer
from zckpt.engine.save import planning


def test_very_many_files_bring_a_warning_that_names_the_option(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "MANY_FILES", 10)
    state = {str(at): np.full(2, at) for at in range(6)}
    with pytest.warns(RuntimeWarning, match="12 files.*packed=True"):
        zckpt.save(tmp_path / "plain", state)
    zckpt.save(tmp_path / "packed", state, packed=True)
    files = [str(path.relative_to(tmp_path / "packed")) for path in (tmp_path / "packed").rglob("*.*")]
    assert sorted(files) == ["index/00000.json", "manifest.json", "packs/00000.0.bin", "zarr.json"]


def test_a_pack_ends_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_LARGE_PACK_BYTES", 2000)
    state = {str(at): np.full(100, at) for at in range(20)}
    zckpt.save(tmp_path / "c", state, packed=True)
    assert max(path.stat().st_size for path in (tmp_path / "c/packs").iterdir()) < 2000 + 800
    assert {name: array[0] for name, array in zckpt.open(tmp_path / "c").items()} == {str(at): at for at in range(20)}
    assert zckpt.verify(tmp_path / "c").ok


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_compression_shrinks_weights(tmp_path, codec):
    weights = np.random.default_rng(0).normal(0, 0.02, 1 << 20).astype(np.float32)
    assert zckpt.save(tmp_path / "c", {"w": weights}, compression=codec).bytes < 0.97 * weights.nbytes
    assert np.array_equal(zckpt.open(tmp_path / "c")["w"][...], weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": -1}, "whole number"),
        ({"step": 1.5}, "whole number"),
        ({"compression": "gzip"}, "'zstd' or 'lz4'"),
        ({"replicas": "any"}, "'compare' or 'lowest'"),
        ({"metadata": [1]}, "Pass a dict"),
        ({"metadata": {"a": np.zeros(1)}}, "metadata/a"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(zckpt.CheckpointError, match=message):
        zckpt.save(tmp_path / "c", {"w": np.zeros(1)}, **options)
    assert not list(tmp_path.iterdir())


def test_resharding_along_an_axis_that_no_tensor_has_is_refused(tmp_path):
    zckpt.save(tmp_path / "c", {"w": np.zeros((2, 2))})
    with pytest.raises(zckpt.CheckpointError, match="No tensor has the axis"):
        zckpt.reshard(tmp_path / "c", tmp_path / "d", world_size=2, axis=2)
