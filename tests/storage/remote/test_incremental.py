"""Saves and copies with a base on MinIO. A proxy counts what is uploaded."""

import pytest

import zckpt
from tests.support.places import Place, each_encoding, on_both, place  # noqa: F401
from tests.support.sharing import assert_holds, tuned

LARGE = tuned(0)["frozen"]["large"].nbytes


@pytest.fixture
def run(proxy):
    return Place(proxy.address.new_url(), proxy.address)


def save(run, step, **options):
    base = (run / (step - 1)).url if step else None
    return zckpt.save((run / step).url, tuned(step), base=base, **run.options, **options)


def uploaded(proxy):
    count = sum(request.sent for request in proxy.seen("PUT"))
    proxy.requests.clear()
    return count


def damage_largest(checkpoint):
    file = max((checkpoint / name for name in checkpoint.chunks()), key=lambda one: len(one.read()))
    file.write(file.read()[:-1] + bytes([file.read()[-1] ^ 1]))


@each_encoding
def test_unchanged_objects_are_copied_by_the_store_and_outlive_their_base(run, proxy, encoding):
    full = save(run, 0, **encoding)
    save(run, 1, **encoding)
    uploaded(proxy)
    result = save(run, 2, **encoding)
    assert result.bytes < uploaded(proxy) < LARGE / 20
    assert result.bytes + result.bytes_reused == pytest.approx(full.bytes, abs=100)
    for step in (0, 1):
        (run / step).storage.remove()
    assert_holds((run / 2).url, 2, **run.options)


@pytest.mark.parametrize("packed", [False, True])
def test_a_damaged_object_is_not_inherited(run, packed):
    for step in (0, 1):
        save(run, step, packed=packed)
    damage_largest(run / 1)
    assert 0 < save(run, 2, packed=packed).bytes_reused < LARGE
    assert_holds((run / 2).url, 2, **run.options)


@pytest.mark.parametrize("packed", [False, True])
def test_a_store_that_refuses_to_copy_costs_only_the_saving(run, proxy, packed):
    for step in (0, 1):
        save(run, step, packed=packed)
    proxy.rule = lambda request: "403" if "x-amz-copy-source" in request.headers else None
    assert save(run, 2, packed=packed).bytes_reused == 0
    assert_holds((run / 2).url, 2, **run.options)


def test_a_base_in_a_folder_is_of_no_use_to_a_store_nor_the_reverse(run, tmp_path):
    zckpt.save(tmp_path / "0", tuned(0))
    assert zckpt.save((run / 1).url, tuned(1), base=tmp_path / "0", **run.options).bytes_reused == 0
    assert zckpt.save(tmp_path / "2", tuned(2), base=(run / 1).url, **run.options).bytes_reused == 0
    assert_holds((run / 1).url, 1, **run.options)
    assert_holds(tmp_path / "2", 2)


@pytest.mark.parametrize("packed", [False, True])
def test_a_mirror_in_a_store_is_sent_only_what_changed(run, proxy, tmp_path, packed):
    with zckpt.CheckpointManager(
        tmp_path, 1, incremental=True, packed=packed, mirror=run.url, **run.options
    ) as manager:
        for step in range(3):
            uploaded(proxy)
            manager.save(step, tuned(step))
            manager.wait()
    assert uploaded(proxy) < LARGE / 20
    assert_holds((run / "step_00000002").url, 2, **run.options)


@on_both
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("fault", ["chunk", "index", "missing"])
def test_a_copy_inherits_no_fault_of_its_base(place, tmp_path, packed, fault):  # noqa: F811
    for step in range(3):
        zckpt.save(tmp_path / str(step), tuned(step), base=tmp_path / str(step - 1), packed=packed)
    if fault != "missing":
        zckpt.copy(tmp_path / "1", (place / 1).url, **place.options)
    if fault == "chunk":
        damage_largest(place / 1)
    if fault == "index":
        (place / "1/index/00000.json").write(b"{}")
    zckpt.copy(tmp_path / "2", (place / 2).url, base=(place / 1).url, **place.options)
    assert_holds((place / 2).url, 2, **place.options)
