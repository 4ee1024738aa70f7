"""The files of a DeepSpeed checkpoint, and what their names tell.

| File | Holds |
|---|---|
| `latest`, in the parent | The *tag*: the name of the newest checkpoint's folder |
| `mp_rank_00_model_states.pt` | Below ZeRO-3: the weights in the precision of training, counters, the client's state |
| `zero_pp_rank_R_mp_rank_00_model_states.pt` | The same under ZeRO-3, with rank R's part of only the frozen weights |
| `[bf16_]zero_pp_rank_R_mp_rank_00_optim_states.pt` | Rank R's part of the flattened masters and moments |
"""

import re
from typing import NamedTuple

from zckpt.convert.files.inputs import Folder, interpreting
from zckpt.convert.state.contents import some
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, UnsupportedValueError

_ANY_FILE = re.compile(r".*(mp_rank_\d+_(model|optim)_states|layer_\d+-.*model_states)\.pt")
_ONE_MODEL_FILE = "mp_rank_00_model_states.pt"
_MODEL_FILE = re.compile(r"zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt")
_OPTIM_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_MAX_TAG_BYTES = 4096
#: What zckpt does not read, by a file or folder that gives it away.
_VARIANTS = {
    "MoE layers": re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_.*|expp_rank_.*"),
    "pipeline parallelism": re.compile(r"layer_\d+-.*model_states\.pt"),
    "tensor parallelism": re.compile(r".*mp_rank_(?!00_)\d+_\w+_states\.pt"),
    "NVMe offload": re.compile(r"offloaded_tensors"),
    "the universal format": re.compile(r"zero"),
}


class FileNames(NamedTuple):
    """Those of one checkpoint, by rank. Below ZeRO-3 only rank 0 has a model file."""

    model: dict[int, str]
    optim: dict[int, str]

    @property
    def is_zero_3(self) -> bool:
        """Whether each rank has a model file."""
        return _ONE_MODEL_FILE not in self.model.values()


def is_deepspeed(folder: Folder) -> bool:
    """Whether the folder is a checkpoint of DeepSpeed's, or the parent of some."""
    if _has_rank_files(folder) or "zero_to_fp32.py" in folder.files or "latest_universal" in folder.files:
        return True
    return "latest" in folder.files and any(_has_rank_files(folder.child(name)) for name in folder.folders)


def _has_rank_files(folder: Folder) -> bool:
    return any(_ANY_FILE.fullmatch(name) for name in folder.files)


def unsupported(path: str, variant: str) -> CheckpointError:
    """The error for a kind of checkpoint that zckpt does not read."""
    return UnsupportedValueError(
        f"{path} is a DeepSpeed checkpoint with {variant}, which zckpt does not read. Use DeepSpeed's own "
        "load_checkpoint, or export its weights with DeepSpeed and read the result."
    )


def tag_folder(folder: Folder) -> Folder:
    """The folder itself if it is a checkpoint, and otherwise the one that its file `latest` names."""
    if _has_rank_files(folder):
        return folder
    if "latest" not in folder.files:
        if "latest_universal" in folder.files:
            raise unsupported(folder.path, "the universal format")
        raise CheckpointNotFoundError(
            f"{folder.path} has no file 'latest' that says which DeepSpeed checkpoint to read. "
            f"Name one of its folders: {some(folder.folders) or 'it has none'}."
        )
    file = folder.open("latest")
    with interpreting(file.path, "the name of a folder beside it"):
        tag = file.window(0, min(file.size, _MAX_TAG_BYTES)).readall().decode().strip()
    inner = folder
    for part in tag.split("/"):
        if part not in inner.folders:
            raise CheckpointNotFoundError(
                f"{file.path} names the checkpoint {tag!r:.200}, which is not there. "
                f"Name one of the folders beside it: {some(folder.folders) or 'there are none'}."
            )
        inner = inner.child(part)
    return inner


def file_names(folder: Folder) -> FileNames:
    """The files of a tag's folder. Raises unless rank 0's model file is among them, and for a variant."""
    for variant, pattern in _VARIANTS.items():
        if any(pattern.fullmatch(name) for name in (*folder.files, *folder.folders)):
            raise unsupported(folder.path, variant)
    names = FileNames(_by_rank(folder, _MODEL_FILE), _by_rank(folder, _OPTIM_FILE))
    if _ONE_MODEL_FILE in folder.files:
        if names.model:
            raise _two_saves(folder, _ONE_MODEL_FILE, names.model[min(names.model)])
        return names._replace(model={0: _ONE_MODEL_FILE})
    if not names.model:
        raise _missing(folder, [f"{_ONE_MODEL_FILE} (under ZeRO-3, zero_pp_rank_0_{_ONE_MODEL_FILE})"])
    if 0 not in names.model:
        raise _missing(folder, [f"zero_pp_rank_0_{_ONE_MODEL_FILE}"])
    return names


def _by_rank(folder: Folder, pattern: re.Pattern[str]) -> dict[int, str]:
    found: dict[int, str] = {}
    for match in filter(None, map(pattern.fullmatch, folder.files)):
        other = found.setdefault(int(match[1]), match[0])
        if other != match[0]:
            raise _two_saves(folder, other, match[0])
    return found


def require_ranks(folder: Folder, names: FileNames, ranks: int) -> None:
    """Raise unless there are the files of just this many ranks."""
    prefix = "bf16_" if any(name.startswith("bf16_") for name in names.optim.values()) else ""
    kinds = [(names.optim, prefix + "zero_pp_rank_{}_mp_rank_00_optim_states.pt")]
    if names.is_zero_3:
        kinds.append((names.model, "zero_pp_rank_{}_" + _ONE_MODEL_FILE))
    for found, template in kinds:
        surplus = [name for rank, name in found.items() if rank >= ranks]
        if surplus:
            raise CorruptCheckpointError(
                f"{folder.path} has {some(surplus)}, but {names.model[0]} was saved by {ranks} ranks. Two saves have "
                "used one tag. Remove the files of the older one."
            )
        if len(found) < ranks:
            lacking = [rank for rank in range(min(ranks, len(found) + 5)) if rank not in found]
            raise _missing(folder, [template.format(rank) for rank in lacking], has_weights=not names.is_zero_3)


def _missing(folder: Folder, names: list[str], *, has_weights: bool = False) -> CheckpointError:
    text = (
        f"The DeepSpeed ZeRO checkpoint {folder.path} lacks {', '.join(names)}: the save did not finish, or that lies "
        "on another node's disk. Bring the files of all ranks together, or use another checkpoint."
    )
    if has_weights:
        text += f" For only the weights, in the precision of training, name {_ONE_MODEL_FILE} and take its 'module'."
    return CorruptCheckpointError(text)


def _two_saves(folder: Folder, one: str, other: str) -> CheckpointError:
    return CorruptCheckpointError(
        f"{folder.path} has both {one} and {other}, so two saves have used one tag. Remove the files of the older one."
    )
