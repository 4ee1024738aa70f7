"""What in a Trainer's set-up decides how it can be saved."""

import os

import transformers
from transformers.utils.import_utils import ENV_VARS_TRUE_VALUES, is_sagemaker_mp_enabled


def unsupported_setup(trainer: transformers.Trainer) -> str | None:
    """The name of a set-up under which Trainer keeps its own checkpoints, if this is one."""
    accelerator, args = trainer.accelerator, trainer.args
    setups = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": trainer.is_fsdp_enabled and not accelerator.is_fsdp2,
        "Megatron-LM": accelerator.distributed_type == "MEGATRON_LM",
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
        "a model that from_pretrained has distributed": trainer.is_distributed_loading_by_transformers,
        # zckpt needs one folder that all ranks see.
        "save_on_each_node": args.save_on_each_node,
        # zckpt saves the random numbers of no other device, and Trainer none of MPS.
        f"the device {args.device.type}": args.device.type not in ("cpu", "cuda", "mps"),
    }
    return next((name for name, applies in setups.items() if applies), None)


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
