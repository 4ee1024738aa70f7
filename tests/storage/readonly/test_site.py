"""Checkpoints and other files on web servers, well-behaved or not."""

import base64
import dataclasses
import functools
import gzip
import http.server
import multiprocessing
import os
import pickle
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.storage.readonly.samples import BLOCK, STATE, assert_reads_right, big_file, blank, flip, loaded
from tests.support.web import Answer, WebServer, answer_with
from zckpt.storage.readonly import http_client
from zckpt.storage.remote import retries

PAGE = Answer(200, {"Content-Type": "text/html"}, b"\n<!DOCTYPE html><html>Nothing here" + b" " * 5000)


def without_range(request):
    return dataclasses.replace(request, headers={})


def ignores_ranges(web, request):
    return web.plain(without_range(request))


def gives_no_length(web, request):
    answer = ignores_ranges(web, request)
    return Answer(answer.status, {"Content-Length": None}, answer.body, cut=len(answer.body))


def compresses(web, request):
    answer = ignores_ranges(web, request)
    return Answer(answer.status, {"Content-Encoding": "gzip"}, gzip.compress(answer.body, 0))


def keeps_files_compressed(web, request):
    """As S3 does for objects that were uploaded so: ranges count compressed bytes."""
    answer = ignores_ranges(web, request)
    if answer.status != 200:
        return answer
    level = 0 if len(answer.body) > 1 << 20 else 1
    return answer_with(gzip.compress(answer.body, level, mtime=0), request, {"Content-Encoding": "gzip"})


def caps_ranges(web, request):
    if "range" in request.headers:
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        request.headers["range"] = f"bytes={first}-{min(last, first + 300_000)}"
    return web.plain(request)


def gives_another_range(web, request):
    if "range" in request.headers:
        request.headers["range"] = "bytes=1-1000"
    return web.plain(request)


def calls_a_range_the_whole(web, request):
    answer = web.plain(request)
    answer.status = {206: 200}.get(answer.status, answer.status)
    return answer


def redirects(web, request):
    if request.path.startswith("/moved/"):
        return web.plain(request, request.path.removeprefix("/moved"))
    return Answer(302, {"Location": f"/moved{request.path}"})


def has_a_page_for_404(web, request):
    answer = web.plain(request)
    return PAGE if answer.status == 404 else answer


def calls_everything_html(web, request):
    answer = web.plain(request)
    answer.headers["Content-Type"] = "text/html"
    return answer


def forbids_what_is_missing(web, request):
    answer = web.plain(request)
    return Answer(403) if answer.status == 404 else answer


def fails_by_turns(web, request):
    tries = sum(one.path == request.path and one.headers == request.headers for one in web.requests)
    answer = web.plain(request)
    answer.cut = len(answer.body) // 2
    return [web.plain(request), Answer(502), answer, Answer(429)][tries % 4]


SERVERS = [
    WebServer.plain,
    ignores_ranges,
    gives_no_length,
    compresses,
    keeps_files_compressed,
    caps_ranges,
    gives_another_range,
    calls_a_range_the_whole,
    redirects,
    has_a_page_for_404,
    calls_everything_html,
    forbids_what_is_missing,
    fails_by_turns,
]


@pytest.mark.parametrize("rule", SERVERS, ids=lambda rule: rule.__name__)
def test_any_server_gives_the_right_values(web, tmp_path, rule):
    web.rule = functools.partial(rule, web)
    assert_reads_right(f"{web.url}/packed", tmp_path / "copy")
    shutil.make_archive(tmp_path / "zeros", "zip", zckpt.save(tmp_path / "zeros", {"w": np.zeros(200_000)}).path)
    np.savez(tmp_path / "other.npz", w=np.zeros(200_000))
    for name in ("zeros", "zeros.zip", "other.npz"):
        np.testing.assert_equal(zckpt.open(f"{web.url}/{name}")["w"][-3:], [0, 0, 0])


