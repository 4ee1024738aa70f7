"""`hf://` names: from the real hub, and from a small one on loopback, which has what the real one cannot be made to.

huggingface_hub reads its settings when it is imported, so the small hub's clients are processes of their own.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save

import zckpt

huggingface_hub = pytest.importorskip("huggingface_hub")

SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
#: The files of org/model, by revision.
REVISIONS = {
    "main": {
        "config.json": b"{}",
        "model.safetensors.index.json": json.dumps({"weight_map": SHARDS}).encode(),
        **{shard: save({name: np.ones(1, "u1")}) for name, shard in SHARDS.items()},
        "pytorch_model.bin": b"not needed",
        "tokenizer.json": b"not needed",
        "encoder/model.safetensors": save({"encoder": np.ones(1, "u1")}),
        "onnx/model.onnx": b"not needed",
    },
    "refs/pr/1": {"adapter_model.safetensors": save({"lora": np.ones(1, "u1")})},
}
COMMITS = {hashlib.sha1(revision.encode()).hexdigest(): revision for revision in REVISIONS}
CLIENT = """
import json, sys, zckpt

def outcome(name):
    try:
        return list(zckpt.open(name))
    except zckpt.CheckpointError as error:
        return f"{type(error).__name__}: {error}"

print(json.dumps([outcome(name) for name in sys.argv[1:]]))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api = re.fullmatch(r"/api/models/(?P<repo>\w+/\w+)(/revision/(?P<revision>[^/?]+))?(\?.*)?", self.path)
        match = api or re.fullmatch(r"/(?P<repo>\w+/\w+)/resolve/(?P<revision>[^/]+)/(?P<file>.*)", self.path)
        if self.server.is_down or match is None:
            return self.answer(503 if match else 404, {})
        revision = unquote(match["revision"] or "main")
        revision = COMMITS.get(revision, revision)
        if match["repo"] not in ("org/model", "org/gated"):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in REVISIONS:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files, commit = REVISIONS[revision], hashlib.sha1(revision.encode()).hexdigest()
        if api:
            info = {"id": match["repo"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, {}, json.dumps(info).encode())
        if match["repo"] == "org/gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            self.server.downloads.append(match["file"])
        content = files[match["file"]]
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.downloads, self.is_down = home, [], False

    def start_client(self, *names, script=CLIENT, **settings):
        environment = {
            "HOME": str(self.home),
            "PYTHONPATH": str(Path(zckpt.__file__).parents[1]),
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-c", script, *names]
        return subprocess.Popen(command, env=environment | settings, stdout=subprocess.PIPE)

    def outcomes(self, *names, **settings):
        return result_of(self.start_client(*names, **settings))


def result_of(client):
    return json.loads(client.communicate()[0])


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_processes_download_only_the_weights_and_the_config_and_only_once(hub):
    clients = [hub.start_client("hf://org/model") for _ in range(3)]
    assert [result_of(client) for client in clients] == [[["a", "b"]]] * 3
    assert sorted(hub.downloads) == ["config.json", *SHARDS.values(), "model.safetensors.index.json"]


def test_a_name_may_have_a_revision_and_a_path_and_then_needs_no_hub(hub):
    expected = {
        "hf://org/model@refs/pr/1": ["lora"],
        "hf://org/model@refs%2Fpr%2F1/adapter_model.safetensors": ["lora"],
        "hf://org/model/encoder/": ["encoder"],
        f"hf://org/model@{next(iter(COMMITS))}/model.safetensors.index.json": ["a", "b"],
        "hf://org/model": ["a", "b"],
    }
    assert hub.outcomes(*expected) == list(expected.values())
    hub.is_down = True
    *found, absent = hub.outcomes(*expected, "hf://org/model/pytorch_model.bin")
    assert found == list(expected.values())
    assert re.match(r"CheckpointError: Cannot download hf://org/model/pytorch_model\.bin: .*503", absent)
    *found, absent = hub.outcomes(*expected, "hf://org/model/pytorch_model.bin", HF_HUB_OFFLINE="1")
    assert found == list(expected.values())
    assert re.match("CheckpointNotFoundError: .* not in the cache, and offline mode is on", absent)


def test_a_conversion_gets_the_tokenizer_without_the_weights(hub):
    script = """
import os, zckpt
os.chdir(os.environ["HOME"])
zckpt.convert("hf://org/model/encoder", "out", to="hf", config_from="hf://org/model")
"""
    assert hub.start_client(script=script).communicate() == (b"", None)
    assert sorted(os.listdir(hub.home / "out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert sorted(hub.downloads) == ["config.json", "encoder/model.safetensors", "tokenizer.json"]


def test_the_hubs_errors_become_zckpts(hub):
    expected = {
        "hf://org/none": "CheckpointNotFoundError: .*no model 'org/none'",
        "hf://org/model@v9": "CheckpointNotFoundError: .*no revision 'v9'",
        "hf://org/model/none": "CheckpointNotFoundError: There is no file",
        "hf://org/model/onnx": "CheckpointNotFoundError: .*does not read: 'model.onnx'",
        "hf://org/gated": "CheckpointError: .*is gated",
        "hf://org/a b": "UsageError: .*does not name a model",
        "hf://datasets/org/name": "UsageError: .*does not name a model",
        "hf://org/model/../x": r"UsageError: .*'\.\.'",
        "hf:/org/model": "UsageError: .*pathlib",
    }
    for outcome, pattern in zip(hub.outcomes(*expected), expected.values(), strict=True):
        assert re.match(pattern, outcome), outcome
    assert hub.downloads == []


def test_a_name_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(zckpt.CheckpointError, match="`hub` extra"):
        zckpt.open("hf://org/model")


def test_a_real_model_has_the_values_that_safetensors_reads():
    source = zckpt.open("hf://google-t5/t5-small")
    with safe_open(huggingface_hub.hf_hub_download("google-t5/t5-small", "model.safetensors"), "np") as expected:
        assert sorted(source) == sorted(expected.keys())
        np.testing.assert_array_equal(source["shared.weight"][:, 7:90], expected.get_tensor("shared.weight")[:, 7:90])


@pytest.mark.parametrize("as_zip", [True, False])
def test_bin_shards_give_the_model_of_from_pretrained(tmp_path, as_zip):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=37, n_positions=8, n_embd=12, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    config.save_pretrained(tmp_path)
    state = GPT2LMHeadModel(config).state_dict()
    weight_map = {name: f"pytorch_model-0000{1 + ('.h.1.' in name)}-of-00002.bin" for name in state}
    for shard in set(weight_map.values()):
        tensors = {name: tensor for name, tensor in state.items() if weight_map[name] == shard}
        torch.save(tensors, tmp_path / shard, _use_new_zipfile_serialization=as_zip)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    zckpt.load(tmp_path, {"model": (model := GPT2LMHeadModel(config))})
    torch.testing.assert_close(
        model.state_dict(), GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), rtol=0, atol=0
    )
