"""Where a pretrained model lies, and what its files say before any tensor is read."""

import contextlib
import json
import os
import re
import urllib.parse
from typing import Any, NamedTuple

from transformers import GenerationConfig
from transformers.utils.hub import cached_file

from zckpt.convert.files.sources import model_files
from zckpt.convert.files.windows import unreadable
from zckpt.convert.sources import open_source
from zckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedValueError, UsageError
from zckpt.integrations.transformers.loading.recipes import Recipe
from zckpt.storage import Path, StorageOptions, is_on_the_web, locate_readable_folder, path_below, without_secrets
from zckpt.torch.tensors.describe import DTYPES

#: The entry of the state that the model is loaded as.
ENTRY = "model"
#: Where a training state has its model: by itself, or in a DeepSpeed engine, as Trainer saves one.
_STATE_PREFIXES = (f"{ENTRY}/", "engine/model/")

_HUB_NAME = re.compile(r"(?:hf://)?(?P<name>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>[^/]+))?")
_MAX_JSON_BYTES = 64 << 20


class Pretrained(NamedTuple):
    """A source, opened."""

    #: What `zckpt.load` takes.
    location: str
    #: The same without credentials, for messages.
    path: str
    #: By their keys in the file.
    tensors: dict[str, Recipe]
    #: What stands before those keys in the saved names.
    prefix: str
    generation_config: GenerationConfig | None
    #: Warnings of what `from_pretrained` would load besides.
    doubts: list[str]

    @property
    def is_state(self) -> bool:
        """Whether it is a training state, whose entry `model` has the names and the layout of a live model."""
        return bool(self.prefix)


def open_pretrained(
    name_or_folder: Path, revision: str | None, subfolder: str, storage_options: StorageOptions
) -> Pretrained:
    """As for `from_pretrained`, a path that exists comes before a name on the hub."""
    place = _find(name_or_folder, revision, subfolder.strip("/"), storage_options)
    config = place.read_json("config.json") or {}
    shown = without_secrets(place.path)
    require_unquantized(config.get("quantization_config"), shown)
    weights = config.get("transformers_weights") or place.unlisted_weights()
    location = path_below(place.path, weights or "")
    saved = open_source(location, storage_options, trust_pickle=False).manifest.state_tensors()
    prefix = next((one for one in _STATE_PREFIXES if any(name.startswith(one) for name in saved)), "")
    tensors = {
        name.removeprefix(prefix): Recipe.of_saved(name, info.shape, DTYPES[info.dtype])
        for name, info in saved.items()
        if name.startswith(prefix)
    }
    doubts = []
    if "config.json" in place.forbidden and not prefix:
        doubts.append(
            f"The server of {shown} forbids config.json, or has none. If there is one, it may say that these weights "
            "are quantized, or name other files as the model's. Make it readable."
        )
    if place.read_json("adapter_config.json") is not None:
        doubts.append(
            f"{shown} also has a PEFT adapter, which from_pretrained would apply. Only the base weights are "
            "loaded: add the adapter with PeftModel.from_pretrained."
        )
    return Pretrained(location, without_secrets(location), tensors, prefix, _generation_config(place, config), doubts)


def require_unquantized(quantization: Any, what: str) -> None:
    """`quantization` is the `quantization_config` of a configuration."""
    if not quantization:
        return
    options = quantization if isinstance(quantization, dict) else vars(quantization)
    raise UnsupportedValueError(
        f"{what} is quantized with {options.get('quant_method', 'an unnamed method')}, and only that quantizer can "
        "read such weights. Use from_pretrained, or weights that are not quantized."
    )


def _generation_config(place: "_Folder | _Repository", config: dict[str, Any]) -> GenerationConfig | None:
    """Older models keep these settings in their configuration."""
    settings = place.read_json("generation_config.json")
    if settings is not None:
        return GenerationConfig.from_dict(settings)
    return GenerationConfig.from_model_config(config) if config else None