def test_pythons_own_server_gives_the_right_values(web, tmp_path):
    """It ignores ranges, lists folders, and here answers one request at a time."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert_reads_right(f"http://127.0.0.1:{server.server_port}/plain/", tmp_path / "copy")
            with pytest.raises(zckpt.CheckpointNotFoundError, match=r"There is no checkpoint.*with a web page"):
                zckpt.open(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


@pytest.mark.parametrize("name", ["plain", "packed/manifest.json"])
def test_a_slice_costs_its_block_and_a_load_each_byte_once(web, name):
    opened = zckpt.open(f"{web.url}/{name}")
    assert all(request.path.endswith("manifest.json") for request in web.requests)
    np.testing.assert_equal(opened["big"][300], STATE["big"][300])
    assert BLOCK <= web.sent() < BLOCK + 8000
    web.requests.clear()
    loaded(f"{web.url}/{name}")
    assert 0 < web.sent() - STATE["big"].nbytes - 800_000 < 8000


def test_a_file_that_comes_whole_is_downloaded_once(web):
    web.rule = functools.partial(ignores_ranges, web)
    big = zckpt.open(f"{web.url}/plain")["big"]
    for row in (500, 0, 200):
        np.testing.assert_equal(big[row], STATE["big"][row])
    assert web.sent("big") == STATE["big"].nbytes


@pytest.mark.parametrize(("room", "downloads"), [("1000000", 1), ("0", 2)])
def test_whole_files_are_kept_while_there_is_room(web, tmp_path, monkeypatch, room, downloads):
    monkeypatch.setenv("ZCKPT_SPOOL_BYTES", room)
    web.rule = functools.partial(ignores_ranges, web)
    zckpt.save(tmp_path / "many", {f"w{number}": np.full(10, number) for number in range(20)})
    opened = zckpt.open(f"{web.url}/many")
    assert [opened[f"w{number % 20}"][0] for number in range(40)] == 2 * list(range(20))
    assert web.sent("/arrays/") == downloads * 20 * 80


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("rule", [WebServer.plain, ignores_ranges])
def test_a_forked_child_reads_on(web, rule):
    web.rule = functools.partial(rule, web)
    big = zckpt.open(f"{web.url}/plain")["big"]
    big[0]
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_equal(big[300], STATE["big"][300])
    )
    child.start()
    np.testing.assert_equal(big[400], STATE["big"][400])
    child.join()
    assert child.exitcode == 0


def test_no_room_for_a_whole_file_is_an_error_that_names_tmpdir(web, monkeypatch, tmp_path):
    web.rule = functools.partial(ignores_ranges, web)
    big = zckpt.open(f"{web.url}/plain")["big"]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "none"))
    with pytest.raises(zckpt.CheckpointError, match=r"Cannot read.*Set TMPDIR"):
        big[0]


def test_a_path_may_have_spaces_or_escapes(web, tmp_path):
    (tmp_path / "plain").rename(tmp_path / "é 1")
    assert zckpt.open(f"{web.url}/é 1").state["step"] == zckpt.open(f"{web.url}/%C3%A9%201/#top").state["step"] == 7


@pytest.mark.parametrize("rule", [WebServer.plain, ignores_ranges, has_a_page_for_404])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file: flip(file, 300_000), "SHA-256"),
        (lambda file: os.truncate(file, 1000), "has the wrong size"),
        (lambda file: os.truncate(file, 0), "has the wrong size"),
        (Path.unlink, "is missing"),
    ],
)
def test_damage_is_named_and_leaves_the_state(web, tmp_path, rule, damage, words):
    web.rule = functools.partial(rule, web)
    damage(big_file(tmp_path / "plain"))
    state = blank()
    with pytest.raises(zckpt.CorruptCheckpointError, match=f"{web.url}/plain/arrays/big/.*{words}"):
        zckpt.load(f"{web.url}/plain", state)
    np.testing.assert_equal(state, blank())
    assert "'big'" in zckpt.verify(f"{web.url}/plain").problems[0]


@pytest.mark.parametrize("rule", [WebServer.plain, has_a_page_for_404])
def test_nothing_and_a_lost_manifest_are_told_apart(web, tmp_path, rule):
    web.rule = functools.partial(rule, web)
    with pytest.raises(zckpt.CheckpointNotFoundError, match="There is no checkpoint"):
        zckpt.open(f"{web.url}/none")
    (tmp_path / "plain/manifest.json").unlink()
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"manifest\.json is missing"):
        zckpt.open(f"{web.url}/plain")


@pytest.mark.parametrize("rule", [WebServer.plain, ignores_ranges])
def test_what_is_replaced_after_it_was_opened_is_never_mixed_in(web, tmp_path, rule):
    web.rule = functools.partial(rule, web)
    opened = zckpt.open(f"{web.url}/plain")
    opened["nested/zeros"][0]
    zckpt.save(tmp_path / "plain", blank(), overwrite=True)
    with pytest.raises(zckpt.CheckpointNotFoundError, match="removed or replaced"):
        opened["big"][0]


def test_a_foreign_file_is_read_in_ranges_and_its_change_is_noticed(web, tmp_path):
    zckpt.convert(tmp_path / "plain", tmp_path / "w.safetensors")
    opened = zckpt.open(f"{web.url}/w.safetensors")
    np.testing.assert_equal(opened["big"][300], STATE["big"][300])
    assert web.sent() < 40_000
    flip(tmp_path / "w.safetensors", -1)
    with pytest.raises(zckpt.CheckpointError, match="changed while it was being read"):
        opened["big"][400]


def test_shards_are_found_from_their_index(web, tmp_path):
    zckpt.save(tmp_path / "flat", {"a": np.arange(1000), "b": np.ones(1000)})
    zckpt.convert(tmp_path / "flat", tmp_path / "hf", to="hf", max_shard_size=8000)
    opened = zckpt.open(f"{web.url}/hf/model.safetensors.index.json")
    assert (opened["a"][999], opened["b"][0]) == (999, 1)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (Answer(206, {"Content-Range": "bytes 0-2097151/2097152"}, bytes(2 << 20), cut=100), "broke off"),
        (Answer(200, {}, bytes(2 << 20), cut=100), "broke off"),
        (Answer(500), "500 Internal Server Error"),
        (Answer(503), "503 Service Unavailable.*ZCKPT_THREADS"),
        (Answer(429, {"Retry-After": 3600}), "a pause of 3600 s"),
        (Answer(403), "403 Forbidden.*http_headers"),
        (Answer(302, {"Location": "0"}), "redirects more than 10 times"),
        (Answer(302, {"Location": "file:///none"}), "no HTTP URL"),
        (Answer(200, {"Content-Encoding": "gzip"}, b"plain"), "not compressed as"),
        (Answer(200, {"Content-Encoding": "compress"}, b"?"), "compresses with compress"),
    ],
)
def test_a_failure_that_lasts_is_a_clear_error_and_no_damage(web, monkeypatch, answer, words):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.05)
    web.rule = lambda request: answer if "/big/" in request.path else web.plain(request)
    state = blank()
    with pytest.raises(zckpt.CheckpointError, match=f"Cannot read {web.url}/plain/arrays/big.*{words}") as caught:
        zckpt.load(f"{web.url}/plain", state)
    assert type(caught.value) is zckpt.CheckpointError
    np.testing.assert_equal(state, blank())


def test_the_pause_that_a_server_asks_for_is_kept(web):
    web.rule = lambda request: web.plain(request) if len(web.requests) > 1 else Answer(429, {"Retry-After": 1})
    started = time.monotonic()
    assert zckpt.open(f"{web.url}/plain").state["step"] == 7
    assert time.monotonic() - started >= 1


def test_a_server_that_is_down_or_silent_fails_at_the_first_try(monkeypatch):
    monkeypatch.setattr(http_client, "_SILENCE_SECONDS", 0.05)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/c"
        with pytest.raises(zckpt.CheckpointError, match=r"no connection.*refused"):
            zckpt.open(url)
        silent.listen()
        with pytest.raises(zckpt.CheckpointError, match="did not answer in time"):
            zckpt.open(url)


def with_secrets(web, path):
    return f"{web.url.replace('//', '//user:SECRET%2F@')}/{path}?sig=SECRET"


def test_credentials_go_to_the_named_server_and_not_where_it_redirects(web, tmp_path):
    with WebServer(tmp_path) as cdn:
        web.rule = lambda request: Answer(307, {"Location": f"{cdn.url}{request.path}?signed=1"})
        options = {"http_headers": {"X-Key": "SECRET"}}
        assert_reads_right(with_secrets(web, "packed"), tmp_path / "copy", storage_options=options)
    basic = f"Basic {base64.b64encode(b'user:SECRET/').decode()}"
    named = {(one.query, one.headers["authorization"], one.headers["x-key"]) for one in web.requests}
    assert named == {("sig=SECRET", basic, "SECRET")}
    assert {one.query for one in cdn.requests} == {"signed=1"}
    assert {name for one in cdn.requests for name in one.headers} == {"host", "user-agent", "accept-encoding", "range"}


def test_a_redirect_is_used_until_it_expires(web, tmp_path):
    with WebServer(tmp_path) as cdn:
        valid = "first"
        web.rule = lambda request: Answer(302, {"Location": f"{cdn.url}{request.path}?{valid}"})
        cdn.rule = lambda request: cdn.plain(request) if request.query == valid else Answer(403)
        big = zckpt.open(f"{web.url}/plain")["big"]
        for row, valid in [(0, "first"), (100, "first"), (200, "second"), (300, "second")]:  # noqa: B007
            np.testing.assert_equal(big[row], STATE["big"][row])
    assert sum("/big/" in one.path for one in web.requests) == 2


@pytest.mark.parametrize(
    "answer",
    [Answer(404), Answer(401, {}, b"SECRET"), Answer(500), Answer(302, {"Location": "http://[?SECRET"}), PAGE],
)
def test_no_error_shows_a_secret(web, answer):
    web.rule = lambda request: answer
    url = with_secrets(web, "plain")
    calls = [
        functools.partial(zckpt.open, url),
        functools.partial(zckpt.save, url, STATE),
        functools.partial(zckpt.open, Path(url)),
        functools.partial(zckpt.open, url.replace("%2F", "/")),
        functools.partial(zckpt.open, url.replace("http", "htp")),
        functools.partial(zckpt.open, web.url, storage_options={"http_headers": {"X-Key": "SECRET\n"}}),
    ]
    for call in calls:
        with pytest.raises(zckpt.CheckpointError) as caught:
            call()
        assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_the_commands_read_a_url_and_show_no_secret(web, tmp_path):
    script = """
