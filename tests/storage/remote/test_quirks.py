"""Stores that break uploads off or lack features, and credentials from several places."""

import importlib
import sys
import types
from datetime import timedelta

import numpy as np
import pytest

import zckpt
from tests.support import places
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.places import Place

place = places.place

pytest.importorskip("obstore")

MIB = 1 << 20


def test_a_request_timeout_is_retried(place, proxy):
    for method, path in (("PUT", r"/c\."), ("PUT", "manifest.json"), ("GET", r"/c\.")):
        proxy.inject("400-timeout", method, path)
    place.save(1, storage_options=proxy.options)
    assert Place(place.url, proxy.address).seed() == 1
    assert sum(one.fault == "400-timeout" for one in proxy.requests) == 3


@pytest.mark.parametrize("packed", [False, True])
def test_a_large_file_is_sent_again_after_a_request_timeout_in_one_part(place, proxy, packed):
    saved = {"large": np.arange(9 * MIB // 4, dtype=np.uint32), "small": np.arange(5)}
    proxy.inject("400-timeout", "PUT", "first.*partNumber=2")
    proxy.inject("400-timeout", "PUT", "second.*partNumber=1")
    result = zckpt.save(f"{place.url}/first", saved, packed=packed, storage_options=proxy.options)
    assert result.bytes == 9 * MIB + 40
    zckpt.copy(f"{place.url}/first", f"{place.url}/second", storage_options=proxy.options)
    assert sum(one.fault == "400-timeout" for one in proxy.requests) == 2
    assert zckpt.verify(f"{place.url}/second", **place.options).ok
    np.testing.assert_array_equal(zckpt.open(f"{place.url}/second", **place.options)["large"][...], saved["large"])


def test_an_upload_whose_pieces_come_only_once_fails_after_a_request_timeout(place, proxy):
    storage = Place(place.url, proxy.address).storage
    attempt = storage.begin("0" * 32, overwrite=False)
    sink = storage.join(attempt.ticket)
    proxy.inject("400-timeout", "PUT", "partNumber=2")
    with pytest.raises(OSError, match=r"RequestTimeout.*check the network"):
        sink.write("packs/once", iter([bytes(9 * MIB)]))
    assert "packs/once" not in place.names()
    attempt.abort()


@pytest.mark.parametrize("refused", [{"if-match", "if-none-match"}, {"if-match"}], ids=["both", "if-match"])
def test_a_store_that_answers_conditions_with_501_is_used_without_them(place, proxy, refused):
    proxy.rule = lambda request: "501" if request.method == "PUT" and refused & request.headers.keys() else None
    with pytest.warns(RuntimeWarning, match="refuses them") as warned:
        place.save(1, storage_options=proxy.options)
    assert (len(warned), place.seed()) == (1, 1)
    with pytest.raises(zckpt.CheckpointExistsError):
        place.save(2, storage_options=proxy.options)
    with pytest.warns(RuntimeWarning, match="refuses them"):
        place.save(3, storage_options=proxy.options, overwrite=True)
    assert place.seed() == 3


@pytest.mark.parametrize(("fault", "remedy"), [("301", "AWS_REGION"), ("400-expired", "credential_provider")])
def test_a_wrong_region_and_an_expired_token_come_with_their_remedy(place, proxy, fault, remedy):
    proxy.rule = lambda _: fault
    for call in (lambda **options: place.save(1, **options), lambda **options: zckpt.open(place.url, **options)):
        with pytest.raises(zckpt.CheckpointError, match=remedy):
            call(storage_options=proxy.options)


@pytest.mark.parametrize("prefix", ["", "aws_"])
def test_given_keys_go_without_the_session_token_of_other_keys(place, proxy, monkeypatch, prefix):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "of-another-account")
    options = {prefix * ("key" in name) + name: value for name, value in proxy.options.items()}
    place.save(1, storage_options=options)
    assert place.seed() == 1
    assert not any("x-amz-security-token" in one.headers for one in proxy.requests)


def test_the_environments_own_keys_keep_their_session_token(place, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "their-token")
    with pytest.raises(zckpt.CheckpointError):  # MinIO issued no such token
        place.save(1, storage_options=proxy.options)
    assert {one.headers["x-amz-security-token"] for one in proxy.requests} == {"their-token"}


def test_credentials_from_boto3_are_kept_no_longer_than_they_are_sure_to_last(place, s3, monkeypatch):
    """obstore's real provider, over a stand-in for boto3."""
    for name in ("boto3", "boto3.session", "botocore", "botocore.credentials"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(Session=type("Session", (), {})))
    keys = types.SimpleNamespace(access_key=ACCESS_KEY, secret_key=SECRET_KEY, token=None)
    credentials = types.SimpleNamespace(get_frozen_credentials=lambda: keys)
    lifetimes = []

    class Provider(importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider):
        def __call__(self):
            lifetimes.append(self.ttl)
            return super().__call__()

    del sys.modules["obstore.auth.boto3"]
    provider = Provider(types.SimpleNamespace(get_credentials=lambda: credentials))
    place.save(1, storage_options=s3.options | {"secret_access_key": "unused", "credential_provider": provider})
    assert place.seed() == 1
    assert set(lifetimes) == {timedelta(minutes=10)}
    assert provider.ttl == timedelta(minutes=30)
