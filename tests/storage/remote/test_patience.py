"""How long a store that throttles is waited for, and what ends the wait."""

import importlib
import itertools
import random
import signal
import threading
import types

import numpy as np
import pytest

import zckpt
from tests.support import places
from tests.support.places import Place, state

place = places.place

pytest.importorskip("obstore")
bucket = importlib.import_module("zckpt.storage.remote.bucket")
retries = importlib.import_module("zckpt.storage.remote.retries")


@pytest.fixture(autouse=True)
def _hurried(monkeypatch):
    """zckpt's own retries as they are by default, but with short pauses, and none by obstore."""
    monkeypatch.setattr(bucket, "retry_config", lambda is_patient: {"max_retries": 0})
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "_LONGEST_PAUSE", 0.002)
    monkeypatch.setattr(retries, "_PAUSES_IF_BROKEN", [0.001] * 4)


@pytest.mark.parametrize("fault", ["503", "429"])
def test_a_save_and_a_load_outlast_more_refusals_than_obstore_would(place, proxy, fault):
    throttled = Place(place.url, proxy.address)
    before = random.getstate()
    for path in (r"/c\.", "manifest.json"):
        proxy.inject(fault, "PUT", path, times=30)
    throttled.save(1, storage_options=proxy.address.default_options)
    proxy.inject(fault, "GET", r"/c\.", times=30)
    zckpt.load(place.url, loaded := state(0), storage_options=proxy.address.default_options)
    assert places.seed_of(loaded) == 1
    assert sum(one.fault == fault for one in proxy.requests) == 90
    assert random.getstate() == before


def test_endless_throttling_is_waited_for_once_and_explained(place, proxy, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.2)
    proxy.rule = lambda _: "503" if proxy.seen("PUT", r"/c\.") else None
    with pytest.raises(zckpt.CheckpointError, match=r"503.*packed=True.*retry_config"):
        place.save(1, storage_options=proxy.address.default_options)
    clean_up = [one for one in proxy.seen("GET", "/roots/") if one.fault]
    assert len(clean_up) == 1


def test_a_later_spell_of_throttling_gets_new_patience(monkeypatch):
    now = 0.0
    monkeypatch.setattr(retries, "time", types.SimpleNamespace(monotonic=lambda: now, sleep=lambda _: None))
    health, refusal = retries.Health("s3://bucket"), retries.Fault.of_obstore(OSError("status code: 503"))
    request = retries.Retries(health, is_patient=True)
    while request.wait(refusal):
        now += 10
    assert now == retries.PATIENCE_SECONDS
    assert not retries.Retries(health, is_patient=True).wait(refusal)
    now += 3600
    assert retries.Retries(health, is_patient=True).wait(refusal)


def test_a_given_retry_config_is_the_limit(place, proxy):
    proxy.rule = lambda _: "503"
    with pytest.raises(zckpt.CheckpointError, match="503"):
        place.save(1, storage_options=proxy.options)
    assert len(proxy.requests) == 1 + proxy.options["retry_config"]["max_retries"]


def test_an_endpoint_that_never_answers_is_not_asked_again(place, proxy):
    proxy.rule = lambda _: proxy.closed.wait() and "drop"
    options = proxy.options | {"client_options": {"timeout": "300ms"}, "retry_config": {"max_retries": 0}}
    with pytest.raises(zckpt.CheckpointError, match="TimedOut"):
        place.save(1, storage_options=options)
    assert len(proxy.requests) <= 1


@pytest.mark.parametrize("other", ["500", "drop"])
def test_other_faults_among_the_refusals_do_not_end_the_wait(place, proxy, other):
    faults = itertools.islice(itertools.cycle([other, "503"]), 30)
    proxy.inject(lambda: next(faults), "PUT", "manifest.json", times=30)
    place.save(1, storage_options=proxy.address.default_options)
    assert place.seed() == 1


def test_a_store_that_only_fails_is_not_waited_for(place, proxy):
    proxy.inject("500", "PUT", "manifest.json", times=99)
    with pytest.raises(zckpt.CheckpointError, match="500"):
        place.save(1, storage_options=proxy.address.default_options)
    assert len(proxy.seen("PUT", "manifest.json")) == 5


def test_a_long_wait_is_logged_once(place, proxy, monkeypatch, caplog):
    monkeypatch.setattr(retries, "_SILENT_SECONDS", 0)
    proxy.inject("503", "PUT", "manifest.json", times=9)
    place.save(1, storage_options=proxy.address.default_options)
    (message,) = caplog.messages
    assert "s3://checkpoints is throttling" in message


@pytest.mark.parametrize("last", ["partNumber", "uploadId=[^&]*$"], ids=["part", "completion"])
def test_a_large_upload_that_was_throttled_in_vain_is_not_followed_by_another_wait(place, proxy, monkeypatch, last):
    """obstore does the waiting here, so the clock is moved on as if it had."""
    now = 0.0
    clock = types.SimpleNamespace(monotonic=lambda: now, sleep=lambda _: pytest.fail("it waits again"))
    monkeypatch.setattr(retries, "time", clock)

    def throttle_from_now_on():
        nonlocal now
        now = retries.PATIENCE_SECONDS
        proxy.rule = lambda _: "503"
        return "503"

    proxy.inject(throttle_from_now_on, "PUT" if last == "partNumber" else "POST", last)
    with pytest.raises(OSError, match="503"):
        bucket.Bucket("s3://checkpoints", proxy.address.default_options).upload("large", [bytes(9 << 20)])


def test_ctrl_c_ends_the_wait_of_all_threads_and_of_the_clean_up(place, proxy, monkeypatch):
    monkeypatch.setenv("ZCKPT_THREADS", "4")
    refusals = itertools.count()

    def rule(request):
        if not proxy.seen("PUT", r"/c\."):
            return None
        number = next(refusals)
        if number == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return "503" if number < 2000 else None

    proxy.rule = rule
    saved = {str(number): np.zeros(3) for number in range(4)}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            zckpt.save(place.url, saved, storage_options=proxy.address.default_options)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert next(refusals) < 2000
    assert not place.storage.holds_checkpoint()
