"""Convert between zckpt, safetensors, DCP, torch.save and npz.

`import zckpt` imports this module, so it imports the rest only when a conversion runs.
"""

from collections.abc import Callable
from typing import Any, Literal

from zckpt.engine.derive.tree import Derive
from zckpt.storage import Path, StorageOptions


def convert(
    src: Path,
    dst: Path,
    *,
    to: Literal["zckpt", "safetensors", "hf", "dcp", "torch", "npz"] | None = None,
    packed: bool | None = None,
    subtree: str | None = None,
    dtype: Any = None,
    compression: Literal["zstd", "lz4", "none"] | None = None,
    max_shard_size: int | str | None = None,
    config_from: Path | None = None,
    drop_ties: bool = False,
    trust_pickle: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    derive: Derive | None = None,
) -> None:
    """Write the checkpoint at `src` in another format, a piece at a time, in this process alone.

    The result appears whole or not at all. What it cannot carry is refused, or named in a warning on the "zckpt"
    logger.

        zckpt.convert("run/step_00001000", "weights.safetensors", subtree="model", dtype="bfloat16")

    Args:
        src: A checkpoint in any of the formats, which is told by its content.
        dst: Where the result goes. Only a zckpt checkpoint, here or as `src`, may be a URL.
        to: The format to write; "hf" is a Hugging Face folder of safetensors. By default the ending of `dst` decides:
            .safetensors, .dcp, .npz, or .pt, .pth, .bin and .ckpt for torch.save. Any other means zckpt.
        packed: For a zckpt target: a few large files, or a file per chunk. By default as in the source.
        subtree: Convert only what lies below this name, such as "model", and drop that prefix.
        dtype: Cast the floating-point tensors to this type, such as "bfloat16".
        compression: For a zckpt target. By default as in the source.
        max_shard_size: For "hf": the most tensor bytes in one file, as a number or as text such as "5GB".
        config_from: For "hf": a model's folder, whose configuration and tokenizer are copied to `dst`.
        drop_ties: For "hf": store a tied tensor under its first name alone, as transformers does.
        trust_pickle: Read the source's pickles without restriction, which runs any code that they name.
        overwrite: Replace what is at `dst`, atomically. A link is replaced itself, and its target stays as it is.
        storage_options: As for `save`.
        derive: As for `load`. It runs before `subtree` chooses.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `src`.
        CorruptCheckpointError: The source is damaged, or in none of the formats.
        CheckpointExistsError: `dst` is taken.
        CheckpointError: An argument is wrong, the source holds what the target cannot, a pickle needs trust, or the
            storage failed.
    """
    run_conversion(
        src,
        dst,
        to=to,
        packed=packed,
        subtree=subtree,
        dtype=dtype,
        compression=compression,
        max_shard_size=max_shard_size,
        config_from=config_from,
        drop_ties=drop_ties,
        trust_pickle=trust_pickle,
        overwrite=overwrite,
        storage_options=storage_options,
        derive=derive,
    )


def run_conversion(src: Path, dst: Path, *, progress: Callable[[int, int], None] | None = None, **options: Any) -> None:
    """`convert`, with its keywords. `progress` hears the bytes done and their total, from any thread."""
    from zckpt.convert import pipeline, request

    pipeline.run(request.parse(src, dst, **options), progress)
