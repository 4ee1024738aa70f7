"""Parameters whose real values a training framework keeps somewhere else.

Such a framework leaves ordinary parameters in the model, and marks them with attributes of its own. Saving one may
then save a placeholder, and a load into one may be undone by the next step.
"""

import gc

import torch

from zckpt.errors import UnsupportedValueError
from zckpt.torch import internals

#: By the attribute that marks a parameter: the framework whose optimizer overwrites it from a master copy.
_MASTER_KEEPERS = {
    "_hp_mapping": "DeepSpeed",  # ZeRO-1 and -2, and its bfloat16 optimizer
    "_z3_optimizer": "DeepSpeed",
    "main_param": "Megatron",
}
#: Where the optimizers of DeepSpeed list the model's parameters.
_DEEPSPEED_GROUPS = ("bit16_groups", "fp16_groups", "bf16_groups")
_PASS_THE_ENGINE = "Put the engine in the state in place of the model and the optimizer, as in {'engine': engine}"


def is_placeholder(param: torch.Tensor) -> bool:
    """Whether ZeRO-3 has partitioned a parameter, and not gathered it."""
    full_shape = vars(param).get("ds_shape")
    return full_shape is not None and tuple(full_shape) != tuple(param.shape)


def require_real_values(param: torch.Tensor, name: str) -> None:
    """Refuse a parameter that is only a placeholder, for saving and for loading."""
    if is_placeholder(param):
        full_shape = vars(param)["ds_shape"]
        raise UnsupportedValueError(
            f"{name!r} is a placeholder: DeepSpeed's ZeRO-3 keeps its {list(full_shape)} values in partitions, which "
            f"only the engine can reach. {_PASS_THE_ENGINE}."
        )


def master_keeper(param: torch.Tensor) -> str | None:
    """The framework that will overwrite a parameter from a master copy at the next step, if any."""
    attributes = vars(param)
    return next((name for mark, name in _MASTER_KEEPERS.items() if mark in attributes), None)


def _deepspeed_base() -> tuple[type, ...]:
    return internals.loaded("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def is_deepspeed_optimizer(value: object) -> bool:
    """Whether it is one of the optimizers in which DeepSpeed keeps masters. Its own state includes them."""
    return isinstance(value, _deepspeed_base())


def require_whole_optimizer(value: object) -> None:
    """Refuse one of DeepSpeed's ZeRO optimizers, whose state has neither names nor shapes."""
    if isinstance(value, internals.loaded("deepspeed.runtime.base_optimizer", "ZeROOptimizer")):
        raise UnsupportedValueError(
            f"A {type(value).__name__} holds one rank's flattened part of a DeepSpeed ZeRO optimizer, which zckpt "
            f"saves and loads only through the engine. {_PASS_THE_ENGINE}."
        )


def deepspeed_parameters() -> list[torch.Tensor]:
    """All parameters that a live DeepSpeed optimizer has masters of. Some of those optimizers leave no mark."""
    bases = _deepspeed_base()
    optimizers = [one for one in gc.get_objects() if issubclass(type(one), bases)] if bases else []
    lists = (vars(one).get(name) or () for one in optimizers for name in _DEEPSPEED_GROUPS)
    return [param for groups in lists for group in groups for param in group]


def undone_by(framework: str, name: str) -> str:
    """Why loading into such a parameter is no use."""
    remedy = _PASS_THE_ENGINE if framework == "DeepSpeed" else f"Use {framework}'s own checkpoints"
    return (
        f"{framework}'s optimizer keeps master copies of {name!r}, and its next step would undo a load into it. "
        f"{remedy}, or load the model before {framework} makes its optimizer."
    )
