"""Mutated manifests, parts and frames with valid digests, through everything that reads them.

Each gives a CheckpointError or a valid result: no other exception, large allocation or read outside the checkpoint.
ZCKPT_FUZZ=FIRST:STOP runs that range of seeds in place of the quick one.
"""

import contextlib
import copy
import itertools
import json
import math
import os
import random
import shutil
import tracemalloc
from collections.abc import Sequence
from unittest import mock

import numpy as np
import pytest

import zckpt
from tests.engine.samples import ENCODINGS, Forgery, save_sample
from zckpt.engine.chunks.source import Source
from zckpt.engine.reader.zarr_tree import ZarrTree
from zckpt.format import limits
from zckpt.format.dtypes import ITEMSIZE
from zckpt.format.index import decode_entries, decode_part
from zckpt.format.names import is_safe_key
from zckpt.format.registry import BY_NAME
from zckpt.format.sealing import malformed, seal
from zckpt.plan.resplit import Target, resplit_all
from zckpt.storage import locate

SEEDS = range(*map(int, os.environ.get("ZCKPT_FUZZ", "0:12").split(":")))
MEMORY = 64 << 20
NUMBERS = [0, 1, 2, 3, -1, 16, 4096, 2**20, 2**24, 2**31, 2**40, 2**53 - 1, 2**53, 2**64, 10**400, 0.5, 1e308]
TAGS = "tensor per_rank object dict counter default_dict ordered_dict tuple set complex int float scalar bytes str"
TEXTS = [
    *(
        "",
        "/",
        "..",
        "../decoy",
        "arrays/../../decoy/arrays/flat",
        "packs/../../decoy/packs/00000.0.bin",
        "\0",
        "x" * 5000,
    ),
    *("arrays", "arrays/zarr.json", "arrays/flat", "arrays/flat/c.0.0", "packs/00001.0.bin", "flat", "own", "own/1"),
    *("mesh", "boxes", "zstd", "torch", "2.0", "1.9", "0x" + "f" * 9000, "$", "\ud800"),
    *TAGS.split(),
    *ITEMSIZE,
]
LONG_RANGE = {"$": "object", "type": "python.range", "value": [0, 2**40, 1]}
# Shapes and chunks that break no limit.
CLAIMS = [
    ("plain", "flat", [2**24], [1]),
    ("packed-compressed", "flat", [2**12, 2**12], [1, 1]),
    ("packed", "flat", [2**25, 2**25], [2**25, 2**25]),
    ("plain", "model/wte.weight", [3 * 2**24, 10], [3, 10]),
    ("compressed", "model/half", [2**48], [2**24]),
    ("plain", "empty", [2**48, 0], [1, 1]),
]


def places(node):
    """Every container and key below a JSON value."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def any_value(chance, tree):
    kind = chance.randrange(7)
    if kind == 0:
        holder, key = chance.choice(list(places(tree)))
        return copy.deepcopy(holder[key])
    if kind == 1:
        fields = {"type": chance.choice(sorted(BY_NAME)), "name": chance.choice(["own", "flat"]), "world_size": 3}
        return {"$": chance.choice([*TAGS.split(), *["object"] * 9]), "value": any_value(chance, tree), **fields}
    if kind == 2:
        return [any_value(chance, tree) for _ in range(chance.randrange(4))]
    return copy.deepcopy(chance.choice(chance.choice([NUMBERS, TEXTS, [None, True, {}, [], LONG_RANGE]])))


def mutate(chance, tree):
    """Mostly keeps a value's kind, since the parser refuses the rest at once."""
    section = chance.choice([key for key, value in tree.items() if isinstance(value, dict | list)] + [None])
    holder, key = chance.choice(list(places(tree.get(section))) or [(tree, key) for key in tree])
    old, kind = holder[key], chance.randrange(10)
    if kind == 0:
        del holder[key]
    elif kind == 1 and isinstance(holder, list):
        holder.insert(key, copy.deepcopy(old))
    elif kind == 1:
        holder[chance.choice(["extra", "metadata", *TEXTS])] = any_value(chance, tree)
    elif kind > 3 and type(old) is int:
        holder[key] = chance.choice([old + 1, old - 1, 2 * old, chance.choice(NUMBERS)])
    elif kind > 3 and type(old) is bool:
        holder[key] = not old
    elif kind > 6 and type(old) is str:
        holder[key] = chance.choice(TEXTS)
    elif kind > 3:
        holder[key] = copy.deepcopy(chance.choice([one[at] for one, at in places(tree) if at == key]))
    else:
        holder[key] = any_value(chance, tree)


