"""What goes over the wire to an object store, and how its client is configured."""

import json
import os
import socket
import subprocess
import sys
import traceback
from datetime import timedelta

import numpy as np
import pytest

import zckpt
from tests.support import places
from tests.support.minio import BUCKET, HOST, SECRET_KEY
from tests.support.places import Place, each_encoding, state

place = places.place

obstore = pytest.importorskip("obstore")

MIB = 1 << 20
CHUNK = r"/c\.|\.bin"


def large(mebibytes):
    return {"big": np.arange(mebibytes * MIB // 4, dtype=np.uint32)}


def downloaded(proxy):
    return sum(one.received for one in proxy.seen("GET", CHUNK))


@pytest.mark.parametrize("fault", [None, "500-after", "drop-after", "cut"])
def test_a_large_object_goes_in_parts_and_survives_lost_answers(place, proxy, fault):
    for method, step in (("POST", "uploads"), ("PUT", "partNumber"), ("POST", "uploadId"), ("GET", CHUNK)):
        proxy.inject(fault, method, step)
    zckpt.save(place.url, large(9), storage_options=proxy.options)
    assert {one.sent for one in proxy.seen("PUT", CHUNK)} == {8 * MIB, MIB}
    np.testing.assert_array_equal(zckpt.open(place.url, storage_options=proxy.options)["big"][...], large(9)["big"])


def test_a_failed_upload_is_not_mistaken_for_a_lost_answer(place, proxy):
    proxy.inject("403", "POST", "uploadId")
    with pytest.raises(zckpt.CheckpointError, match="AccessDenied"):
        zckpt.save(place.url, large(9), storage_options=proxy.options)
    assert place.chunks() == []


def test_an_upload_takes_its_pieces_only_as_fast_as_they_leave(place, proxy):
    storage = Place(place.url, proxy.address).storage
    attempt = storage.begin("0" * 32, overwrite=False)
    ahead = []

    def pieces():
        for made in range(56):
            ahead.append(made * MIB - sum(one.sent for one in proxy.seen("PUT", "big")))
            yield bytes(MIB)

    storage.join(attempt.ticket).write("packs/big", pieces())
    assert storage.size("packs/big") == 56 * MIB
    assert max(ahead) <= 24 * MIB
    attempt.abort()


def test_a_large_object_is_copied_between_prefixes_and_its_damage_reported(place):
    zckpt.save((place / "a").url, large(13), **place.options)
    zckpt.copy((place / "a").url, (place / "b").url, **place.options)
    assert zckpt.verify((place / "b").url, **place.options).ok
    (place / "a").damage()
    with pytest.raises(zckpt.CorruptCheckpointError, match="big"):
        zckpt.copy((place / "a").url, (place / "c").url, **place.options)
    assert (place / "c").chunks() == []


def test_neighbouring_chunks_of_a_pack_come_in_one_request(place, proxy):
    saved = {f"t{number}": np.full(1000, number) for number in range(50)}
    zckpt.save(place.url, saved, packed=True, **place.options)
    loaded = {name: np.zeros(1000, int) for name in list(saved)[::2]}
    zckpt.load(place.url, loaded, strict=False, storage_options=proxy.options)
    np.testing.assert_equal(loaded, {name: saved[name] for name in loaded})
    assert len(proxy.seen("GET", CHUNK)) == 1


def test_a_slice_downloads_only_its_block(place, proxy):
    zckpt.save(place.url, large(2), **place.options)
    assert zckpt.open(place.url, storage_options=proxy.options)["big"][300_000] == 300_000
    assert downloaded(proxy) == 256 << 10


@each_encoding
def test_a_verified_load_downloads_each_byte_once(place, proxy, encoding):
    result = zckpt.save(place.url, state(1) | large(9), **place.options, **encoding)
    loaded = state(0) | {"big": np.zeros_like(large(9)["big"])}
    zckpt.load(place.url, loaded, storage_options=proxy.options)
    np.testing.assert_equal(loaded, state(1) | large(9))
    assert downloaded(proxy) == result.bytes


@pytest.mark.parametrize("kept", [0, 3])
def test_what_does_not_fit_the_spool_is_downloaded_again(place, proxy, monkeypatch, kept):
    saved = {name: np.full(1000, ord(name), np.uint8) for name in "abcde"}
    zckpt.save(place.url, saved, **place.options)
    monkeypatch.setenv("ZCKPT_SPOOL_BYTES", str(kept * 1000 + 999))
    zckpt.load(place.url, loaded := {name: np.zeros(1000, np.uint8) for name in saved}, storage_options=proxy.options)
    np.testing.assert_equal(loaded, saved)
    assert downloaded(proxy) == (10 - kept) * 1000


def test_a_bad_spool_bound_is_named(place, monkeypatch):
    place.save(1)
    monkeypatch.setenv("ZCKPT_SPOOL_BYTES", "1GB")
    with pytest.raises(zckpt.CheckpointError, match="ZCKPT_SPOOL_BYTES"):
        place.seed()


def test_the_timeout_grows_with_the_request_unless_one_is_given(place, s3, monkeypatch):
    timeouts, real = [], obstore.put

    def put(store, *args, **options):
        timeouts.append(store.client_options["timeout"])
        return real(store, *args, **options)

    monkeypatch.setattr(obstore, "put", put)
    for options in (s3.options, s3.options | {"client_options": {"timeout": "77s"}}):
        bucket = zckpt.storage.locate(place.url, options)._bucket
        for size in (1, 9 * MIB):
            bucket.put(place.url.split("/", 3)[3], bytes(size))
    assert timeouts == ["1m 34s", "2m 38s", "77s", "77s"]


def test_a_forked_child_is_refused_instead_of_hanging(place, s3):
    place.save(1)
    script = """if True:
        import os, signal, sys, zckpt
        opened = zckpt.open(sys.argv[1])
        if os.fork() == 0:
            signal.alarm(100)
            try:
                opened["w"][...]
            except zckpt.CheckpointError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(opened["w"][...].shape)
    """
    output = subprocess.check_output(
        [sys.executable, "-c", script, place.url], env=os.environ | s3.environment, text=True
    )
    assert "'spawn'" in output
    assert "(300, 250)" in output


@pytest.mark.parametrize("options", [None, {"client_options": {"connect_timeout": "20s"}}, {"allow_http": True}])
def test_the_environment_configures_the_store_and_its_client(place, proxy, monkeypatch, options):
    for name, value in (proxy.address.environment | {"AWS_USER_AGENT": "from-the-environment"}).items():
        monkeypatch.setenv(name, value)
    zckpt.save(place.url, state(1), storage_options=options)
    assert {one.headers["user-agent"] for one in proxy.requests} == {"from-the-environment"}
    assert place.seed() == 1


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_storage_options_come_before_the_environment(place, proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, proxy.address.endpoint)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    place.save(1)
    assert (place.seed(), proxy.requests) == (1, [])


def test_plain_http_can_be_forbidden(place, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ALLOW_HTTP", "false")
    with pytest.raises(zckpt.CheckpointError):
        place.save(1, storage_options=proxy.options)
    assert proxy.requests == []


def test_a_certificate_bundle_that_is_missing_is_named(place, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with pytest.raises(zckpt.CheckpointError, match=r"ca\.pem"):
        place.save(1)


def failures(url, options):
    """All that a traceback shows, for each way to meet the store."""
    calls = (
        lambda: zckpt.save(url, state(1), storage_options=options),
        lambda: zckpt.open(url, storage_options=options),
        lambda: zckpt.CheckpointManager(url, storage_options=options).restore(state(0)),
    )
    for call in calls:
        with pytest.raises(zckpt.CheckpointError) as caught:
            call()
        assert not isinstance(caught.value, zckpt.CheckpointNotFoundError | zckpt.CorruptCheckpointError)
        yield "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("bucket", "changes", "cause"),
    [
        ("missing", {}, "bucket does not exist"),
        (BUCKET, {"secret_access_key": "hush-hush"}, "SignatureDoesNotMatch"),
        (BUCKET, {"access_key_id": "nobody"}, "InvalidAccessKeyId"),
        (BUCKET, {"session_token": "hush-hush\n"}, "line break"),
        (BUCKET, {"secret_acess_key": "hush-hush"}, "secret_acess_key"),
        (f"testkey:hush-hush@{BUCKET}", {}, "holds credentials"),
        (f"{BUCKET}/..", {}, "not a usable URL"),
        (f"{BUCKET}/a\nb", {}, "control characters"),
    ],
)
def test_a_bad_setting_is_named_without_its_secret(s3, bucket, changes, cause):
    for text in failures(f"s3://{bucket}/ckpt", s3.options | changes):
        assert cause in text
        assert "hush-hush" not in text
        assert SECRET_KEY not in text


def test_a_whole_bucket_is_no_place_for_one_checkpoint(s3):
    with pytest.raises(zckpt.CheckpointError, match="whole bucket"):
        zckpt.save(f"s3://{BUCKET}", state(1), storage_options=s3.options)


def test_a_folder_made_by_a_web_console_counts_as_empty(place):
    (place / "ckpt/").write(b"")
    (place / "ckpt").save(1)
    assert (place / "ckpt").seed() == 1


def made_up(scheme, endpoint):
    """Options for a client that can reach nothing but `endpoint`."""
    account = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
    own = {
        "s3": {"endpoint": endpoint, "region": "us-east-1", "access_key_id": "id", "secret_access_key": "hush-hush"},
        "gs": {"base_url": endpoint, "service_account_key": json.dumps(account), "bearer_token": "hush-hush"},
        "az": {"endpoint": endpoint, "account_name": "account", "sas_key": "sv=1&sig=hush-hush"},
    }
    pause = timedelta(milliseconds=1)
    backoff = {"init_backoff": pause, "max_backoff": 2 * pause, "base": 2}
    return own[scheme] | {"retry_config": {"max_retries": 1, "backoff": backoff, "retry_timeout": timedelta(minutes=1)}}


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_each_kind_of_store_reports_a_refusal_and_an_endpoint_that_is_down(proxy, scheme):
    proxy.rule = lambda _: "403"
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        down = f"http://{HOST}:{closed.getsockname()[1]}"
        for endpoint, cause in ((proxy.address.endpoint, "403 Forbidden"), (down, "Connection refused")):
            for text in failures(f"{scheme}://bucket/ckpt", made_up(scheme, endpoint)):
                assert cause in text
                assert "hush-hush" not in text
    assert proxy.seen("GET", "^/bucket/ckpt/manifest.json")