import sys
from zckpt.cli import main

url = sys.argv[1]
for words in [["info", url], ["verify", url], ["stats", url], ["diff", url, "plain"], ["copy", url, "a"],
              ["convert", url, "b.npz"], ["reshard", url, "c", "--world-size", "2"]]:
    for flags in [[], ["--json", *["--overwrite"] * (words[0] in ("copy", "convert", "reshard"))]]:
        sys.argv[1:] = words + flags
        try:
            assert not main(), words
        except SystemExit as end:
            assert not end.code, words
"""
    command = [sys.executable, "-c", script, with_secrets(web, "plain")]
    environment = os.environ | {"PYTHONPATH": str(Path(zckpt.__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{web.url}/plain" in done.stdout
    assert "SECRET" not in done.stdout + done.stderr
    np.testing.assert_equal(np.load(tmp_path / "b.npz")["big"], STATE["big"])


@pytest.mark.parametrize("scheme", ["http", "hf"])
def test_writing_is_refused_before_any_request(web, tmp_path, scheme):
    url = {"http": f"{web.url}/plain", "hf": "hf://org/name"}[scheme]
    calls = [
        lambda: zckpt.save(url, STATE),
        lambda: zckpt.copy(tmp_path / "plain", url),
        lambda: zckpt.convert(tmp_path / "plain", url),
        lambda: zckpt.CheckpointManager(url),
        lambda: zckpt.CheckpointManager(tmp_path / "run", mirror=url),
    ]
    for call in calls:
        with pytest.raises(zckpt.CheckpointError, match=f"{url} is read-only"):
            call()
    assert web.requests == []


def test_an_open_checkpoint_can_be_pickled(web):
    big = pickle.loads(pickle.dumps(zckpt.open(with_secrets(web, "plain"))["big"]))
    np.testing.assert_equal(big[7], STATE["big"][7])
    assert web.requests[-1].query == "sig=SECRET"


def test_the_environments_proxy_is_used(web, tmp_path, monkeypatch):
    with WebServer(tmp_path) as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", proxy.url)
        assert zckpt.open(f"{web.url}/plain").state["step"] == 7
    assert (len(proxy.requests), web.requests) == (2, [])


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_needs_a_trusted_certificate_and_stays_https(web, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=t"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with WebServer(tmp_path, tls) as secure:
        with pytest.raises(zckpt.CheckpointError, match=r"certificate is not trusted.*SSL_CERT_FILE"):
            zckpt.open(f"{secure.url}/plain")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        np.testing.assert_equal(loaded(f"{secure.url}/plain"), STATE)
        secure.rule = lambda request: Answer(302, {"Location": f"{web.url}{request.path}"})
        with pytest.raises(zckpt.CheckpointError, match="from https to http"):
            zckpt.open(f"{secure.url}/plain")
    assert web.requests == []