def garbled(chance, data):
    at = chance.randrange(len(data))
    filler = chance.choice([b"", chance.randbytes(1), b"9", b"9" * 12, b"[" * 100_000, b"\xff\xff\xff\x7f", data[:at]])
    return data[:at] + filler + data[at + chance.choice([0, 1, len(filler), len(data)]) :]


def forge(chance, forgery):
    kind = chance.choice(["manifest"] * 5 + ["part"] * 2 + ["manifest bytes", "part bytes", "frame"])
    if kind == "frame" and forgery.manifest["compression"] and not forgery.manifest["packed"]:
        entry = chance.choice(forgery.entries("model/wte.weight"))
        frame = bytearray((forgery.path / entry["file"]).read_bytes())
        frame[chance.choice([2, 3, 8, 11, 16, 20, chance.randrange(len(frame))])] = chance.randrange(256)
        forgery.replace_frame(entry, frame)
    elif kind in ("part", "frame"):
        mutate(chance, chance.choice(list(forgery.parts.values())))
    forgery.write_parts(lambda data: garbled(chance, data) if kind == "part bytes" else data)
    for _ in range(chance.choice([1, 1, 1, 2]) if kind == "manifest" else 0):
        mutate(chance, forgery.manifest)
    forgery.write_manifest(lambda data: garbled(chance, data) if kind == "manifest bytes" else data)


