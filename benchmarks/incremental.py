"""Saves that write only what has changed, beside full saves of the same state."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

import zckpt
from benchmarks.harness import Samples, Settings, in_turn, once, remove, run, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK = 8
ENCODINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "packed": {"packed": True},
    "packed, zstd": {"packed": True, "compression": "zstd"},
}
#: A packed run's first save mixes changed and unchanged chunks, and its second parts them.
EARLY_SAVES = 2


class _Lora(torch.nn.Module):
    """A frozen linear layer with a trained one of low rank beside it, as PEFT sets them up."""

    def __init__(self, frozen: torch.nn.Linear) -> None:
        super().__init__()
        self.base_layer = frozen
        self.lora_A = torch.nn.Linear(frozen.in_features, LORA_RANK, bias=False)
        self.lora_B = torch.nn.Linear(LORA_RANK, frozen.out_features, bias=False)
        torch.nn.init.zeros_(self.lora_B.weight)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.base_layer(inputs) + self.lora_B(self.lora_A(inputs.float())).to(inputs.dtype)


def _lora_state(name: str) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    torch.manual_seed(0)
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).requires_grad_(False)
    for param in model.parameters():
        param.data = param.data.clone()  # out of the mapped file, as after a move to a device
    for layer in model.model.layers:
        layer.self_attn.q_proj = _Lora(layer.self_attn.q_proj)
        layer.self_attn.v_proj = _Lora(layer.self_attn.v_proj)
    return {"model": model, "optim": torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])}


def _train(state: dict[str, Any]) -> int:
    """One step. Returns the bytes of the tensors that it updates."""
    model, optim = state["model"], state["optim"]
    tokens = torch.randint(model.config.vocab_size, (1, 3))
    model(tokens, labels=tokens).loss.backward()
    optim.step()
    optim.zero_grad()
    return sum(param.nbytes + sum(one.nbytes for one in own.values()) for param, own in optim.state.items())


def _change_everything(state: dict[str, Any]) -> None:
    """Flip the lowest bit of each weight."""
    for param in state["model"].parameters():
        if not param.requires_grad:
            param.data.view(torch.int16).bitwise_xor_(1)


def _new_chunk_bytes(checkpoint: Path) -> int:
    """By the file system's count of links, and not by what the save reports."""
    files = [*checkpoint.glob("packs/*"), *checkpoint.glob("arrays/**/c"), *checkpoint.glob("arrays/**/c.*")]
    return sum(status.st_size for status in map(os.stat, files) if status.st_nlink == 1)


def _save_both(samples: Samples, case: str, folder: Path, step: int, state: dict[str, Any], options: Any) -> None:
    """Save a step in full and with the one before as its base. Only the second stays."""
    saves = {
        "full": functools.partial(zckpt.save, folder / "full", state, **options),
        "base": functools.partial(zckpt.save, folder / str(step), state, base=folder / str(step - 1), **options),
    }
    for kind in in_turn(list(saves), step):
        samples.measure(f"{case}/{kind}", saves[kind])
    once(lambda: remove(folder / "full"))


def _contest(rank: int, settings: Settings, name: str) -> tuple[Samples, dict[str, float]]:
    samples, state, new_per_changed = Samples(), _lora_state(name), dict.fromkeys(ENCODINGS, 0.0)
    folders = {encoding: settings.folder / str(number) for number, encoding in enumerate(ENCODINGS)}
    last_early, last_lora = EARLY_SAVES - 1, EARLY_SAVES - 1 + settings.rounds
    for step in range(last_lora + settings.rounds + 1):
        changed = _train(state)
        if step > last_lora:
            _change_everything(state)
        for encoding, options in ENCODINGS.items():
            folder = folders[encoding]
            if step <= last_early:
                zckpt.save(folder / str(step), state, base=folder / str(step - 1) if step else None, **options)
            else:
                _save_both(samples, f"{encoding}/{'all' if step > last_lora else 'lora'}", folder, step, state, options)
            if last_early < step <= last_lora:
                ratio = _new_chunk_bytes(folder / str(step)) / changed
                new_per_changed[encoding] = max(new_per_changed[encoding], ratio)
            once(functools.partial(remove, folder / str(step - 1)))
            if step == last_lora:
                once(functools.partial(_check, folder / str(step), state))
    return samples, new_per_changed


def _check(checkpoint: Path, state: dict[str, Any]) -> None:
    """By now its base is gone."""
    saved = zckpt.open(checkpoint)
    for name, tensor in state["model"].state_dict().items():
        assert saved[f"model/{name}"][...].tobytes() == tensor.view(torch.uint8).numpy().tobytes(), name


def incremental(settings: Settings, model: str = MODEL) -> str:
    """LoRA on the pretrained SmolLM2-135M, from the third save on; and the same state when all of it has changed."""
    samples, new_per_changed = run(1, _contest, settings, model)
    tables = []
    for case, title in {"lora": "LoRA", "all": "Everything changed"}.items():
        head = [title, "Full save, s", "With base, s", "x full save", "Extra MiB"]
        rows = []
        for encoding in ENCODINGS:
            full, based = f"{encoding}/{case}/full", f"{encoding}/{case}/base"
            row = [
                encoding,
                samples.spread(full),
                samples.spread(based),
                samples.ratio(based, full),
                samples.peak(based),
            ]
            rows.append([*row, f"{new_per_changed[encoding]:.2f}"] if case == "lora" else row)
        tables.append(table([*head, "New bytes, x changed"] if case == "lora" else head, rows))
    return "\n\n".join(tables)
