"""Copying, packing and resharding in one process."""

import errno
import json
import os
import tracemalloc

import numpy as np
import pytest

import zckpt
from tests.support import places
from tests.support.places import Place, each_encoding, new_place, on_both, state
from zckpt.engine.chunks.source import Source
from zckpt.engine.tools import rewrite
from zckpt.format.sealing import seal
from zckpt.plan.resplit import Target

place = places.place


@pytest.fixture
def folder(request):
    return new_place("file", request)


@pytest.fixture
def source(folder):
    (folder / "source").save(1, step=5, metadata={"loss": 0.5})
    return folder / "source"


def copy(source, target, **options):
    rewrite.copy(Source.open(source.storage), target.storage, **options)


def files(place):
    return {name: (place / name).read() for name in place.names()}


def interrupt_once_whole(source, target, monkeypatch, **options):
    def fail(*_):
        raise OSError(errno.EIO, "unplugged")

    with monkeypatch.context() as patch:
        patch.setattr(
            Source, "part_bytes", lambda *args, real=Source.part_bytes: fail() if args[0]._parts else real(*args)
        )
        with pytest.raises(zckpt.CheckpointError, match="unplugged"):
            copy(source, target, **options)


@on_both
@pytest.mark.parametrize("overwrite", [False, True])
def test_an_interrupted_copy_is_out_of_sight_and_resumes(source, place, monkeypatch, overwrite):
    target = place / "copy"
    if overwrite:
        target.save(2)
    interrupt_once_whole(source, target, monkeypatch, overwrite=overwrite)
    assert target.seed() == 2 if overwrite else not target.storage.holds_checkpoint()
    for name in source.chunks():  # so the copy can only end well by keeping what it has
        (source / name).delete()
    copy(source, target, overwrite=overwrite)
    assert (target.seed(), len(place.chunks())) == (1, 2)


@on_both
def test_a_resumed_copy_does_not_keep_a_file_that_went_bad(source, place, monkeypatch):
    interrupt_once_whole(source, place / "copy", monkeypatch)
    place.damage()
    copy(source, place / "copy")
    assert (place / "copy").seed() == 1


def test_a_copy_started_twice_commits_once_and_loses_nothing(source, place, proxy):
    target = place / "copy"
    proxy.inject(lambda: copy(source, target), "PUT", "index/")
    with pytest.raises(zckpt.CheckpointError, match="started twice"):
        copy(source, Place(target.url, proxy.address))
    assert target.seed() == 1


@on_both
def test_a_copy_succeeds_again_only_over_an_intact_copy_of_the_same_checkpoint(source, place):
    copy(source, target := place / "copy")
    copy(source, target)
    target.damage()
    with pytest.raises(zckpt.CheckpointExistsError, match="does not verify"):
        copy(source, target)
    copy(source, target, overwrite=True)
    copy(source, target)
    assert (target.seed(), len(place.chunks())) == (1, 2)
    edit_manifest(source, step=6)  # the same id
    with pytest.raises(zckpt.CheckpointExistsError):
        copy(source, target)


def edit_manifest(place, **changes):
    members = json.loads((place / "manifest.json").read()) | changes
    del members["manifest_sha256"]
    (place / "manifest.json").write(seal(json.dumps(members).encode()))


def test_a_copy_to_another_root_keeps_the_fields_of_a_later_version(source, folder, place):
    edit_manifest(source, format_version="1.7", novelty=[1.5])
    place.save(2)
    copy(source, place, overwrite=True)
    copy(place, folder / "back")
    members = [json.loads((one / "manifest.json").read()) for one in (source, place, folder / "back")]
    assert members[1]["root"].startswith("attempt-")
    assert members[2] | {"manifest_sha256": 0} == members[0] | {"manifest_sha256": 0}
    assert (folder / "back").seed() == 1


@on_both
def test_a_damaged_source_replaces_nothing_and_leaves_nothing(source, place):
    (target := place / "copy").save(2)
    name = source.damage()
    opened = Source.open(source.storage)
    for call in (
        lambda: copy(source, target, overwrite=True),
        lambda: rewrite.repack(opened, target.storage, packed=True, overwrite=True),
        lambda: rewrite.reshard(opened, target.storage, Target.parse(2), rechunk=True, overwrite=True),
    ):
        with pytest.raises(zckpt.CorruptCheckpointError, match=name):
            call()
    assert (target.seed(), len(place.chunks())) == (2, 2)


def awkward():
    tied = np.arange(35.0).reshape(7, 5)
    own = zckpt.PerRank({"count": 3, "rows": np.arange(4)})
    return {"a": tied, "b": tied, "empty": np.zeros((0, 3)), "scalar": np.array(2.5), "own": own, "text": "x"}


def assert_same_tensors(one, other):
    first, second = zckpt.open(one.url, **one.options), zckpt.open(other.url, **other.options)
    np.testing.assert_equal(*({name: opened[name][...] for name in opened} for opened in (first, second)))
    assert zckpt.verify(other.url, **other.options).problems == []


