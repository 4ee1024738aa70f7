"""The commit on an object store, under races, lost answers, failures and sweeps. The proxy decides the order."""

import itertools
import secrets
import time

import pytest

import zckpt
from tests.support import places
from tests.support.places import Place, state, sweep_later
from zckpt.storage import base

place = places.place

MANIFEST = r"manifest\.json"


@pytest.fixture
def target(place):
    return place / "ckpt"


@pytest.fixture
def rival(target, tmp_path):
    """Commits state 2 at the target. By a copy, since the saves of one process wait for one another."""
    zckpt.save(tmp_path / "rival", state(2))
    return lambda **options: zckpt.copy(tmp_path / "rival", target.url, **(target.options | options))


def data_of(directory):
    return [name for name in directory.names() if "/.zckpt/" not in name]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("fault", ["500", "500-after", "drop", "drop-after", "cut"])
def test_a_save_survives_a_fault_in_each_of_its_requests(target, proxy, fault, overwrite):
    if overwrite:
        target.save(1)
    tries = {}

    def every_other(request):
        return next(tries.setdefault((request.method, request.path, request.query), itertools.cycle([fault, None])))

    proxy.rule = every_other
    target.save(2, overwrite=overwrite, storage_options=proxy.options)
    assert Place(target.url, proxy.address).seed() == 2
    assert proxy.seen("PUT", MANIFEST)[0].fault == fault
    assert len(target.chunks()) == 2
    assert not any(name.startswith(".zckpt/roots") for name in target.names())
    assert ("arrays/w/c.0.0" in target.names()) != overwrite


def test_a_conflict_answer_to_the_commit_is_tried_again(target, proxy):
    proxy.inject("409", "PUT", MANIFEST)
    target.save(1, storage_options=proxy.options)
    assert target.seed() == 1


def test_a_commit_that_is_stored_but_never_acknowledged_succeeds(target, proxy):
    proxy.inject("500-after", "PUT", MANIFEST, times=99)
    target.save(1, storage_options=proxy.options)
    assert target.seed() == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_outage_from_any_write_on_leaves_one_whole_checkpoint_and_a_sweep_the_rest(place, proxy, overwrite):
    options = proxy.options
    options["retry_config"]["max_retries"] = 0
    outcomes = set()
    for last in itertools.count():
        directory = place / str(last)
        target, writes = directory / "ckpt", []
        if overwrite:
            target.save(1, packed=True)

        def outage(request, last=last, writes=writes):
            if len(writes) > last:
                return "500"
            writes += [request] * (request.method != "GET")
            return "500-after" if len(writes) > last else None

        proxy.rule = outage
        try:
            target.save(2, overwrite=overwrite, packed=True, storage_options=options)
            is_reported = True
        except zckpt.CheckpointError:
            is_reported = False
        sweep_later(directory)
        seed = target.seed() if target.storage.holds_checkpoint() else None
        assert seed == 2 or not is_reported
        outcomes.add(seed)
        target.save(3, overwrite=True, packed=True)
        sweep_later(directory)
        assert (target.seed(), len(target.chunks())) == (3, 1)
        if len(writes) <= last:
            break
    assert outcomes == {1 if overwrite else None, 2}


@pytest.mark.parametrize("moment", ["claim", "roots/plain", r"c\.0\.0", MANIFEST])
def test_of_two_racing_writers_the_first_to_commit_stands(target, proxy, rival, moment):
    proxy.inject(rival, "PUT", moment)
    with pytest.raises(zckpt.CheckpointExistsError, match="Another job"):
        target.save(1, storage_options=proxy.options)
    assert (target.seed(), len(target.chunks())) == (2, 2)


@pytest.mark.parametrize(("moment", "winner"), [(r"c\.0\.0", 1), (MANIFEST, 2)])
def test_racing_overwrites_leave_one_whole_checkpoint(target, proxy, rival, moment, winner):
    target.save(7)
    proxy.inject(lambda: rival(overwrite=True), "PUT", moment)
    try:
        target.save(1, overwrite=True, storage_options=proxy.options)
    except zckpt.CheckpointExistsError:
        assert winner == 2
    assert (target.seed(), len(target.chunks())) == (winner, 2)


def test_a_sweep_spares_a_live_attempt_though_its_own_clock_is_ahead(place, target, proxy, monkeypatch):
    def sweep():
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time: now() + 10 * base.ABANDONED_SECONDS)
            place.storage.sweep()

    proxy.inject(sweep, "PUT", "index/")
    target.save(1, storage_options=proxy.options)
    assert target.seed() == 1


@pytest.mark.parametrize("moment", ["index/", "if-match"], ids=["while writing", "as it seals"])
def test_an_attempt_that_was_swept_cannot_commit(place, target, proxy, moment):
    target.save(1)

    def sweep_once(request):
        if request.method == "PUT" and (moment in request.path or moment in request.headers):
            proxy.rule = lambda _: None
            sweep_later(place)

    proxy.rule = sweep_once
    with pytest.raises(zckpt.CheckpointError, match="Nothing was committed"):
        target.save(2, overwrite=True, storage_options=proxy.options)
    sweep_later(place)
    assert (target.seed(), len(target.chunks())) == (1, 2)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_sweep_cannot_take_the_files_of_a_commit_that_is_under_way(place, target, proxy, overwrite):
    if overwrite:
        target.save(1)
    proxy.inject(lambda: sweep_later(place) or sweep_later(place), "PUT", MANIFEST)
    target.save(2, overwrite=overwrite, storage_options=proxy.options)
    assert (target.seed(), len(target.chunks())) == (2, 2)


