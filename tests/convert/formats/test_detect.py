import gzip
import json
import os
import pickle
import re

import numpy as np
import pytest

import zckpt
from tests.convert.samples import needs_torch, plain, random_array, saved
from tests.support.places import Place, on_both, place  # noqa: F401

STATE = {"w": random_array("float32", (1024, 512)), "other": random_array("float32", (512, 512), 1)}
SINGLE_FILES = ["safetensors", "npz", pytest.param("torch", marks=needs_torch)]


def safetensors_of(value):
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes([value])


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Gives the path of STATE in a format."""
    folder = tmp_path_factory.mktemp("exports")
    zckpt.save(folder / "source", STATE)

    def export(to):
        if not (folder / to).exists():
            zckpt.convert(folder / "source", folder / to, to=to, max_shard_size="2MiB" if to == "hf" else None)
        return folder / to

    return export


def uploaded(path, server):
    url = server.new_url()
    for file in path.iterdir() if path.is_dir() else [path]:
        server.put(f"{url}/{file.name}", file.read_bytes())
    return url if path.is_dir() else f"{url}/{path.name}"


def fetched(proxy, read):
    """What a call returns, and the number and the bytes of its requests."""
    proxy.requests.clear()
    result = read()
    return result, len(proxy.requests), sum(request.received for request in proxy.requests)


@pytest.mark.parametrize("to", [*SINGLE_FILES, "hf"])
def test_a_source_in_a_bucket_gives_only_the_ranges_that_are_needed(exports, tmp_path, s3, proxy, to):
    url, options = uploaded(exports(to), s3), {"storage_options": proxy.options}
    source, requests, size = fetched(proxy, lambda: zckpt.open(url, **options))
    assert (requests <= 14, size < 100_000) == (True, True), (requests, size)

    rows, requests, size = fetched(proxy, lambda: source["w"][256:512])
    assert plain(rows) == plain(STATE["w"][256:512])
    assert (requests <= 2, size < rows.nbytes + 20_000) == (True, True), (requests, size)

    columns, requests, size = fetched(proxy, lambda: source["w"][:512, 128:256])
    assert plain(columns) == plain(STATE["w"][:512, 128:256])
    assert (requests, size < STATE["w"][:512].nbytes) == (1, True)

    target = {"other": np.zeros_like(STATE["other"])}
    _, _, size = fetched(proxy, lambda: zckpt.load(url, target, include="other", **options))
    assert plain(target["other"]) == plain(STATE["other"])
    assert size < STATE["other"].nbytes + 100_000, "a member is downloaded once for its checksum and its values"

    zckpt.convert(url, tmp_path / "back", **options)
    assert saved(tmp_path / "back") == plain(STATE)


def test_a_file_in_a_bucket_needs_no_right_to_list(exports, s3, proxy):
    url = uploaded(exports("safetensors"), s3)
    proxy.rule = lambda request: "403" if "list-type" in request.query or "manifest" in request.path else None
    assert list(zckpt.open(url, storage_options=proxy.options)) == list(STATE)


@pytest.mark.parametrize("to", SINGLE_FILES[1:])
def test_a_checksum_is_tested_whenever_its_member_is_read_whole(exports, tmp_path, to):
    data = bytearray(exports(to).read_bytes())
    data[data.index(STATE["w"][1000].tobytes())] ^= 1
    (file := tmp_path / "damaged").write_bytes(data)
    target = {name: np.zeros_like(array) for name, array in STATE.items()}
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"damaged is damaged.*CRC-32"):
        zckpt.load(file, target)
    assert not any(array.any() for array in target.values())
    zckpt.load(file, target, include="other")
    assert plain(zckpt.open(file)["w"][:512]) == plain(STATE["w"][:512])


@pytest.mark.parametrize("to", SINGLE_FILES)
def test_a_truncated_file_is_named_and_changes_nothing(exports, tmp_path, to):
    (file := tmp_path / "cut").write_bytes(exports(to).read_bytes()[:-300])
    target = {name: np.zeros_like(array) for name, array in STATE.items()}
    with pytest.raises(zckpt.CorruptCheckpointError, match=re.escape(f"{file} is damaged")):
        zckpt.load(file, target)
    assert not any(array.any() for array in target.values())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (bytes(4096), "begins with zeros"),
        (b"\n<!DOCTYPE html><title>Sign in", "is a web page"),
        (b"GGUF\x03\0\0\0", "is a GGUF file"),
        (gzip.compress(b"x", mtime=0), "is compressed with gzip"),
        (pickle.dumps({}), "is a pickle that torch.save did not write"),
        (b"hello", "is damaged, or in none.*begins with b'hello'"),
        (b"version https://git-lfs.github.com/spec/v1\n", ".*LFS"),
    ],
)
def test_an_unknown_file_is_named_with_what_it_is(tmp_path, content, cause):
    (tmp_path / "model.safetensors").write_bytes(content)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(zckpt.CorruptCheckpointError, match=rf"model\.safetensors {cause}"):
            zckpt.open(path)


@on_both
def test_a_missing_path_is_not_found(place, tmp_path):  # noqa: F811
    for name in ("none", "none.safetensors"):
        with pytest.raises(zckpt.CheckpointNotFoundError, match="There is no checkpoint"):
            zckpt.load((place / name).url, {}, **place.options)
        with pytest.raises(zckpt.CheckpointNotFoundError, match="There is no checkpoint"):
            zckpt.convert((place / name).url, tmp_path / "out", **place.options)


@on_both
@pytest.mark.parametrize("packed", [False, True])
def test_a_checkpoint_that_lost_its_manifest_is_not_taken_for_the_weights_beside_it(place, tmp_path, packed):  # noqa: F811
    zckpt.save(place.url, {"w": np.ones(1, "u1")}, packed=packed, **place.options)
    (place / "model.safetensors").write(safetensors_of(9))
    assert zckpt.open(place.url, **place.options)["w"][0] == 1
    for lost in ("manifest.json", "index/00000.json", "zarr.json"):
        (place / lost).delete()
        with pytest.raises(zckpt.CheckpointNotFoundError):
            zckpt.load(place.url, {"w": np.zeros(1, "u1")}, **place.options)
        with pytest.raises(zckpt.CheckpointNotFoundError):
            zckpt.convert(place.url, tmp_path / "out", **place.options)
    assert zckpt.open((place / "model.safetensors").url, **place.options)["w"][0] == 9


@on_both
def test_another_tools_manifest_does_not_hide_the_weights(place):  # noqa: F811
    (place / "manifest.json").write(b'{"files": []}')
    (place / "model.safetensors").write(safetensors_of(9))
    assert zckpt.open(place.url, **place.options)["w"][0] == 9


def test_a_runs_directory_is_not_taken_for_an_export_in_it(tmp_path):
    zckpt.save(tmp_path / "step_00000001", {"w": np.ones(1, "u1")})
    (tmp_path / "final.safetensors").write_bytes(safetensors_of(9))
    with pytest.raises(zckpt.CheckpointNotFoundError, match="run's directory"):
        zckpt.load(tmp_path, {"w": np.zeros(1, "u1")})


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5", "onnx/model.onnx"],
        ["model.safetensors", "consolidated.safetensors", "adapter_model.safetensors"],
        ["pytorch_model.bin", "model.fp16.safetensors", "flax_model.msgpack"],
        ["model.fp16.safetensors", "pytorch_model.fp16.bin", "._model.safetensors"],
        ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors"],
        ["adapter_model.safetensors", "adapter_model.bin", "training_args.bin"],
        ["adapter_model.bin", "training_args.bin", "optimizer.pt"],
    ],
)
def test_a_load_takes_the_first_of_these_files(tmp_path, caplog, names):
    for number, name in enumerate(names):
        Place(str(tmp_path / name)).write(safetensors_of(number))
    assert zckpt.open(tmp_path)["w"][0] == 0
    assert len(caplog.messages) == ("adapter_model.safetensors" in names[1:])


def test_a_conversion_takes_the_only_safetensors_and_names_the_rest(tmp_path, caplog):
    for number, name in enumerate(["mine.safetensors", "pytorch_model.bin"]):
        Place(str(tmp_path / "hf" / name)).write(safetensors_of(number))
    zckpt.convert(tmp_path / "hf", tmp_path / "out")
    assert zckpt.open(tmp_path / "out")["w"][0] == 0
    assert "not 'pytorch_model.bin'" in caplog.text


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["config.json", "tf_model.h5", "model.onnx"], "does not read: 'model.onnx', 'tf_model.h5'"),
        (["model_index.json"], "Name the folder of one"),
        (["model.fp16.safetensors", "model.bf16.safetensors"], "several checkpoints"),
        (["pytorch_model-00001-of-00002.bin"], "not their index"),
        (["epoch=1.ckpt"], "Name a file in it: 'epoch=1.ckpt'"),
        (["latest_checkpointed_iteration.txt"], "a run of Megatron"),
        (["common.pt", "metadata.json"], "save it as 'torch_dist'"),
    ],
)
def test_a_folder_without_clear_weights_says_what_it_has(tmp_path, names, words):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(zckpt.CheckpointError, match=words):
        zckpt.open(tmp_path)


def test_a_link_into_the_hubs_cache_keeps_its_name_and_its_neighbours(tmp_path):
    index = json.dumps({"weight_map": {"w": "model.fp16-00001-of-00001.safetensors"}}).encode()
    files = {"model.safetensors.index.fp16.json": index, "model.fp16-00001-of-00001.safetensors": safetensors_of(9)}
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    for number, (name, content) in enumerate((files | {"cut.safetensors": safetensors_of(9)[:-1]}).items()):
        Place(str(tmp_path / f"blobs/{number}")).write(content)
        os.symlink(f"../../blobs/{number}", snapshot / name)
    (tmp_path / "mine").symlink_to(snapshot / "model.safetensors.index.fp16.json")
    assert zckpt.open(tmp_path / "mine")["w"][0] == 9
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"abc/cut\.safetensors is damaged"):
        zckpt.open(snapshot / "cut.safetensors")
