"""Which of the files in a Hugging Face folder holds the weights, and which go with them, told by their names."""

import re
from collections.abc import Collection

from zckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError
from zckpt.format.names import MANIFEST, ZARR_JSON

CONFIG = "config.json"
#: In the order in which transformers looks for them, and then diffusers.
PREFERRED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)
# A variant, such as fp16, stands before a name's last ending.
_INDEX = re.compile(r".*\.(safetensors|bin)\.index(\.[\w-]+)?\.json")
_SAFETENSORS = re.compile(r"[^.].*\.safetensors(\.index(\.[\w-]+)?\.json)?")
# Other .bin files are no weights: Trainer's training_args.bin, for one.
_TORCH = re.compile(r"((diffusion_)?pytorch|adapter)_model([.-][\w.-]+)?\.bin(\.index(\.[\w-]+)?\.json)?")
_SHARD = re.compile(r".*-\d+-of-\d+(\.[\w-]+)?\.(safetensors|bin)")
_UNREAD_ENDINGS = (".onnx", ".h5", ".keras", ".msgpack", ".gguf", ".ot", ".tflite")
_COMPANION_ENDINGS = (".json", ".txt", ".model", ".spm", ".tiktoken", ".jinja", ".py")
# Files with such an ending that describe the weights beside them, and no others.
_OF_THESE_WEIGHTS = ("adapter_config.json", "trainer_state.json", MANIFEST, ZARR_JSON)


def is_index(name: str) -> bool:
    """Whether a file's name is that of an index of shards."""
    return bool(_INDEX.fullmatch(name))


def is_companion(name: str) -> bool:
    """Whether a file goes with any weights of its model, as the configuration, the tokenizer and its own code do."""
    if name.startswith(".") or name.endswith((".index.json", *_OF_THESE_WEIGHTS)) or is_index(name):
        return False
    return name.endswith(_COMPANION_ENDINGS)


def choose(names: Collection[str], folder: str) -> str | None:
    """The file that holds or lists the weights; None if there is none. `folder` is for errors."""
    for name in PREFERRED:
        if name in names:
            return name
    for pattern in (_SAFETENSORS, _TORCH):
        found = sorted(filter(pattern.fullmatch, names))
        whole = [name for name in found if not _SHARD.fullmatch(name)]
        if len(whole) > 1:
            raise UsageError(f"{folder} holds several checkpoints: {listed(whole)}. Name one of these files.")
        if whole:
            return whole[0]
        if found:
            raise CorruptCheckpointError(f"{folder} has shards such as {found[0]}, but not their index. Copy it again.")
    return None


def only_safetensors(names: Collection[str]) -> str | None:
    """The one file of safetensors, or index of them, among the names; None if there are more or fewer."""
    whole = [name for name in names if _SAFETENSORS.fullmatch(name) and not _SHARD.fullmatch(name)]
    return whole[0] if len(whole) == 1 else None


def explain_lack(names: Collection[str], folder: str) -> None:
    """Raise for a folder without weights that zckpt reads, if its files show that it is a model's."""
    unread = [name for name in names if name.endswith(_UNREAD_ENDINGS)]
    if unread:
        raise CheckpointNotFoundError(
            f"{folder} has weights only in formats that zckpt does not read: {listed(unread)}. Load them with the "
            "library that wrote them, and save them as safetensors."
        )
    if "model_index.json" in names:
        raise CheckpointNotFoundError(f"{folder} is a pipeline of several models. Name the folder of one inside it.")


def listed(names: Collection[str]) -> str:
    """The first few names, for a message."""
    more = ", ..." if len(names) > 5 else ""
    return ", ".join(map(repr, sorted(names)[:5])) + more
