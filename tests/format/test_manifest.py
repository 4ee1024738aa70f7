import functools
import json
import pickle

import msgspec
import pytest

import zckpt
from tests.engine.samples import save_sample
from zckpt.format import limits
from zckpt.format.layouts import MeshLayout
from zckpt.format.manifest import decode_manifest, encode_manifest
from zckpt.format.sealing import seal


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return (save_sample(tmp_path_factory.mktemp("manifest") / "c") / "manifest.json").read_bytes()


@pytest.fixture
def tree(raw):
    return {key: value for key, value in json.loads(raw).items() if key != "manifest_sha256"}


def decode(tree):
    return decode_manifest(seal(json.dumps(tree).encode()), "the/manifest.json")


def layout_of(tree, name):
    return tree["layouts"][tree["tensors"][name]["layout"]]


def test_a_manifest_encodes_to_the_bytes_that_it_came_from(raw):
    assert encode_manifest(decode_manifest(raw, "m")) == raw


def test_what_a_record_has_cached_does_not_follow_it_into_a_changed_one(raw):
    info = decode_manifest(raw, "m").tensors["model/wte.weight"]
    assert (info.grid, info.chunk_bytes) == ((3, 1), 120)
    changed = msgspec.structs.replace(info, chunks=(1, 5))
    assert (changed.grid, changed.chunk_bytes) == ((7, 2), 20)
    assert {info, pickle.loads(pickle.dumps(info)), msgspec.structs.replace(info)} == {info}


def test_a_flipped_bit_or_a_cut_at_any_byte_is_damage(raw):
    for at in range(len(raw)):
        for data in (raw[:at], raw[:at] + bytes([raw[at] ^ 1 << at % 8]) + raw[at + 1 :]):
            with pytest.raises(zckpt.CorruptCheckpointError, match=r"the/manifest\.json"):
                decode_manifest(data, "the/manifest.json")


@pytest.mark.parametrize(
    ("rewrite", "cause"),
    [
        (lambda raw: json.dumps(json.loads(raw), indent=2).encode(), "reformatting counts"),
        (lambda raw: raw.rstrip(), "edited"),
        (lambda raw: bytes(len(raw)), "damaged"),
        (lambda raw: b'{"name": "a web app"}', "not a zckpt manifest"),
    ],
    ids=["indented", "stripped", "zeroed", "foreign"],
)
def test_a_rewritten_manifest_gets_its_cause(raw, rewrite, cause):
    with pytest.raises(zckpt.CorruptCheckpointError, match=cause):
        decode_manifest(rewrite(raw), "m")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": "2.0"}, "version 2.0"),
        ({"format_version": "10.0", "tensors": 3, "required_features": {"a": 1}}, "version 10.0"),
        ({"format_version": "1.1", "required_features": ["deltas"], "layouts": None}, "deltas"),
    ],
)
def test_a_newer_format_asks_for_an_upgrade_and_is_not_called_damaged(tree, change, words):
    with pytest.raises(zckpt.UnsupportedVersionError, match=f"{words}.*Upgrade") as caught:
        decode(tree | change)
    assert not isinstance(caught.value, zckpt.CorruptCheckpointError)


def test_a_newer_minor_version_with_unknown_fields_reads(tree, raw):
    for record in (tree, tree["tensors"]["flat"], tree["parts"][0], *tree["layouts"], tree["state"]["flat"]):
        record["later"] = {"$": "per_rank"}
    assert decode(tree | {"format_version": "1.7"}).tensors == decode_manifest(raw, "m").tensors


def mesh(owners):
    return {"kind": "mesh", "shape": [], "cuts": [], "replicas": owners, "ranks": [[0, 0, 1, owners]]}


FAULTS = {
    "larger than the limit": lambda tree: tree["tensors"]["flat"].update(shape=[2**40, 2**40]),
    "more chunks than the limit": lambda tree: tree["tensors"]["flat"].update(shape=[2**20, 2**20], chunks=[1, 1]),
    "inflate past the limit": lambda tree: (
        tree.update(compression="lz4"),
        tree["tensors"]["flat"].update(shape=[2**30], chunks=[2**30]),
    ),
    "length <= 32": lambda tree: tree["tensors"]["flat"].update(shape=[1] * 33),
    "world_size": lambda tree: tree.update(world_size=2**40),
    "more owners than the limit": lambda tree: tree["layouts"].append(mesh(limits.MAX_OWNERS + 1)),
    "deeper than the limit": lambda tree: tree["state"].update(x=functools.reduce(lambda a, _: [a], range(200), 0)),
    "unknown dtype": lambda tree: tree["tensors"]["flat"].update(dtype="object"),
    "not in the table": lambda tree: tree["tensors"].pop("flat"),
    "shares its path": lambda tree: tree["tensors"]["model/head.weight"].update(dtype="int32"),
    "inside another array": lambda tree: tree["tensors"]["flat"].update(path="arrays/boxes/c.0.0"),
    "regions do not add up": lambda tree: layout_of(tree, "flat")["regions"].pop(),
    "cuts do not add up": lambda tree: layout_of(tree, "model/half").update(cuts=[[[4, 1]]]),
    "outside its shape": lambda tree: layout_of(tree, "boxes")["regions"][0].update(offset=[3, 0]),
    "outside the 2 ranks": lambda tree: tree.update(world_size=2),
    "one writer for each chunk": lambda tree: tree["tensors"]["model/half"].update(chunks=[1]),
    "same rank": lambda tree: tree["parts"].append(tree["parts"][0]),
    "same key twice": lambda tree: tree.update(metadata={"$": "dict", "value": [[1, 1], [1, 2]]}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_sealed_manifest_that_breaks_a_rule_or_a_limit_is_refused_with_that_cause(tree, cause):
    FAULTS[cause](tree)
    with pytest.raises(zckpt.CorruptCheckpointError, match=f"the/manifest.json is malformed.*{cause}"):
        decode(tree)


def test_nesting_that_would_exhaust_the_stack_is_refused():
    with pytest.raises(zckpt.CorruptCheckpointError, match="deeper than the limit"):
        decode_manifest(seal(b'{"state":' + b"[" * 10**6), "m")


def test_a_layout_over_the_limit_is_not_written(raw):
    layout = msgspec.convert(mesh(limits.MAX_OWNERS + 1), MeshLayout)
    with pytest.raises(zckpt.CheckpointError, match="more pieces"):
        encode_manifest(msgspec.structs.replace(decode_manifest(raw, "m"), layouts=(layout,)))


def test_the_limits_leave_room_for_100_000_tensors_on_16_384_ranks(tree):
    ranks, everyone = 16_384, [[0, 1, 16_384, 1]]
    shape = [ranks * 8, 4096]
    info = {"dtype": "float32", "shape": shape, "chunks": [8, 4096], "layout": 0, "writers": 0}
    tree |= {
        "world_size": ranks,
        "state": {},
        "tensors": {f"t{number}": info | {"path": f"arrays/t{number}"} for number in range(100_000)},
        "layouts": [mesh(1) | {"shape": shape, "cuts": [[[8, ranks]], [[4096, 1]]], "ranks": everyone}],
        "writers": [everyone],
        "parts": [{"rank": rank, "size": 100_000 * 400, "sha256": "0" * 64} for rank in range(ranks)],
    }
    data = seal(msgspec.json.encode(tree))
    assert len(data) < limits.MAX_MANIFEST_BYTES / 10
    assert len(decode_manifest(data, "m").tensors) == 100_000
