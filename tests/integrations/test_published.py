"""The loaders of pretrained models and of Lightning's modules, on web servers and zips."""

import shutil

import pytest
import torch

import zckpt
from tests.support.web import Answer, WebServer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture
def web(tmp_path, monkeypatch):
    """As a public bucket of S3's, it forbids what is missing."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)

    def rule(request):
        answer = server.plain(request)
        return Answer(403) if answer.status == 404 else answer

    with WebServer(tmp_path) as server:
        server.rule = rule
        yield server


def assert_same(module, expected):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_load_pretrained_gives_the_weights_and_the_settings(web):
    transformers = pytest.importorskip("transformers")
    from zckpt.integrations.transformers import load_pretrained

    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=32, bos_token_id=0, eos_token_id=0)
    saved = transformers.GPT2LMHeadModel(config)
    saved.generation_config.max_new_tokens = 17
    saved.save_pretrained("one")
    saved.save_pretrained("shards", max_shard_size="20KB")
    zckpt.save("state", {"model": saved})
    for name in ("shards", "state"):
        shutil.make_archive(name, "zip", base_dir=name)

    def loaded(source, **options):
        model = transformers.GPT2LMHeadModel(config)
        load_pretrained(model, source, **options)
        assert_same(model, saved)
        return model

    for source in ("one", "one/model.safetensors?key=1", "shards", "shards.zip/shards"):
        assert loaded(f"{web.url}/{source}").generation_config.max_new_tokens == 17
    for source in (f"{web.url}/state", f"{web.url}/state.zip", "state.zip", "shards.zip/shards"):
        loaded(source)

    shutil.copytree("one", "unsure", ignore=shutil.ignore_patterns("config.json"))
    with pytest.warns(RuntimeWarning, match="forbids config.json"):
        loaded(f"{web.url}/unsure")

    web.requests.clear()
    loaded(f"{web.url}?key=hush", subfolder="shards")
    assert {request.query for request in web.requests} == {"key=hush"}
    config.n_embd = 4
    with pytest.raises(zckpt.StateMismatchError, match=f"{web.url}/one") as raised:
        loaded(f"{web.url}/one?key=hush")
    assert "hush" not in str(raised.value)


def test_lightning_makes_a_module_and_resumes(web, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    from tests.integrations.test_lightning import fit
    from zckpt.integrations.lightning import load_from_checkpoint
    from zckpt.torch import CheckpointIO

    saved = fit(lightning, tmp_path / "run", 1).lightning_module
    shutil.make_archive("last", "zip", "run/last.ckpt")
    for source in (f"{web.url}/run/last.ckpt", f"{web.url}/last.zip", "last.zip"):
        assert_same(load_from_checkpoint(type(saved), source), saved)

    expected = fit(lightning, tmp_path / "whole", 2).lightning_module
    for number, source in enumerate((f"{web.url}/run/last.ckpt", "last.zip")):
        plugin = CheckpointIO(incremental=True)
        assert_same(fit(lightning, tmp_path / f"{number}", 2, seed=1, resume=source, plugin=plugin).model, expected)
