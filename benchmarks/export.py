"""The export of a sharded transformers model as a Hugging Face folder."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

from benchmarks.harness import Samples, Settings, in_turn, once, remove, run, sync_tree, table

#: 1.56 GB in float32.
LLAMA = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 11, "vocab_size": 25600}


def _sharded_model(sizes: dict[str, int]) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_attention_heads=16, **sizes))
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    model.to_empty(device="cpu")
    torch.manual_seed(torch.distributed.get_rank())
    for param in model.parameters():
        param.detach().to_local().uniform_()
    return model


def _with_zckpt(model: Any, folder: Path) -> None:
    from zckpt.integrations.transformers import save_pretrained

    save_pretrained(model, folder)


def _with_dcp(model: Any, folder: Path) -> None:
    """The ranks write files of their own, which rank 0 then joins. DCP does not sync the result."""
    writer = dcp.HuggingFaceStorageWriter(
        str(folder), save_distributed=True, enable_consolidation=True, thread_count_consolidation=os.cpu_count() or 1
    )
    dcp.save(model.state_dict(), storage_writer=writer)
    once(lambda: [sync_tree(file) for file in folder.iterdir() if file.is_file()])


def _check(model: Any, folder: Path) -> None:
    from safetensors import safe_open

    (path,) = folder.glob("*.safetensors")
    rank = torch.distributed.get_rank()
    with safe_open(path, "pt") as file:
        for name, param in model.named_parameters():
            assert torch.equal(file.get_tensor(name).chunk(2)[rank], param.to_local()), f"{name} was written wrongly"


def _contest(rank: int, settings: Settings, sizes: dict[str, int]) -> tuple[Samples, int]:
    import zckpt.integrations.transformers.saving  # noqa: F401 (so that no round pays for the import)

    model, samples, folder = _sharded_model(sizes), Samples(), settings.folder / "export"
    for round_ in range(settings.rounds):
        for name, write in in_turn([("zckpt", _with_zckpt), ("DCP", _with_dcp)], round_):
            samples.measure(name, lambda write=write: write(model, folder))
            if round_ == 0:
                _check(model, folder)
            once(lambda: remove(folder))
    return samples, 4 * model.num_parameters()


def export(settings: Settings, sizes: dict[str, int] = LLAMA) -> str:
    """A Llama under FSDP2 as one durable safetensors file, beside DCP's HuggingFaceStorageWriter with consolidation."""
    samples, nbytes = run(2, _contest, settings, sizes)
    rows = [[name, samples.spread(name), samples.ratio(name, "DCP"), samples.peak(name)] for name in ("zckpt", "DCP")]
    return table([f"{nbytes / 1e9:.2f} GB", "Durable export, s", "x DCP", "Extra MiB"], rows)
