"""Accidents and forgeries: each gives right values, or an error that names its cause."""

import contextlib
import os
import random
import shutil
import struct

import numpy as np
import pytest

import zckpt
from tests.engine.samples import ENCODINGS, TENSORS, Forgery, assert_same_bits, save_sample
from zckpt.format import compression, limits

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 120\n"
WEIGHT = "model/wte.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    return {name: save_sample(folder / name, **ENCODINGS[name]) for name in ("plain", "packed", "compressed")}


@pytest.fixture
def copy(originals, tmp_path):
    return lambda encoding="plain": shutil.copytree(originals[encoding], tmp_path / "c")


def read_all(path):
    """Reads every tensor and per-rank value, checks what comes back, and returns the errors."""
    errors = []

    @contextlib.contextmanager
    def noting(needed_for=None):
        try:
            yield
        except zckpt.CorruptCheckpointError as error:
            errors.append((str(error), needed_for))

    with noting():
        ckpt = zckpt.open(path)
        assert (ckpt.step, ckpt.metadata, sorted(ckpt)) == (7, {"loss": 0.5}, sorted(TENSORS))
        for name, array in ckpt.items():
            with noting(name):
                assert_same_bits(array, TENSORS[name])
        with noting("own"):
            assert [own["position"] for own in ckpt.state["own"]] == [0, 10, 20]
    with noting():
        state = {"model": {"wte.weight": np.zeros((7, 10), "float32")}, "flat": np.zeros((4, 6), "int16")}
        zckpt.load(path, state, reshard=True, strict=False)
        assert_same_bits(state["model"]["wte.weight"], TENSORS[WEIGHT])
        assert_same_bits(state["flat"], TENSORS["flat"])
    return errors


@pytest.mark.parametrize("harm", ["flip", "truncate", "delete"])
@pytest.mark.parametrize("encoding", ["plain", "packed", "compressed"])
def test_harm_to_any_file_is_named_and_never_gives_wrong_values(copy, encoding, harm):
    path, chance = copy(encoding), random.Random(0)
    for file in sorted(file for file in path.rglob("*") if file.is_file()):
        data = file.read_bytes()
        at = chance.randrange(len(data))
        if harm == "delete":
            file.unlink()
        else:
            flipped = bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
            file.write_bytes(data[:at] + (flipped if harm == "flip" else b""))
        errors, problems = read_all(path), zckpt.verify(path).problems
        file.write_bytes(data)
        # zckpt reads no Zarr document, and no block that holds only padding.
        assert not errors if file.name == "zarr.json" else errors or harm != "delete", file
        assert problems, file
        for message, needed_for in errors + [(problem, None) for problem in problems]:
            assert str(file) in message
            assert needed_for is None or repr(needed_for) in message
            assert file.name in ("manifest.json", "zarr.json") or any(name in message for name in [*TENSORS, "'own'"])


@pytest.mark.parametrize("file", ["manifest.json", "index/00000.json", f"arrays/{WEIGHT}/c.0.0"])
@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda at: at.symlink_to(at)], ids=["folder", "pipe", "loop"])
def test_something_else_in_the_place_of_a_file_is_damage(copy, file, make):
    path = copy()
    (path / file).unlink()
    make(path / file)
    assert file in read_all(path)[0][0]


@pytest.mark.parametrize(
    ("encoding", "file"),
    [
        ("plain", "manifest.json"),
        ("plain", "index/00000.json"),
        ("plain", f"arrays/{WEIGHT}/c.0.0"),
        ("compressed", f"arrays/{WEIGHT}/c.0.0"),
        ("packed", "packs/00000.0.bin"),
    ],
)
def test_a_git_lfs_pointer_is_called_one(copy, encoding, file):
    path = copy(encoding)
    (path / file).write_bytes(LFS_POINTER)
    messages = [message for message, _ in read_all(path)]
    assert messages
    assert all("git lfs pull" in message for message in messages + zckpt.verify(path).problems)


def test_line_ends_and_a_byte_order_mark_from_an_editor_do_no_harm(copy):
    path = copy()
    for file in path.rglob("*.json"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    (path / "manifest.json").write_bytes(b"\xef\xbb\xbf" + (path / "manifest.json").read_bytes())
    assert (read_all(path), zckpt.verify(path).problems) == ([], [])


@pytest.mark.parametrize("place", ["root", "path", "chunk file", "pack file"])
@pytest.mark.parametrize(
    "way", ["{inside}/../../decoy/{rest}", "../decoy/{rest}", "{decoy}/{rest}", "{inside}//{rest}"]
)
def test_a_path_that_leaves_the_checkpoint_is_refused_though_the_right_bytes_lie_there(copy, place, way):
    path = copy("packed" if place == "pack file" else "plain")
    decoy, forgery = shutil.copytree(path, path.parent / "decoy"), Forgery(path)
    holder, field = {"root": (forgery.manifest, "root"), "path": (forgery.manifest["tensors"]["flat"], "path")}.get(
        place, (forgery.entries("flat")[0], "file")
    )
    inside = holder[field].partition("/")[0] or "arrays"
    holder[field] = way.format(inside=inside, decoy=decoy, rest=holder[field]).rstrip("/") + "/." * (place == "root")
    forgery.write()
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"not a plain|does not belong"):
        zckpt.open(path)["flat"][...]


@pytest.mark.parametrize("claimed", [2**31 - 17, 121, 119, 0])
def test_a_chunk_that_would_inflate_to_another_size_is_refused_by_its_header(copy, claimed):
    path = copy("compressed")
    forgery = Forgery(path)
    entry = forgery.entries(WEIGHT)[0]
    frame = bytearray((path / entry["file"]).read_bytes())
    struct.pack_into("<I", frame, 4, claimed)
    forgery.replace_frame(entry, frame)
    forgery.write()
    for read in (lambda: zckpt.open(path)[WEIGHT][0], lambda: zckpt.open(path).zarr()[WEIGHT][0]):
        with pytest.raises(zckpt.CorruptCheckpointError, match=f"should inflate to 120, but claim .* {claimed}"):
            read()
    assert "cannot be inflated" in zckpt.verify(path).problems[0]


def test_a_frame_that_inflates_past_its_own_header_is_refused():
    frame = bytearray(compression.compress(bytes(1 << 20), "zstd", 1))
    struct.pack_into("<II", frame, 4, 4096, 4096)
    with pytest.raises(ValueError, match="blosc"):
        compression.decompress(frame, 4096)


def test_an_oversized_manifest_or_part_is_refused_unread(copy):
    path = copy()
    os.truncate(path / "index/00000.json", 1 << 40)
    with pytest.raises(zckpt.CorruptCheckpointError, match=f"{1 << 40} bytes"):
        zckpt.open(path)[WEIGHT][0]
    os.truncate(path / "manifest.json", limits.MAX_MANIFEST_BYTES + 1)
    with pytest.raises(zckpt.CorruptCheckpointError, match="too large for a manifest"):
        zckpt.open(path)