def read_everything(path, out):
    """Returns the names of the ways of reading that were refused."""
    refused = set()

    @contextlib.contextmanager
    def attempt(what):
        try:
            yield
        except zckpt.CheckpointError as error:
            # A load passes any exception on to all ranks as a CheckpointError. That must not hide a bug here.
            assert " during '" not in str(error), error  # noqa: PT017
            refused.add(what)

    with attempt("open"):
        is_sound = zckpt.verify(path).ok
        ckpt = zckpt.open(path)
        assert repr(ckpt)
        with attempt("values"):
            assert repr(ckpt.metadata.keys())
            for value in ckpt.state.values():
                if isinstance(value, Sequence):
                    list(itertools.islice(value, 4))
        for name, array in ckpt.items():
            assert all(len(region.shape) == array.ndim for region in ckpt.regions(name))
            with attempt("read"):
                array[(slice(None, None, 1000),) * array.ndim]
                found = np.asarray(array)
                assert (found.shape, found.dtype) == (array.shape, array.dtype)
        for rank, size in [(0, None), (1, 2)]:
            with attempt("read"):
                ckpt.read_rank(rank, world_size=size)
        with attempt("read"):
            for _, node in ckpt.zarr().members(max_depth=None):
                assert not hasattr(node, "shape") or np.shape(node[...]) == node.shape
        with attempt("read"):
            ckpt.references()
        with attempt("load"):
            zckpt.load(path, {}, reshard=True, exclude="own")
        with attempt("load"):
            zckpt.load(path, {"own": zckpt.PerRank(None, on_reshard=list)}, reshard=True, strict=False)
        for rechunk in (False, True):
            with attempt("reshard"):
                zckpt.reshard(path, out, world_size=2, rechunk=rechunk)
                assert zckpt.verify(out).ok or not is_sound
                shutil.rmtree(out)
        assert not (is_sound and refused & {"read", "reshard"}), "verify passed what cannot be read"
    return refused


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    found = {name: save_sample(folder / name, **options) for name, options in ENCODINGS.items()}
    # This also imports what the readers need, before memory is measured.
    assert read_everything(found["compressed"], folder / "out") == set()
    return found


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """Reads `tmp_path/c` in every way, and checks the memory that this takes and the files that it opens."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)

    def run():
        with mock.patch("os.open", side_effect=os.open) as opened:
            tracemalloc.start()
            try:
                refused = read_everything(tmp_path / "c", tmp_path / "new/out")
                assert tracemalloc.get_traced_memory()[1] < MEMORY
            finally:
                tracemalloc.stop()
        files = [os.path.normpath(call.args[0]) for call in opened.call_args_list if "dir_fd" not in call.kwargs]
        inside = (f"{tmp_path}/c/", f"{tmp_path}/new")
        assert files
        assert [file for file in files if not (file.startswith(inside) or os.path.isdir(file))] == []
        return refused

    return run


@pytest.mark.timeout(300 + len(SEEDS))
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_mutation_gives_a_checkpoint_error_or_a_valid_result(originals, watched, tmp_path, encoding):
    path = shutil.copytree(originals[encoding], tmp_path / "c")
    shutil.copytree(path, tmp_path / "decoy")
    pristine, outcomes = Forgery(path), set()
    frames = {file: file.read_bytes() for file in path.glob("arrays/model/wte.weight/c.*")}
    for seed in SEEDS:
        forge(random.Random(f"{encoding} {seed}"), copy.deepcopy(pristine))
        try:
            outcomes |= watched() or {"accepted"}
        except Exception as error:
            error.add_note(f"Run it again with ZCKPT_FUZZ={seed}:{seed + 1}")
            raise
        for file, data in frames.items():
            file.write_bytes(data)
    assert len(SEEDS) < 12 or outcomes >= {"open", "accepted"}


def test_many_more_mutations_meet_the_parsers_alone(originals):
    pristine, storage, accepted = Forgery(originals["packed"]), locate(originals["packed"]), 0
    manifest, texts = Source.open(storage).manifest, [json.dumps(pristine.manifest), json.dumps(pristine.parts[1])]
    for seed in range(50 * SEEDS.start, 50 * SEEDS.stop):
        chance = random.Random(seed)
        trees = [json.loads(text) for text in texts]
        for tree in trees:
            mutate(chance, tree)
        body, part = (json.dumps(tree).encode() for tree in trees)
        with contextlib.suppress(zckpt.CheckpointError), malformed("part"):
            for info in manifest.tensors.values():
                assert all(is_safe_key(one.file) for one in decode_entries(decode_part(part), info, manifest).values())
        with contextlib.suppress(zckpt.CheckpointError):
            ckpt = zckpt.Checkpoint(source := Source(storage, seal(body)))
            assert set(resplit_all(source.manifest, Target((2,)))) == set(ckpt)
            assert set(ZarrTree(source.manifest).listed.values()) == {None, *ckpt}
            for name, array in ckpt.items():
                assert sum(math.prod(region.shape) for region in ckpt.regions(name)) == array.size
            assert isinstance(ckpt.state, dict)
            assert isinstance(ckpt.metadata, dict)
            accepted += 1
    assert accepted > len(SEEDS)


@pytest.mark.parametrize(("encoding", "name", "shape", "chunks"), CLAIMS, ids=str)
def test_a_shape_that_no_files_back_costs_no_memory(originals, watched, tmp_path, encoding, name, shape, chunks):
    forgery = Forgery(shutil.copytree(originals[encoding], tmp_path / "c"))
    forgery.claim(name, shape, chunks)
    forgery.write()
    assert watched() == (set() if name == "empty" else {"read", "load", "reshard"})


def test_entries_for_a_huge_shape_cost_no_memory_where_their_files_are_short(originals, watched, tmp_path):
    forgery = Forgery(shutil.copytree(originals["packed"], tmp_path / "c"))
    (entry,) = forgery.entries("model/half")
    blocks = 1024
    size = blocks * limits.MAX_BLOCK_BYTES
    forgery.claim("model/half", [size // 2], [size // 2])
    forgery.manifest["block_size"] = limits.MAX_BLOCK_BYTES
    entry.update(length=size, sha256=entry["sha256"] * blocks, xxh3=entry["xxh3"] * blocks)
    forgery.write()
    assert watched() >= {"read", "load", "reshard"}
