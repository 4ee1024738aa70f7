"""What in a Trainer's set-up decides how it can be saved."""

import os

import torch.distributed as dist
import transformers
from transformers.utils.import_utils import ENV_VARS_TRUE_VALUES, is_sagemaker_mp_enabled

from zckpt.integrations.transformers.trainer.contents import has_adapters
from zckpt.runtime import current_runtime
from zckpt.torch.state.deepspeed.holder import why_not_whole


def unsupported_setup(trainer: transformers.Trainer) -> str | None:
    """The name of a set-up under which Trainer keeps its own checkpoints, if this is one."""
    accelerator, args = trainer.accelerator, trainer.args
    setups = {
        # An engine is saved whole.
        "DeepSpeed and PEFT": trainer.is_deepspeed_enabled and has_adapters(trainer.model),
        "DeepSpeed and save_only_model": trainer.is_deepspeed_enabled and args.save_only_model,
        "FSDP1": trainer.is_fsdp_enabled and not accelerator.is_fsdp2,
        "Megatron-LM": accelerator.distributed_type == "MEGATRON_LM",
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
        "a model that from_pretrained has distributed": trainer.is_distributed_loading_by_transformers,
        "fewer ranks than the job has": dist.is_initialized() and dist.get_world_size() != args.world_size,
        # zckpt needs one folder that all ranks see.
        "save_on_each_node": args.save_on_each_node,
        # Trainer has code of its own for other devices, such as XLA, with which zckpt has not been tried.
        f"the device {args.device.type}": args.device.type not in ("cpu", "cuda", "mps"),
    }
    return next((name for name, applies in setups.items() if applies), None)


def unsupported_engine(trainer: transformers.Trainer) -> str | None:
    """The same for what shows only in a running DeepSpeed engine."""
    if not trainer.is_deepspeed_enabled:
        return None
    feature = why_not_whole(trainer.model_wrapped, current_runtime().adapter(trainer.args.world_size))
    if feature is None:
        return None
    return f"DeepSpeed and {feature}"


def callbacks_that_may_read(trainer: transformers.Trainer) -> list[str]:
    """The callbacks whose `on_save` may expect the checkpoint to be complete, by name."""
    reads_nothing = {
        "TrainerCallback.on_save": True,
        "TrackioCallback.on_save": True,
        "SwanLabCallback.on_save": True,
        "WandbCallback.on_save": os.getenv("WANDB_LOG_MODEL", "").lower() != "checkpoint",
        "MLflowCallback.on_save": os.getenv("HF_MLFLOW_LOG_ARTIFACTS", "").upper() not in ENV_VARS_TRUE_VALUES,
    }
    return [
        type(callback).__name__
        for callback in trainer.callback_handler.callbacks
        if not reads_nothing.get(getattr(callback.on_save, "__qualname__", ""))
    ]


def pushes_checkpoints(args: transformers.TrainingArguments) -> bool:
    """Whether each checkpoint's model is to be uploaded."""
    return args.push_to_hub and args.hub_strategy != "end"