@on_both
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_packing_and_unpacking_gives_the_same_files(folder, place, compression):
    plain, packed, back = folder / "plain", place / "packed", folder / "back"
    zckpt.save(plain.url, awkward(), compression=compression, step=3)
    rewrite.repack(Source.open(plain.storage), packed.storage, packed=True)
    rewrite.repack(Source.open(packed.storage), back.storage, packed=False)
    assert packed.chunks() == ["packs/00000.0.bin"]
    assert_same_tensors(plain, packed)
    assert files(back) | {"manifest.json": b""} == files(plain) | {"manifest.json": b""}
    zckpt.load(back.url, loaded := awkward() | {"own": zckpt.PerRank(None), "text": ""})
    assert (loaded["own"].value["count"], loaded["text"]) == (3, "x")


@each_encoding
@pytest.mark.parametrize("rechunk", [False, True])
def test_ties_odd_shapes_and_per_rank_values_survive_a_reshard_and_back(folder, encoding, rechunk):
    one, many, back = (folder / name for name in ("one", "many", "back"))
    zckpt.save(one.url, awkward(), **encoding)
    zckpt.reshard(one.url, many.url, world_size=9, rechunk=rechunk)
    zckpt.reshard(many.url, back.url, world_size=1, rechunk=rechunk)
    assert_same_tensors(one, many)
    tensors = Source.open(many.storage).manifest.tensors
    assert tensors["a"] == tensors["b"]
    zckpt.load(back.url, loaded := awkward() | {"own": zckpt.PerRank(None)})
    np.testing.assert_equal(loaded["own"].value, awkward()["own"].value)


def test_a_reshard_links_every_file_and_reads_no_chunk(source, folder, monkeypatch):
    monkeypatch.setattr(Source, "fetch_stored", None)
    zckpt.reshard(source.url, (target := folder / "new").url, world_size=3)
    assert target.names() == source.names()
    own = [name for name in source.names() if not os.path.samefile((source / name).url, (target / name).url)]
    assert own == ["manifest.json"]
    source.storage.remove()
    opened = zckpt.open(target.url)
    assert (target.seed(), opened.step, opened.metadata) == (1, 5, {"loss": 0.5})


def test_a_reshard_inside_a_bucket_moves_no_chunk_through_the_client(place, proxy):
    (place / "a").save(1)
    zckpt.reshard((place / "a").url, (place / "b").url, world_size=3, storage_options=proxy.options)
    assert sum(one.sent + one.received for one in proxy.requests) < 50_000
    assert (place / "b").seed() == 1


def test_a_reshard_writes_anew_a_zarr_document_that_was_changed_or_lost(source, folder):
    (source / "arrays/w/zarr.json").write(b"{}")
    (source / "zarr.json").delete()
    zckpt.reshard(source.url, (folder / "new").url, world_size=3)
    assert (folder / "new").seed() == 1


def test_a_reshard_refuses_a_short_chunk(source, folder):
    (source / "arrays/w/c.0.0").write(b"short")
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"c\.0\.0"):
        zckpt.reshard(source.url, (folder / "new").url, world_size=3)
    assert os.listdir(folder.url) == ["source"]


@on_both
def test_a_reshard_notices_that_its_source_was_replaced(place):
    (source := place / "a").save(1)
    opened = Source.open(source.storage)
    opened.load_parts({0: "the index"})
    source.storage.remove()
    source.save(2)
    with pytest.raises(zckpt.CheckpointNotFoundError, match="replaced"):
        rewrite.reshard(opened, source.storage, Target.parse(2), overwrite=True)
    assert source.seed() == 2


@on_both
def test_a_reshard_copies_where_it_cannot_link(source, place, monkeypatch):
    def link(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", link)
    zckpt.reshard(source.url, (place / "new").url, world_size=3, **place.options)
    assert (place / "new").seed() == 1


@pytest.mark.parametrize("rechunk", [False, True])
@pytest.mark.parametrize(
    ("options", "region"),
    [
        ({"axis": 1}, np.s_[:, 189:]),
        ({"mesh": (2, 2), "axis": (0, 1)}, np.s_[150:, 125:]),
        ({"mesh": (2, 2), "axis": (None, 0)}, np.s_[150:]),
    ],
)
def test_a_mesh_and_its_axes_decide_each_ranks_region(source, folder, options, region, rechunk):
    zckpt.reshard(source.url, (folder / "new").url, world_size=4, rechunk=rechunk, **options)
    np.testing.assert_array_equal(zckpt.open((folder / "new").url).read_rank(3)["w"], state(1)["w"][region])
    assert (folder / "new").seed() == 1


def test_rewriting_streams(folder, monkeypatch):
    monkeypatch.setenv("ZCKPT_THREADS", "1")
    zckpt.save((source := folder / "a").url, {"big": np.arange(48 << 18, dtype=np.uint32).reshape(64, -1)})
    tracemalloc.start()
    try:
        copy(source, folder / "b")
        rewrite.repack(Source.open(source.storage), (folder / "b").storage, packed=True, overwrite=True)
        zckpt.reshard((folder / "b").url, (folder / "b").url, world_size=2, axis=1, rechunk=True, overwrite=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20
    assert_same_tensors(source, folder / "b")
