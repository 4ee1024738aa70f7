import json
import shutil

import pytest

import zckpt
from tests.engine.samples import ENCODINGS, Forgery, flip, save_sample
from zckpt.engine.tools.verify import verify
from zckpt.storage import locate

WEIGHT = "arrays/model/wte.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    return {name: save_sample(folder / name, **options) for name, options in ENCODINGS.items()}


@pytest.fixture
def path(originals, tmp_path):
    return shutil.copytree(originals["plain"], tmp_path / "c")


@pytest.fixture
def packed(originals, tmp_path):
    return shutil.copytree(originals["packed"], tmp_path / "packed")


def assert_problems(report, *expected):
    """One problem for each tuple of words."""
    assert (report.ok, bool(report), len(report.problems)) == (False, False, len(expected)), report.problems
    for words in expected:
        assert any(all(word in problem for word in words) for problem in report.problems), (words, report.problems)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_sound_checkpoint_is_counted_to_the_last_byte(originals, encoding):
    path, heard = originals[encoding], []
    report = verify(locate(path), progress=lambda done, total: heard.append((done, total)))
    stored = [file for file in path.rglob("*") if file.is_file() and file.suffix != ".json"]
    assert (report.ok, report.problems, report.path) == (True, [], str(path))
    assert report.bytes == sum(file.stat().st_size for file in stored)
    assert report.chunks == len(list(originals["plain"].glob("arrays/**/c"))) + len(
        list(originals["plain"].rglob("c.*"))
    )
    assert heard[-1] == (report.bytes, report.bytes)


def test_every_problem_is_listed_and_quick_finds_all_but_flipped_bits(path):
    flip(path / WEIGHT / "c.0.0", 100)
    (path / WEIGHT / "c.1.0").unlink()
    (path / WEIGHT / "c.2.0").write_bytes(b"short")
    with open(path / "arrays/scalar/c", "ab") as file:
        file.write(b"\n")
    (path / "arrays/flat/zarr.json").unlink()
    seen_quickly = [
        ("c.1.0", "'model/wte.weight'", "is missing"),
        ("c.2.0", "has 5 bytes, and should have 120"),
        ("scalar/c", "has 9 bytes, and should have 8"),
        ("flat/zarr.json", "is missing"),
    ]
    assert_problems(zckpt.verify(path, quick=True), *seen_quickly)
    assert_problems(zckpt.verify(path), *seen_quickly, ("c.0.0", "'model/wte.weight'", "block at byte 96"))


def test_a_damaged_part_is_one_problem_and_hides_no_other(path):
    flip(path / "index/00001.json", 20)
    flip(path / WEIGHT / "c.2.0")
    assert_problems(zckpt.verify(path), ("index/00001.json", "'model/wte.weight'"), ("c.2.0",))


def test_a_short_pack_names_each_lost_tensor_and_the_rest_is_still_checked(packed):
    forgery, file = Forgery(packed), "packs/00001.1.bin"
    names = [name for name in forgery.manifest["tensors"] if name != "model/head.weight"]
    order = sorted((one["offset"], name) for name in names for one in forgery.entries(name) if one["file"] == file)
    (packed / file).write_bytes((packed / file).read_bytes()[: order[1][0] + 1])
    flip(packed / file)
    lost = {(file, repr(name), "wrong size") for _, name in order[1:]}
    assert len(lost) > 1
    assert_problems(zckpt.verify(packed), (file, repr(order[0][1]), "SHA-256"), *lost)


def test_bytes_of_a_pack_that_no_digest_covers_are_a_problem(packed):
    forgery, file = Forgery(packed), packed / "packs/00001.1.bin"
    file.write_bytes(b"?" + file.read_bytes())
    for entries in forgery.parts[1]["arrays"].values():
        for entry in entries:
            entry["offset"] += entry["file"].endswith(file.name)
    forgery.write()
    assert_problems(zckpt.verify(packed), (file.name, "end to end"))


def test_a_wrong_xxh3_is_found_though_the_sha256_is_right(path):
    forgery = Forgery(path)
    forgery.entries("scalar")[0]["xxh3"] = ["0" * 16]
    forgery.write()
    assert_problems(zckpt.verify(path), ("scalar/c", "XXH3"))


def test_an_entry_that_the_index_lacks_is_a_problem(path):
    forgery = Forgery(path)
    del forgery.parts[1]["arrays"][WEIGHT]
    forgery.write()
    flip(path / WEIGHT / "c.0.0")
    assert_problems(zckpt.verify(path), ("index/00001.json", "no entry for chunk [1, 0]"), ("c.0.0",))


@pytest.mark.parametrize("change", [{"shape": [6, 10]}, {"data_type": "int32"}, {"fill_value": 0}, {"codecs": []}])
def test_a_zarr_document_that_disagrees_with_the_manifest_is_a_problem(path, change):
    file = path / WEIGHT / "zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert_problems(zckpt.verify(path, quick=True), ("wte.weight/zarr.json", "does not agree"))
    assert zckpt.open(path)["model/wte.weight"].shape == (7, 10)


def test_reformatted_zarr_documents_and_stray_files_are_no_problem(path):
    for file in path.rglob("zarr.json"):
        text = json.dumps(json.loads(file.read_text()), indent=2, sort_keys=True)
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
        (file.parent / ".DS_Store").write_text("stray")
    assert zckpt.verify(path).problems == []


def test_a_lost_manifest_is_reported_but_a_wrong_path_raises(path):
    (path / "manifest.json").unlink()
    assert_problems(zckpt.verify(path), ("manifest.json is missing",))
    with pytest.raises(zckpt.CheckpointNotFoundError):
        zckpt.verify(path.parent / "elsewhere")
