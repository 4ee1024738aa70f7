"""Loads of a Hugging Face folder into FSDP2, beside DCP's reader for that format."""

import ctypes
import dataclasses
import functools
import gc
import importlib
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

from benchmarks.harness import Samples, Settings, evict, in_turn, once, run, sync_tree, table

LAYERS = 14
RAW = "raw read"
#: Each contender loads into a model on the meta device, from a cold and a warm cache, and into one with memory.
CASES = {"cold": "From meta, cold, s", "warm": "From meta, warm, s", "again": "Into memory, warm, s"}


def _llama(layers: int) -> Any:
    """On the meta device. With 14 layers it has 1.52 GB in bfloat16."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _write(folder: Path, layers: int) -> None:
    model = _llama(layers).to_empty(device="cpu").requires_grad_(False)
    for param in model.parameters():
        param.copy_(torch.randn(param.shape[-1]))
        param.add_(torch.randn(*param.shape[:-1], 1))
    model.save_pretrained(folder, max_shard_size="500MB")
    sync_tree(folder)


def _sharded(layers: int) -> Any:
    model = _llama(layers)
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def _with_zckpt(model: Any, folder: Path) -> None:
    from zckpt.integrations.transformers import load_pretrained

    load_pretrained(model, folder)


def _with_dcp(model: Any, folder: Path, threads: int) -> None:
    """This leaves garbage in RoPE's buffers, which `load_pretrained` computes as well."""
    if model.lm_head.weight.is_meta:
        model.to_empty(device="cpu")
    dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder), thread_count=threads))


CONTENDERS = {
    "zckpt": _with_zckpt,
    "DCP": functools.partial(_with_dcp, threads=1),
    "DCP, 4 threads": functools.partial(_with_dcp, threads=4),
}


def _read_raw(folder: Path, rank: int, kept: dict[Path, np.ndarray]) -> None:
    """Half of each file in one read call, into memory that is new unless it was `kept`."""
    for path in folder.glob("*.safetensors"):
        half = path.stat().st_size // 2
        with path.open("rb", buffering=0) as file:
            os.preadv(file.fileno(), [kept.setdefault(path, np.empty(half, np.uint8))], rank * half)


def _measure_raw(samples: Samples, folder: Path, rank: int) -> None:
    kept: dict[Path, np.ndarray] = {}
    for case in CASES:
        if case != "again":
            kept.clear()
        if case == "cold":
            once(lambda: evict(folder))
        samples.measure(f"{RAW}/{case}", lambda: _read_raw(folder, rank, kept))


def _check(model: Any, folder: Path, rank: int) -> None:
    from safetensors import safe_open

    unchecked = model.state_dict()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                expected = file.get_tensor(name).chunk(2)[rank]
                assert torch.equal(unchecked.pop(name).to_local(), expected), f"{name} was loaded wrongly"
    assert not unchecked


def _contest(rank: int, settings: Settings, layers: int) -> Samples:
    warnings.simplefilter("ignore", FutureWarning)
    importlib.import_module("zckpt.integrations.transformers.loading")
    samples, folder = Samples(), settings.folder / "model"
    once(lambda: _write(folder, layers))
    for round_ in range(settings.rounds):
        for name in in_turn(list(CONTENDERS), round_):
            for case in CASES:
                if case != "again":
                    model = _sharded(layers)
                    _forget_freed_memory()
                if case == "cold":
                    once(lambda: evict(folder))
                samples.measure(f"{name}/{case}", functools.partial(CONTENDERS[name], model, folder))
                if case != "again":
                    _discount_model(samples, f"{name}/{case}", model)
                if case == "cold" and round_ == 0:
                    _check(model, folder, rank)
        _measure_raw(samples, folder, rank)
    return samples


def _forget_freed_memory() -> None:
    """A job loads into pages that it has never touched, and not into those of the model before."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _discount_model(samples: Samples, name: str, model: Any) -> None:
    """The memory that the model gets is not extra."""
    nbytes = sum(param.to_local().nbytes for param in model.parameters())
    last = samples.rounds[name].pop()
    samples.rounds[name].append(dataclasses.replace(last, peak=max(0, last.peak - nbytes)))


def pretrained(settings: Settings, layers: int = LAYERS) -> str:
    """A Llama of 1.5 GB, from safetensors into FSDP2 on 2 ranks."""
    samples = run(2, _contest, settings, layers)
    rows = []
    for name in (*CONTENDERS, RAW):
        cells = []
        for case in CASES:
            cells += [samples.spread(f"{name}/{case}"), samples.ratio(f"{name}/{case}", f"DCP/{case}")]
        extra = "" if name == RAW else samples.peak(*(f"{name}/{case}" for case in CASES))
        rows.append([name, *cells, extra])
    head = [title for case in CASES.values() for title in (case, "x DCP")]
    return table(["", *head, "Extra MiB"], rows)
