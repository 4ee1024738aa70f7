"""What megatron-core adds to a DCP folder, apart from `common.pt`."""

import json
import math
import re
from collections.abc import Iterator

from zckpt.convert.files.inputs import Folder
from zckpt.convert.state.contents import Refused, log, some
from zckpt.errors import CorruptCheckpointError, UnsupportedValueError
from zckpt.plan.boxes import Box, Index, box_at, shifted, span_boxes, volume

CONFIG = "metadata.json"
_BACKEND = ("torch_dist", 1)
# A ShardedObject's key, its position, and the shape of the grid of such objects: "rng_state/shard_0.1_2.2".
_SHARDED_OBJECT = re.compile(r".*/shard_[\d.]*_[\d.]*")


def has_written(folder: Folder) -> bool:
    """Whether the folder has Megatron's `metadata.json`. Raises if that names a format that is not read."""
    if CONFIG not in folder.files:
        return False
    try:
        config = json.loads(folder.open(CONFIG).whole().readall())
        backend = (config["sharded_backend"], config["sharded_backend_version"])
    except (ValueError, LookupError, TypeError):  # another program's file of that name
        return False
    if backend != _BACKEND:
        raise UnsupportedValueError(
            f"{folder.path} is in Megatron's format {backend[0]!r:.80}, version {backend[1]!r:.80}. zckpt reads only "
            "version 1 of 'torch_dist'. Load it with Megatron, and save it in that."
        )
    return True


def without_untrusted_objects(items: dict[str, object]) -> dict[str, object]:
    """For a conversion, which would otherwise need trust for every run: its generators' states are numpy's pickles."""
    errors = {
        name: item.error
        for name, item in items.items()
        if isinstance(item, Refused) and _SHARDED_OBJECT.fullmatch(name) and _needs_trust(item)
    }
    if errors:
        log.warning("%s are not converted. %s", some(errors), next(iter(errors.values())))
    return {name: item for name, item in items.items() if name not in errors}


def _needs_trust(item: Refused) -> bool:
    return not isinstance(item.error, CorruptCheckpointError) and "trust_pickle" in str(item.error)


def unflattened(chunk: Box, saved_shape: Index, shape: Index) -> Iterator[tuple[Box, int]]:
    """The boxes that a flattened range fills in the real tensor, each with its start in the range.

    The distributed optimizer of megatron-core before 0.16 cuts a tensor into a grid of equal cells, and each cell's
    elements, in C order, into ranges. It saves that as a tensor with the grid's axes, and one more for those elements.
    Raises ValueError if the shapes do not fit that.
    """
    *grid, cell_size = saved_shape
    *position, (first, stop) = chunk
    cell_shape = tuple(size // cells for size, cells in zip(shape, grid, strict=True))
    is_even = all(size % cells == 0 for size, cells in zip(shape, grid, strict=True))
    if not is_even or math.prod(cell_shape) != cell_size or volume(tuple(position)) != 1:
        raise ValueError(f"a tensor of shape {list(shape)} cannot have been flattened to {list(saved_shape)}")
    cell = box_at([at * size for (at, _), size in zip(position, cell_shape, strict=True)], cell_shape)
    start = 0
    for box in span_boxes((first, stop), cell_shape):
        yield shifted(box, cell), start
        start += volume(box)
