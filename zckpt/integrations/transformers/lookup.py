"""Get what transformers does not document, with a clear error if the installed version lacks it."""

import importlib
from typing import Any

import transformers

from zckpt.errors import UsageError


def module_of(name: str) -> Any:
    """One of transformers' modules."""
    try:
        return importlib.import_module(f"transformers.{name}")
    except ImportError as error:
        raise _too_different(name) from error


def member(owner: Any, name: str) -> Any:
    """An attribute of one of its modules or models."""
    if not hasattr(owner, name):
        raise _too_different(name)
    return getattr(owner, name)


def _too_different(name: str) -> UsageError:
    return UsageError(
        f"zckpt needs {name} of transformers, which version {transformers.__version__} lacks. "
        "Install transformers 5.27, with which it was tested."
    )