def test_a_heartbeat_that_lands_during_a_sweep_saves_the_attempt(place, target, proxy, monkeypatch):
    monkeypatch.setattr(base, "HEARTBEAT_SECONDS", 0.01)
    attempt = target.storage.begin(secrets.token_hex(16), overwrite=False)
    marker = target / ".zckpt/roots/plain"

    def await_a_beat():
        seen = marker.read()
        while marker.read() == seen:
            time.sleep(0.01)

    proxy.inject(await_a_beat, "PUT", "roots/plain", times=99)
    sweep_later(Place(place.url, proxy.address))
    assert target.storage.join(attempt.ticket)
    attempt.abort()


def test_a_commit_that_lands_after_its_files_were_swept_is_taken_back(place, target, proxy, rival):
    def long_absence():
        rival()
        sweep_later(place)
        target.storage.remove()

    proxy.inject(long_absence, "PUT", MANIFEST)
    with pytest.raises(zckpt.CheckpointError, match="Nothing was committed"):
        target.save(1, storage_options=proxy.options)
    assert not target.storage.holds_checkpoint()


def test_removing_a_checkpoint_spares_the_attempt_that_is_to_replace_it(target, proxy):
    target.save(1)
    proxy.inject(target.storage.remove, "PUT", "index/")
    target.save(2, overwrite=True, storage_options=proxy.options)
    assert target.seed() == 2


def test_a_straggler_of_a_failed_attempt_neither_makes_nor_touches_a_checkpoint(place, target):
    attempt = target.storage.begin(secrets.token_hex(16), overwrite=False)
    straggler = target.storage.join(attempt.ticket)
    attempt.abort()
    straggler.write("index/00001.json", [b"late"])
    assert not target.storage.holds_checkpoint()
    sweep_later(place)
    assert target.names() == [".zckpt/claim"]
    target.save(1)
    straggler.write("arrays/w/c.0.0", [b"later still"])
    assert target.seed() == 1


def test_a_failed_save_removes_its_files_and_keeps_the_old_checkpoint(place, target, proxy):
    target.save(1)
    before = data_of(place)
    proxy.inject("403", "PUT", "index/")
    with pytest.raises(zckpt.CheckpointError, match="AccessDenied"):
        target.save(2, overwrite=True, storage_options=proxy.options)
    assert (target.seed(), data_of(place)) == (1, before)


def test_a_removal_deletes_the_manifest_first_and_a_sweep_finishes_it(place, target, proxy):
    target.save(1)
    proxy.inject("403", "POST", "delete")
    proxy.inject(None, "POST", "delete")
    with pytest.raises(PermissionError):
        Place(target.url, proxy.address).storage.remove()
    assert target.chunks()
    assert not target.storage.holds_checkpoint()
    sweep_later(place)
    assert data_of(place) == []


def test_a_sweep_deletes_nothing_that_a_damaged_manifest_might_name(place, target, proxy):
    proxy.inject("403", "POST", "delete")  # the marker outlives the commit
    target.save(1, storage_options=proxy.options)
    assert ".zckpt/roots/plain" in target.names()
    whole = (manifest := target / "manifest.json").read()
    manifest.write(whole[:-5])
    sweep_later(place)
    manifest.write(whole)
    sweep_later(place)
    assert (target.seed(), ".zckpt/roots/plain" in target.names()) == (1, False)


def test_a_store_that_ignores_conditions_is_named_once_and_never_mixes_two_saves(place, target, proxy, rival):
    proxy.rule = lambda _: "strip"

    def commit_first():
        rival(storage_options=proxy.options)
        return "strip"

    with (
        pytest.warns(RuntimeWarning, match="ignores conditional puts") as caught,
        zckpt.CheckpointManager((place / "run").url, background=False, storage_options=proxy.options) as run,
    ):
        assert all(run.save(step, {"step": step}) for step in (1, 2))
    assert len(caught) == 1
    proxy.inject(commit_first, "PUT", MANIFEST)
    with pytest.warns(RuntimeWarning, match="ignores conditional puts"):
        target.save(1, storage_options=proxy.options)
    assert target.seed() == 1


def test_a_client_with_conditional_puts_turned_off_saves_with_the_same_warning(target, s3):
    for seed in (1, 2):
        with pytest.warns(RuntimeWarning, match="ignores conditional puts"):
            target.save(seed, overwrite=True, storage_options=s3.options | {"conditional_put": "disabled"})
        assert (target.seed(), len(target.chunks())) == (seed, 2)


def test_keys_that_may_only_read_can_restore(place, proxy, monkeypatch):
    (place / "step_00000001").save(1, step=1)
    (place / "step_00000002").storage.begin(secrets.token_hex(16), overwrite=False).abort(keep_files=True)
    monkeypatch.setattr(base, "ABANDONED_SECONDS", -60.0)
    proxy.rule = lambda request: None if request.method in ("GET", "HEAD") else "403"
    assert zckpt.CheckpointManager(place.url, storage_options=proxy.options).restore({"seed": 0}) == 1
