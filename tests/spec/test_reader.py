"""What the conformance runner does not ask of the reference reader. Nothing here uses the package."""

import copy
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from spec import reader
from spec.conformance.run import GOLDEN, derive, read_json

NARROW = ["bfloat16", *reader.FLOAT8_DTYPES]


def documents(base):
    """A golden checkpoint's manifest and parts, by file."""
    files = [GOLDEN / base / "manifest.json", *sorted((GOLDEN / base / "index").iterdir())]
    return {file.relative_to(GOLDEN / base).as_posix(): read_json(file) for file in files}


def write_parts(folder, parts):
    """Returns their part records."""
    records = []
    for file, part in parts.items():
        data = json.dumps(part).encode()
        (folder / file).write_bytes(data)
        records.append({"rank": int(Path(file).stem), "size": len(data), "sha256": hashlib.sha256(data).hexdigest()})
    return records


def write_manifest(folder, manifest):
    members = {key: value for key, value in manifest.items() if key != "manifest_sha256"}
    rest = f'",{json.dumps(members)[1:]}'.encode()
    (folder / "manifest.json").write_bytes(b'{"manifest_sha256":"' + hashlib.sha256(rest).hexdigest().encode() + rest)


def one_pack(folder, data, dtype, shape, chunks, count=1):
    """A checkpoint with the tensor "t", whose `count` chunks all claim the same bytes."""
    for name in ("index", "packs"):
        (folder / name).mkdir()
    (folder / "packs/0.bin").write_bytes(data)
    entry = {"file": "packs/0.bin", "offset": 0, "length": len(data), "sha256": [hashlib.sha256(data).hexdigest()]}
    entries = [entry | {"chunk": [at] * len(shape)} for at in range(min(count, 100))]
    record = {"dtype": dtype, "shape": shape, "chunks": chunks, "path": "arrays/t", "writers": 0}
    manifest = documents("blocks")["manifest.json"] | {"tensors": {"t": record}, "block_size": 2**22}
    manifest["writers"] = [[[0, 0, 1, count]] if count else []]
    manifest["parts"] = write_parts(folder, {"index/00000.json": {"arrays": {"arrays/t": entries}}})
    write_manifest(folder, manifest)
    return folder


def refusal(path, name):
    with pytest.raises(reader.CheckpointError) as caught:
        reader.read(path, name)
    return f"{caught.value.kind}: {caught.value}"


@pytest.fixture
def example(tmp_path):
    return derive({"base": "example", "edits": []}, tmp_path / "example")


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


ALONE = """
import importlib.util, json, sys
sys.path += sys.argv[1:3]
assert not any(map(importlib.util.find_spec, ["zckpt", "ml_dtypes", "spec"]))
from reader import read
arrays = [read(*request) for request in json.load(sys.stdin)]
print(json.dumps([[array.dtype.name, array.shape, array.tobytes().hex()] for array in arrays]))
"""


def test_a_lone_copy_reads_the_goldens_with_nothing_but_numpy(tmp_path):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    folder, packages = tmp_path / "folder", tmp_path / "packages"
    folder.mkdir()
    packages.mkdir()
    shutil.copy(reader.__file__, folder)
    for one in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / one.name).symlink_to(one)
    wanted = {
        (str(file.with_suffix("")), name): tensor
        for file in GOLDEN.glob("*.json")
        if not read_json(file)["features"]
        for name, tensor in read_json(file)["tensors"].items()
    }
    command = [sys.executable, "-IS", "-Werror", "-c", ALONE, folder, packages]
    output = subprocess.check_output(command, input=json.dumps(list(wanted)), cwd=folder, text=True)
    assert {tensor["dtype"] for tensor in wanted.values()} == set(reader.STORED_AS)
    for tensor, (dtype, shape, data) in zip(wanted.values(), json.loads(output), strict=True):
        if tensor["dtype"] in NARROW:
            assert (dtype, shape) == ("float32", tensor["shape"])
            stored = np.frombuffer(bytes.fromhex(tensor["data"]), getattr(ml_dtypes, tensor["dtype"]))
            assert_same_numbers(np.frombuffer(bytes.fromhex(data), dtype), stored)
        else:
            assert {"dtype": dtype, "shape": shape, "data": data} == tensor


def assert_same_numbers(wide, narrow):
    wanted = narrow.astype(np.float32)
    numbers = ~np.isnan(wanted)
    assert np.array_equal(~np.isnan(wide), numbers)
    assert wide[numbers].tobytes() == wanted[numbers].tobytes()


@pytest.mark.parametrize("dtype", NARROW)
def test_without_ml_dtypes_every_bit_pattern_becomes_the_same_number(dtype, tmp_path, monkeypatch):
    native = np.dtype(getattr(pytest.importorskip("ml_dtypes"), dtype))
    bits = np.arange(256**native.itemsize).astype(f"u{native.itemsize}")
    one_pack(tmp_path, bits.tobytes(), dtype, [bits.size], [bits.size])
    narrow = reader.read(tmp_path, "t")
    assert (narrow.dtype, narrow.tobytes()) == (native, bits.tobytes())
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert_same_numbers(reader.read(tmp_path, "t"), narrow)


