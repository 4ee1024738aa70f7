"""Zips of checkpoints, as several tools make them."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import zipfile

import numpy as np
import pytest

import zckpt
from tests.storage.readonly.samples import BLOCK, STATE, assert_reads_right, big_file, blank, flip, loaded
from tests.support.web import Answer
from zckpt.storage.readonly import zip_tree

needs_zip = pytest.mark.skipif(not shutil.which("zip"), reason="needs Info-ZIP's zip")


def write_zip(target, folder, rename=str, method=zipfile.ZIP_STORED, others=()):
    with zipfile.ZipFile(target, "w", method) as archive:
        for file in sorted(folder.rglob("*")):
            if file.is_file():
                archive.writestr(rename(file.relative_to(folder).as_posix()), file.read_bytes())
        for name in others:
            archive.writestr(name, b"\0\5\26\7" * 50)
    return target


@needs_zip
@pytest.mark.parametrize(
    "command",
    [
        "zip -qr c.zip plain",
        "cd plain && zip -qr0 ../c.zip .",
        "zip -qr -fz c.zip packed",  # zip64
        "zip -qr - packed | cat > c.zip",  # the sizes come after each member's bytes
        "mkdir -p 'é/a b' && mv plain 'é/a b' && echo hi > é/README && zip -qrD c.zip é",
    ],
)
def test_what_the_zip_program_makes_is_read(web, tmp_path, command):
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert_reads_right(tmp_path / "c.zip", tmp_path / "copy")
    np.testing.assert_equal(loaded(f"{web.url}/c.zip"), STATE)


def test_what_shutil_makes_is_read_under_any_name(web, tmp_path):
    os.rename(shutil.make_archive(tmp_path / "c", "zip", tmp_path / "packed"), tmp_path / "download")
    assert_reads_right(f"{web.url}/download", tmp_path / "copy")
    np.testing.assert_equal(loaded(tmp_path / "download"), STATE)


@pytest.mark.parametrize(
    ("rename", "others"),
    [
        ("c/{}".format, ["__MACOSX/c/._manifest.json", "__MACOSX/c/index/00000.json", "c/.DS_Store"]),
        (lambda name: f"c/{name}".replace("/", "\\"), []),
        ("./{}".format, []),
        ("run/step_1/{}".format, ["run/.zckpt-attempt-1/index/00000.json", "site/manifest.json"]),
    ],
    ids=["macOS", "Windows", "dots", "a run"],
)
def test_the_checkpoint_is_found_among_other_members(web, tmp_path, rename, others):
    archive = write_zip(tmp_path / "c.zip", tmp_path / "plain", rename, others=others)
    np.testing.assert_equal(loaded(archive), STATE)


def test_a_path_chooses_among_several_checkpoints(web, tmp_path):
    for step in (1, 2):
        zckpt.save(tmp_path / f"run/step {step}", {"w": np.array([step])})
    archive = shutil.make_archive(tmp_path / "run", "zip", tmp_path, "run")
    with pytest.raises(zckpt.CheckpointError, match=r"holds 2 checkpoints.*run\.zip/run/step 2"):
        zckpt.open(archive)
    for place in (archive, f"{web.url}/run.zip"):
        assert [zckpt.open(f"{place}/run/step {step}")["w"][0] for step in (1, 2)] == [1, 2]
        with pytest.raises(zckpt.CheckpointNotFoundError, match="There is no checkpoint"):
            zckpt.open(f"{place}/run/step 3")


def test_a_stored_member_costs_its_block_and_a_deflated_one_its_start(web, tmp_path):
    write_zip(tmp_path / "stored.zip", tmp_path / "plain")
    write_zip(tmp_path / "deflated.zip", tmp_path / "plain", method=zipfile.ZIP_DEFLATED)
    np.testing.assert_equal(zckpt.open(f"{web.url}/stored.zip")["big"][300], STATE["big"][300])
    assert BLOCK < web.sent("stored") < BLOCK + 10_000
    big = zckpt.open(f"{web.url}/deflated.zip")["big"]
    np.testing.assert_equal(big[70], STATE["big"][70])
    assert web.sent("deflated") < 2 * BLOCK + 10_000
    for row in (511, 0, 300):
        np.testing.assert_equal(big[row], STATE["big"][row])
    assert web.sent("deflated") < (tmp_path / "deflated.zip").stat().st_size + 10_000
    web.requests.clear()
    loaded(f"{web.url}/stored.zip")
    assert web.sent() < (tmp_path / "stored.zip").stat().st_size + 10_000


def test_inflating_goes_on_after_a_failed_request(web, tmp_path):
    write_zip(tmp_path / "c.zip", tmp_path / "plain", method=zipfile.ZIP_DEFLATED)
    big = zckpt.open(f"{web.url}/c.zip")["big"]
    big[0]
    web.rule = lambda request: Answer(500)
    with pytest.raises(zckpt.CheckpointError, match="500"):
        big[500]
    web.rule = web.plain
    np.testing.assert_equal(big[500], STATE["big"][500])


def test_a_zip_in_an_object_store_is_read_and_so_is_a_prefix_named_like_one(web, tmp_path, s3):
    url = f"{s3.new_url()}/c.zip"
    s3.put(url, write_zip(tmp_path / "c.zip", tmp_path / "packed", "top/{}".format).read_bytes())
    assert_reads_right(url, tmp_path / "copy", storage_options=s3.options)
    assert zckpt.open(f"{url}/top", storage_options=s3.options).state["step"] == 7
    s3.put(f"{url}.bin", (tmp_path / "c.zip").read_bytes())
    with pytest.raises(zckpt.CheckpointError, match=r"a name that ends in \.zip"):
        zckpt.open(f"{url}.bin", storage_options=s3.options)
    options = s3.options | {"http_headers": {"X-Key": "1"}}
    zckpt.copy(f"{web.url}/plain", f"{url}.zip", storage_options=options)
    np.testing.assert_equal(loaded(f"{url}.zip", storage_options=s3.options), STATE)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_damage_is_named_and_leaves_the_state(web, tmp_path, method):
    archive = write_zip(tmp_path / "c.zip", tmp_path / "plain", method=method)
    flip(archive, 1_000_000)
    state = blank()
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"c\.zip/arrays/big/"):
        zckpt.load(archive, state)
    np.testing.assert_equal(state, blank())
    assert not zckpt.verify(archive).ok
    os.truncate(archive, 1_000_000)
    with pytest.raises(zckpt.CorruptCheckpointError, match="zip file that is cut short"):
        zckpt.open(archive)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_damaged_header_or_directory_gives_the_right_values_or_an_error(tmp_path, method):
    zckpt.save(tmp_path / "c", {"w": np.arange(3)}, packed=True)
    archive = write_zip(tmp_path / "c.zip", tmp_path / "c", method=method)
    whole = archive.read_bytes()
    refused = 0
    for offset in [*range(50), *range(whole.index(b"PK\1\2"), len(whole), 2)]:
        archive.write_bytes(whole[:offset] + bytes([whole[offset] ^ 0xA1]) + whole[offset + 1 :])
        try:
            assert zckpt.open(archive)["w"][:].tolist() == [0, 1, 2]
        except zckpt.CheckpointError:
            refused += 1
    assert refused > 30


def test_a_missing_member_is_damage(web, tmp_path):
    big_file(tmp_path / "plain").unlink()
    with pytest.raises(zckpt.CorruptCheckpointError, match="needed for 'big', is missing"):
        loaded(write_zip(tmp_path / "c.zip", tmp_path / "plain"))
    (tmp_path / "plain/manifest.json").unlink()
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"manifest\.json is missing"):
        loaded(write_zip(tmp_path / "c.zip", tmp_path / "plain"))


def test_a_zip_that_is_replaced_is_never_mixed_in(web, tmp_path):
    archive = write_zip(tmp_path / "c.zip", tmp_path / "plain")
    opened = [zckpt.open(archive), zckpt.open(f"{web.url}/c.zip")]
    write_zip(archive, tmp_path / "packed")
    for one in opened:
        with pytest.raises(zckpt.CheckpointError, match="changed while it was being read"):
            one["big"][0]


@needs_zip
def test_what_cannot_be_read_is_refused_with_a_remedy(web, tmp_path, monkeypatch):
    subprocess.run(["zip", "-qr0", "-P", "word", "locked.zip", "plain"], cwd=tmp_path, check=True)
    with pytest.raises(zckpt.CheckpointError, match="is encrypted"):
        zckpt.open(tmp_path / "locked.zip")
    zckpt.save(tmp_path / "c", {"w": np.arange(3)})
    with pytest.raises(zckpt.CheckpointError, match=r"method 12.*Unzip it"):
        zckpt.open(write_zip(tmp_path / "c.zip", tmp_path / "c", method=zipfile.ZIP_BZIP2))
    monkeypatch.setattr(zip_tree, "_MOST_DIRECTORY_BYTES", 100)
    with pytest.raises(zckpt.CheckpointError, match="too many members"):
        zckpt.open(tmp_path / "c.zip")


def test_other_zips_and_folders_of_that_name_are_read_as_what_they_are(tmp_path):
    with open(tmp_path / "npz.zip", "wb") as file:
        np.savez(file, w=np.arange(3))
    zckpt.save(tmp_path / "folder.zip/inner.zip", {"w": np.arange(3)})
    for name in ("npz.zip", "folder.zip/inner.zip"):
        assert zckpt.open(tmp_path / name)["w"][2] == 2


def test_writing_to_a_zip_is_refused_and_leaves_it(web, tmp_path):
    archive = write_zip(tmp_path / "c.zip", tmp_path / "plain")
    before = archive.read_bytes()
    for place, words in [(archive, "is never replaced"), (archive / "inside", "is read-only")]:
        with pytest.raises(zckpt.CheckpointError, match=words):
            zckpt.save(place, STATE, overwrite=True)
    assert archive.read_bytes() == before


def test_a_zip_can_be_converted_resharded_and_pickled(web, tmp_path):
    archive = write_zip(tmp_path / "c.zip", tmp_path / "plain", method=zipfile.ZIP_DEFLATED)
    zckpt.convert(archive, tmp_path / "out.npz")
    np.testing.assert_equal(np.load(tmp_path / "out.npz")["big"], STATE["big"])
    zckpt.reshard(archive, tmp_path / "two", world_size=2)
    np.testing.assert_equal(loaded(tmp_path / "two", reshard=True), STATE)
    np.testing.assert_equal(pickle.loads(pickle.dumps(zckpt.open(archive)["big"]))[9], STATE["big"][9])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_local", [False, True])
def test_a_forked_child_inflates_for_itself(web, tmp_path, is_local):
    archive = write_zip(tmp_path / "c.zip", tmp_path / "packed", method=zipfile.ZIP_DEFLATED)
    big = zckpt.open(archive if is_local else f"{web.url}/c.zip")["big"]
    big[100]
    child = multiprocessing.get_context("fork").Process(target=lambda: np.testing.assert_equal(big[:], STATE["big"]))
    child.start()
    np.testing.assert_equal(big[400], STATE["big"][400])
    child.join()
    assert child.exitcode == 0
