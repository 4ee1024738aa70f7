"""The files that `from_pretrained` opens."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.fsdp import FSDPModule
from transformers.trainer import TRAINING_ARGS_NAME

from zckpt.integrations.transformers.saving import save_pretrained, write_configs
from zckpt.integrations.transformers.trainer.contents import has_adapters


def _bare_model(trainer: transformers.Trainer) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def is_sharded(trainer: transformers.Trainer) -> bool:
    """Whether the model is under FSDP2, and can be written without gathering it."""
    model = _bare_model(trainer)
    if not isinstance(model, FSDPModule):
        return False
    if isinstance(model, transformers.PreTrainedModel):
        return not has_adapters(model) and getattr(model, "hf_quantizer", None) is None
    return has_adapters(model)  # a PeftModel


def save_sharded(trainer: transformers.Trainer, folder: Path) -> None:
    """Write what Trainer's `save_model` writes. Every rank must call this."""
    model = _bare_model(trainer)
    if has_adapters(model):
        model.save_pretrained(str(folder), is_main_process=trainer.args.should_save)  # gathers only the adapters
    else:
        save_pretrained(model, folder)
    if not trainer.args.should_save:
        return
    processor = trainer.processing_class
    if processor is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if processor is not None:
        processor.save_pretrained(folder)
    torch.save(trainer.args, folder / TRAINING_ARGS_NAME)


def save_configs(trainer: transformers.Trainer, folder: Path) -> None:
    """Write the configurations, with which a step can be converted for `from_pretrained` later."""
    model = _bare_model(trainer)
    if not trainer.args.should_save or has_adapters(model) or not isinstance(model, transformers.PreTrainedModel):
        return
    write_configs(model, None, str(folder))
