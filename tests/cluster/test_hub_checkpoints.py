"""Checkpoints under `hf://`, from a hub on loopback that sends large files to a CDN, as the real one does.

huggingface_hub reads its settings when it is imported, so the client is a process of its own.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.storage.readonly.samples import BLOCK, STATE, loaded
from tests.support.web import Answer, WebServer

pytest.importorskip("huggingface_hub")

TOKEN = "hf_madeUpForThisTest"
#: Each commit's files lie in a folder of its name.
MAIN, OLD = "a" * 40, "b" * 40
COMMITS = {"main": MAIN, "v1": OLD, MAIN: MAIN, OLD: OLD}
PRELUDE = """
import pickle, numpy as np, pytest, zckpt
from tests.storage.readonly.samples import *
"""


class Hub:
    def __init__(self, folder, server, cdn):
        self.folder, self.server, self.cdn = folder, server, cdn
        server.rule = self.answer

    def answer(self, request):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return Answer(401, {"X-Error-Code": "RepoNotFound"})
        api = re.fullmatch(r"/api/models/org/\w+(/revision/(?P<revision>.+))?", request.path)
        if api:
            commit = COMMITS[api["revision"] or "main"]
            files = [
                path.relative_to(self.folder / commit) for path in (self.folder / commit).rglob("*") if path.is_file()
            ]
            info = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": str(file)} for file in files]}
            return Answer(200, {}, json.dumps(info).encode())
        if request.path.startswith("/org/gated/"):
            return Answer(403, {"X-Error-Code": "GatedRepo"})
        revision, _, file = request.path.removeprefix("/org/model/resolve/").partition("/")
        path = f"/{COMMITS.get(revision)}/{file}"
        answer = self.server.plain(request, path)
        if answer.status != 404 and "/big/" in path:
            return Answer(302, {"Location": f"{self.cdn.url}{path}?signed"})
        answer.headers |= {"X-Repo-Commit": COMMITS.get(revision), "ETag": hashlib.sha1(path.encode()).hexdigest()}
        return answer

    def run(self, script, **settings):
        environment = {
            "HOME": str(self.folder),
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), str(Path(zckpt.__file__).parents[1])]),
            "HF_ENDPOINT": self.server.url,
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-c", PRELUDE + script]
        subprocess.run(command, cwd=self.folder, env=environment | settings, check=True)


@pytest.fixture
def hub(tmp_path):
    zckpt.save(tmp_path / OLD, STATE)
    zckpt.save(tmp_path / MAIN / "run/step 7", STATE, packed=True)
    shutil.make_archive(tmp_path / MAIN / "c", "zip", tmp_path / OLD)
    with WebServer(tmp_path) as server, WebServer(tmp_path) as cdn:
        yield Hub(tmp_path, server, cdn)


def test_a_slice_costs_its_block_at_one_commit_and_the_token_stays_with_the_hub(hub):
    hub.run("""
big = pickle.loads(pickle.dumps(zckpt.open("hf://org/model@v1")["big"]))
np.testing.assert_equal(big[300], STATE["big"][300])
""")
    assert hub.cdn.sent() == BLOCK
    assert hub.server.sent() < 10_000
    assert all(f"/resolve/{OLD}/" in one.path for one in hub.server.requests if "/resolve/" in one.path)
    assert not any("authorization" in one.headers for one in hub.cdn.requests)
    assert not list(hub.folder.glob(".cache/huggingface/hub/models--*"))


def test_a_subfolder_and_a_zip_are_read_and_errors_name_the_remedy(hub):
    hub.run("""
assert_reads_right("hf://org/model/run/step 7", "first")
assert_reads_right("hf://org/model/c.zip", "second")
for read in (zckpt.open, zckpt.verify):
    with pytest.raises(zckpt.CheckpointNotFoundError, match="Name one of.*'c.zip', 'run/step 7'"):
        read("hf://org/model")
    with pytest.raises(zckpt.CheckpointError, match="gated, ask for access.*HF_TOKEN"):
        read("hf://org/gated@v1")
""")
    np.testing.assert_equal(loaded(hub.folder / "second"), STATE)


def test_offline_the_cache_is_read(hub):
    hub.run(f"""
import huggingface_hub
for file in {[str(path.relative_to(hub.folder / MAIN)) for path in (hub.folder / MAIN).rglob("*.*")]}:
    huggingface_hub.hf_hub_download("org/model", file)
""")
    hub.server.requests.clear()
    script = """
assert_reads_right("hf://org/model/run/step 7", "first")
assert_reads_right("hf://org/model/c.zip", "second")
"""
    hub.run(script, HF_HUB_OFFLINE="1")
    assert hub.server.requests == []


def test_a_runs_directory_is_found_in_a_folder_and_in_a_zip(hub):
    zckpt.save(hub.folder / MAIN / "kept/step_00000007", STATE, packed=True)
    shutil.make_archive(hub.folder / MAIN / "kept", "zip", hub.folder / MAIN, "kept")
    script = """
from zckpt.convert.files.sources import locate_run
for name in ("kept", "kept.zip", "kept.zip/kept"):
    assert locate_run(f"hf://org/model/{name}").child("step_00000007").holds_checkpoint()
"""
    hub.run(script)
    hub.run(
        "import huggingface_hub\nfor file in ['kept.zip', 'kept/step_00000007/manifest.json']:\n"
        "    huggingface_hub.hf_hub_download('org/model', file)"
    )
    hub.run(script, HF_HUB_OFFLINE="1")
