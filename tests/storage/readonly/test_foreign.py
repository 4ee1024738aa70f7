"""Files in other formats on web servers and in zips. They have no digests, so their versions and CRCs must serve."""

import os
import pickle
import zipfile

import numpy as np
import pytest

import zckpt
from tests.storage.readonly.samples import flip
from tests.support.web import WebServer, answer_with
from zckpt.convert.sources import AnySource
from zckpt.engine.load import sources

SIZE = 200_000


@pytest.fixture
def web(tmp_path):
    with WebServer(tmp_path) as server:
        yield server


def publish(folder, value):
    """The same names and sizes for each value, as two steps of one run have."""
    state = {"a": np.full(SIZE, value, np.float32), "b": np.random.default_rng(value).random(SIZE, np.float32)}
    zckpt.save(folder / "source", state, overwrite=True)
    zckpt.convert(folder / "source", folder / "w.safetensors", overwrite=True)
    zckpt.convert(folder / "source", folder / "hf", to="hf", max_shard_size=4 * SIZE + 1000, overwrite=True)
    with zipfile.ZipFile(folder / "w.zip", "w") as archive:
        archive.write(folder / "w.safetensors", "w.safetensors")
    return state


@pytest.mark.parametrize("name", ["w.safetensors", "hf/model.safetensors.index.json", "w.zip/w.safetensors"])
@pytest.mark.parametrize("is_local", [False, True])
def test_an_unpickled_array_never_has_the_values_of_a_later_file(web, tmp_path, name, is_local):
    publish(tmp_path, 1)
    pickled = pickle.dumps(zckpt.open(f"{tmp_path if is_local else web.url}/{name}")["a"])
    assert pickle.loads(pickled)[-1] == 1
    index = tmp_path / "hf/model.safetensors.index.json"
    status = index.stat()
    publish(tmp_path, 2)
    os.utime(index, ns=(status.st_atime_ns, status.st_mtime_ns))  # an upload passes over what has not changed
    with pytest.raises(zckpt.CheckpointError, match="replaced"):
        pickle.loads(pickled)[-1]


def test_ranks_that_opened_different_versions_of_a_url_do_not_agree(web, tmp_path):
    def outline(path):
        reader = AnySource(trust_pickle=False)
        storage = reader.locate(path, None)
        return sources._outline_of(reader.open(storage), storage)

    publish(tmp_path, 1)
    first, on_disk = outline(f"{web.url}/w.safetensors"), outline(tmp_path / "w.safetensors")
    assert outline(f"{web.url}/w.safetensors") == first
    publish(tmp_path, 2)
    assert outline(f"{web.url}/w.safetensors") != first
    assert outline(tmp_path / "w.safetensors") == on_disk  # each machine may have a copy of its own


def test_a_server_that_gives_no_version_is_warned_of(web, tmp_path, caplog):
    publish(tmp_path, 1)
    zckpt.open(f"{web.url}/w.safetensors")
    assert "ETag" not in caplog.text
    data = (tmp_path / "w.safetensors").read_bytes()
    web.rule = lambda request: answer_with(data, request) if request.path == "/w.safetensors" else web.plain(request)
    assert zckpt.open(f"{web.url}/w.safetensors")["a"][0] == 1
    assert "ETag" in caplog.text


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_damaged_file_in_a_zip_gives_no_value(web, tmp_path, method):
    state = publish(tmp_path, 1)
    with zipfile.ZipFile(tmp_path / "w.zip", "w", method, compresslevel=0) as archive:
        archive.write(tmp_path / "w.safetensors", "w.safetensors")
    np.testing.assert_equal(zckpt.open(f"{web.url}/w.zip/w.safetensors")["b"][:], state["b"])
    flip(tmp_path / "w.zip", 1000)
    for place in (tmp_path, web.url):
        with pytest.raises(zckpt.CorruptCheckpointError, match="The zip is damaged"):
            zckpt.open(f"{place}/w.zip/w.safetensors")["a"][:1000]


def test_a_zip_of_weights_is_refused_with_the_path_that_works(tmp_path):
    publish(tmp_path, 1)
    with pytest.raises(zckpt.CheckpointError, match=r"such as .*w\.zip/w\.safetensors"):
        zckpt.open(tmp_path / "w.zip")
