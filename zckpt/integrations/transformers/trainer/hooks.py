"""The private methods of Trainer that `mixin.py` relies on, and the check that they are still there."""

import inspect

import transformers

from zckpt.engine.results import warn
from zckpt.errors import CheckpointError

_TESTED_VERSION = "5.27"
#: The mixin does their work instead, and does not call them.
_REPLACED = {
    "_load_best_model": 0,
    "_load_from_checkpoint": 2,
    "_load_rng_state": 1,
    "_save_optimizer_and_scheduler": 1,
    "_save_rng_state": 1,
    "_save_scaler": 1,
}
#: The mixin calls them, or adds to them. The numbers here and above count the parameters after `self`.
_CALLED = {
    "_finalize_training": 3,
    "_get_output_dir": 1,
    "_init_training_state": 5,
    "_load_optimizer_and_scheduler": 1,
    "_maybe_log_save_evaluate": 8,
    "_prepare_for_training": 3,
    "_push_from_checkpoint": 1,
    "_save_checkpoint": 2,
}


def require_hooks() -> None:
    """Raise if a method is gone or has other parameters: the mixin would then silently not be asked."""
    for name, count in (_REPLACED | _CALLED).items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or len(inspect.signature(method).parameters) != 1 + count:
            raise CheckpointError(
                f"zckpt needs Trainer.{name}, which is gone or has changed in transformers {transformers.__version__}. "
                f"Install transformers {_TESTED_VERSION} or a newer zckpt, or use transformers' own Trainer."
            )


def own_exports(trainer: type, mixin: type) -> list[str]:
    """The methods with which subclasses change what `save_model` writes, and which the mixin may go around."""
    classes = trainer.__mro__[: trainer.__mro__.index(transformers.Trainer)]
    found = [f"{base.__name__}._save" for base in classes if "_save" in vars(base)]
    behind = classes[classes.index(mixin) + 1 :]
    return found + [f"{base.__name__}.save_model" for base in behind if "save_model" in vars(base)]


def warn_of_hidden_overrides(trainer: type, mixin: type) -> None:
    """A class that stands between the mixin and Trainer may save state of its own in a method that is not called."""
    classes = trainer.__mro__
    for base in classes[classes.index(mixin) + 1 : classes.index(transformers.Trainer)]:
        hidden = sorted(_REPLACED.keys() & vars(base).keys())
        if hidden:
            warn(
                f"zckpt's checkpoints do not call {base.__name__}'s own {', '.join(hidden)}. If that code saves or "
                f"loads more than Trainer does, name the mixin last: class {trainer.__name__}({base.__name__}, "
                f"{mixin.__name__})."
            )