def test_a_widened_tensor_without_axes_is_still_an_array(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    array = reader.read(one_pack(tmp_path, b"\xc0\x3f", "bfloat16", [], []), "t")
    assert (type(array), array.dtype, array.tolist()) == (np.ndarray, np.float32, 1.5)


def test_what_is_not_damage_is_not_called_corrupt(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "numcodecs", None)
    assert refusal(GOLDEN / "zstd", "smooth").startswith(f"unsupported: {GOLDEN / 'zstd'} is compressed with zstd")
    assert refusal(GOLDEN / "example", "absent").startswith("not_found")
    assert refusal(tmp_path / "absent", "t").startswith("not_found")


@pytest.mark.parametrize("key", ["manifest.json", "index", "index/00001.json", "arrays", "arrays/model/w/c.1.0"])
def test_a_link_that_leaves_the_checkpoint_is_not_followed(key, example):
    (example / key).symlink_to((example / key).rename(example.with_name("example-outside")))
    assert refusal(example, "model/w").startswith("unsupported")


def test_a_link_to_the_checkpoint_is_followed(example):
    example.with_name("latest").symlink_to(example)
    assert reader.read(example.with_name("latest"), "model/w").ravel().tolist() == list(range(1, 16))


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda file: file.symlink_to(file)])
def test_something_else_in_place_of_a_file_is_refused(make, example):
    (example / "arrays/model/w/c.1.0").unlink()
    make(example / "arrays/model/w/c.1.0")
    assert refusal(example, "model/w").startswith("corrupt")


@pytest.mark.parametrize(
    ("edge", "count", "fault"),
    [(2**30, 1, "wrong length"), (2**18, 100, "too short"), (2**18, 2**24, "too short"), (1, 2**24 + 1, "too many")],
)
def test_a_size_that_is_only_claimed_is_not_allocated(edge, count, fault, tmp_path, peak_bytes):
    assert fault in refusal(one_pack(tmp_path, bytes(2**18), "uint8", [edge * count], [edge], count), "t")
    assert peak_bytes() < 2**23


def test_the_long_axes_of_an_empty_tensor_cost_nothing(tmp_path):
    assert reader.read(one_pack(tmp_path, b"", "uint8", [2**52, 0], [1, 1], count=0), "t").shape == (2**52, 0)


ODD = [None, True, False, 0, 1, -1, 2, 16, 1.0, 2**24, 2**53 - 1, 2**53, 10**30, float("nan"), [], {}, [[]], [0], [1]]
ODD += ["", "..", "/", "a\0", "\ud800", "packs/" + "x" * 300, "arrays/..", "zstd", "uint8", "uint16", "int32", "2.0"]


def slots(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from slots(child)


def mutate(rng, document):
    places = list(slots(document))
    parent, key = rng.choice(places)
    donor, donor_key = rng.choice(places)
    old, how = parent[key], rng.randrange(6)
    if how == 0:
        del parent[key]
    elif how == 1 and isinstance(parent, list):
        parent.append(copy.deepcopy(old))
    elif how <= 3 and type(old) is int:
        parent[key] += rng.choice([-1, 1, old])
    else:
        parent[key] = copy.deepcopy(donor[donor_key] if how == 4 else rng.choice(ODD))


def element_by_element(folder, name):
    """A tensor's bytes by the arithmetic of ranks.md, with no check at all."""
    manifest = read_json(folder / "manifest.json")
    record = manifest["tensors"][name]
    shape, chunks, size = record["shape"], record["chunks"], np.dtype(reader.STORED_AS[record["dtype"]]).itemsize
    runs = manifest["writers"][record["writers"]]
    writers = [first + step * at for first, step, count, repeat in runs for at in range(count) for _ in range(repeat)]
    data = b""
    for index in np.ndindex(*shape) if all(shape) else ():
        chunk, position, inside = [x // edge for x, edge in zip(index, chunks, strict=True)], 0, 0
        for x, n, edge in zip(index, shape, chunks, strict=True):
            position, inside = position * -(-n // edge) + x // edge, inside * edge + x % edge
        entries = read_json(folder / f"index/{writers[position]:05d}.json")["arrays"][record["path"]]
        (entry,) = (one for one in entries if one["chunk"] == chunk)
        data += (folder / entry["file"]).read_bytes()[entry["offset"] + inside * size :][:size]
    return tuple(shape), data


@pytest.mark.parametrize("base", ["example", "blocks", "plain", "packed"])
def test_mutations_with_valid_digests_give_an_error_or_what_the_files_say(base, tmp_path):
    rng, folder = random.Random(base), derive({"base": base, "edits": []}, tmp_path / base)
    golden, seen = read_json(GOLDEN / f"{base}.json")["tensors"], set()
    for _ in range(400):
        parts = documents(base)
        manifest, name = parts.pop("manifest.json"), rng.choice(sorted(golden))
        original = copy.deepcopy(manifest["tensors"][name])
        # Drop what this read does not use, so that most mutations hit something that it does.
        manifest |= {"tensors": {name: manifest["tensors"][name]}, "state": {}, "layouts": []}
        for part in parts.values():
            part["arrays"] = {path: entries for path, entries in part["arrays"].items() if path == original["path"]}
        in_a_part = rng.random() < 0.4
        if in_a_part:
            mutate(rng, rng.choice(list(parts.values())))
        manifest["parts"] = write_parts(folder, parts)
        for _ in range(rng.randint(not in_a_part, 2 - in_a_part)):
            mutate(rng, manifest)
        write_manifest(folder, manifest)
        try:
            array = reader.read(folder, name)
        except reader.CheckpointError as error:
            seen.add(error.kind)
            continue
        seen.add("read")
        if manifest["tensors"][name] == original:
            assert (list(array.shape), array.tobytes().hex()) == (golden[name]["shape"], golden[name]["data"])
        else:
            assert (array.shape, array.tobytes()) == element_by_element(folder, name)
    assert {"read", "corrupt"} <= seen