def _find(path: Path, revision: str | None, subfolder: str, options: StorageOptions) -> "_Folder | _Repository":
    text = os.fsdecode(path)
    hub = _HUB_NAME.fullmatch(text)
    if hub and isinstance(path, str) and not _is_on_this_disk(text):
        return _Repository(hub["name"], revision or hub["revision"], subfolder)
    if revision is not None:
        raise UsageError(
            f"revision is {revision!r}, but {without_secrets(text)} is not a name on the hub. Leave it out."
        )
    if text.startswith("hf://"):
        raise UsageError(f"{text} is more than a model's name. Pass 'org/name', with revision= and subfolder=.")
    return _Folder(path_below(text, subfolder), options)


def _is_on_this_disk(text: str) -> bool:
    """`model.zip/final` has the form of a name on the hub too."""
    first = text.partition("/")[0]
    return os.path.exists(text) or (first.lower().endswith(".zip") and os.path.isfile(first))


class _Folder:
    """A folder or URL; or one file of weights, whose configuration lies beside it."""

    def __init__(self, path: str, options: StorageOptions) -> None:
        self.path = path
        #: The files that `read_json` was refused, and has taken for missing.
        self.forbidden: set[str] = set()
        self._storage = locate_readable_folder(path, options)
        self._is_file = without_secrets(path).endswith((".safetensors", ".bin", ".index.json"))
        if self._is_file:
            self._storage = self._storage.parent()

    def read_json(self, name: str) -> dict[str, Any] | None:
        try:
            data = self._storage.read(name, _MAX_JSON_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if self._storage.remote and isinstance(error, PermissionError):  # S3 answers so for what does not exist
                self.forbidden.add(name)
                return None
            raise unreadable(f"{self._storage.url}/{name}", error) from error
        return _parse(data, f"{self._storage.url}/{name}")

    def unlisted_weights(self) -> str | None:
        """A web server lists no folder, so it is asked for the usual names."""
        if self._is_file or not is_on_the_web(self.path) or self._storage.listing().files:
            return None
        try:
            with contextlib.suppress(PermissionError):
                if self._storage.holds_checkpoint():  # weights that were put beside it must not stand in
                    return None
            for name in model_files.PREFERRED:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    self._storage.size(name)
                    return name
        except OSError as error:
            raise unreadable(self._storage.url, error) from error
        return None


class _Repository:
    """A model on the Hugging Face hub."""

    def __init__(self, name: str, revision: str | None, subfolder: str) -> None:
        self._name, self._revision, self._subfolder = name, revision, subfolder
        #: Always empty, since the hub tells a missing file from a forbidden one.
        self.forbidden: set[str] = set()
        self.path = f"hf://{name}"
        if revision or "/" not in name:  # after a name of one part, a subfolder would pass for the second
            self.path += f"@{urllib.parse.quote(revision or 'main', safe='')}"
        if subfolder:
            self.path += f"/{subfolder}"

    def unlisted_weights(self) -> None:
        """The hub lists its files, and a load chooses among them."""

    def read_json(self, name: str) -> dict[str, Any] | None:
        try:
            path = cached_file(
                self._name,
                name,
                revision=self._revision,
                subfolder=self._subfolder,
                _raise_exceptions_for_missing_entries=False,
            )
        except OSError as error:
            raise CheckpointNotFoundError(
                f"{self._name} is neither a folder here, nor a model that the hub gives: {error}"
            ) from error
        if path is None:
            return None
        with open(path, "rb") as file:
            return _parse(file.read(), path)


def _parse(data: bytes, path: str) -> dict[str, Any]:
    try:
        members = json.loads(data)
    except ValueError as error:
        raise CorruptCheckpointError(f"{path} is not JSON: {error}. Copy it again.") from error
    if not isinstance(members, dict):
        raise CorruptCheckpointError(f"{path} is not a JSON object. Copy it again.")
    return members
