"""The small files that make a folder of weights a model: its configuration, its tokenizer, and any code of its own."""

import json
import os
from typing import Any

from zckpt.convert.files.inputs import Folder, interpreting
from zckpt.convert.files.sources.model_files import CONFIG, is_companion
from zckpt.convert.request import Request
from zckpt.convert.state.contents import log
from zckpt.errors import CheckpointExistsError, UsageError
from zckpt.format.dtypes import ITEMSIZE


def read(request: Request) -> dict[str, bytes]:
    """The files to write beside the weights, by name. Raises if they do not go with the rest of the request."""
    if request.config_from is None:
        return {}
    folder = Folder(request.config_from)
    if CONFIG not in folder.files:
        raise UsageError(f"{folder.path} has no {CONFIG}. Pass a model's folder as config_from (--config-from).")
    files = {name: folder.open(name).whole().readall() for name in folder.files if is_companion(name)}
    with interpreting(f"{folder.path}/{CONFIG}", "a model's configuration"):
        config = dict(json.loads(files[CONFIG]))
    if request.drop_ties and config.get("tie_word_embeddings") is False:
        raise UsageError(
            f"The configuration in {folder.path} ties no weights, so from_pretrained would give random values to the "
            "names that are left out. Leave out drop_ties (--drop-ties)."
        )
    dtype = request.dtype
    if dtype is not None and ITEMSIZE[dtype] == 1:
        dtype = None  # transformers cannot build a model of 8-bit floats
    adapted = _adapted(config, dtype)
    if adapted != config:
        files[CONFIG] = json.dumps(adapted, indent=2).encode() + b"\n"
    if not request.overwrite:
        _require_no_other_contents(request.destination.url, files)
    return files


def warn_of_adapter(folder: str) -> None:
    """For a folder that gets new weights. If they have the adapter merged in, it would count twice."""
    if os.path.exists(f"{folder}/adapter_config.json"):
        log.warning(
            "%s has a PEFT adapter, which from_pretrained will apply on top of the new weights. Unless that is meant, "
            "move adapter_config.json away.",
            folder,
        )


def _adapted(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """Without the name of the old weights' file, and with the new dtype, to which `from_pretrained` casts."""
    adapted: dict[str, Any] = {}
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and dtype is not None:
            adapted[key] = dtype
        elif isinstance(value, dict) and "model_type" in value:
            adapted[key] = _adapted(value, dtype)
        elif key != "transformers_weights":
            adapted[key] = value
    return adapted


def _require_no_other_contents(destination: str, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        path = f"{destination}/{name}"
        if os.path.isfile(path) and Folder(destination).open(name).whole().readall() != data:
            raise CheckpointExistsError(
                f"{path} is taken. Choose another path, or pass overwrite=True (--overwrite) to replace it."
            )
