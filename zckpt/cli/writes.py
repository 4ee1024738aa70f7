"""`zckpt reshard`, `zckpt copy` and `zckpt convert`."""

import re
from typing import Any

from zckpt.cli import signals
from zckpt.cli.terminal import Result, progress
from zckpt.cli.text import count, paragraph, size
from zckpt.engine.chunks.source import Source
from zckpt.engine.tools import rewrite
from zckpt.errors import UsageError
from zckpt.plan.resplit import Target
from zckpt.storage import locate

_WHOLE = "Nothing half-written is left at {}."


def parse_target(world_size: int, mesh: str | None, axis: str | None) -> Target:
    if mesh is not None and not re.fullmatch("[0-9]{1,9}(,[0-9]{1,9})*", mesh):
        raise UsageError(f"--mesh is {mesh!r}. Give sizes with commas between them, such as 2,4.")
    if axis is not None and not re.fullmatch("(none|-?[0-9]{1,9})(,(none|-?[0-9]{1,9}))*", axis):
        raise UsageError(f"--axis is {axis!r}. Give an axis, or one for each dimension of the mesh, such as none,0.")
    sizes = None if mesh is None else [int(one) for one in mesh.split(",")]
    axes = None if axis is None else [None if one == "none" else int(one) for one in axis.split(",")]
    return Target.parse(world_size, sizes, axes[0] if axes and len(axes) == 1 and axes[0] is not None else axes)


def _done(text: str, **data: Any) -> Result:
    return Result(lambda: data, lambda page: paragraph(text, page))


def _contents(source: Source) -> str:
    return f"{count(len(source.manifest.tensors), 'tensor')} ({size(source.manifest.tensor_bytes())})"


def reshard(src: str, dst: str, target: Target, *, rechunk: bool, overwrite: bool) -> Result:
    source, destination = Source.open(locate(src)), locate(dst)
    with signals.leaving(_WHOLE.format(destination.url)), progress("Resharding") as report:
        rewrite.reshard(source, destination, target, rechunk=rechunk, overwrite=overwrite, progress=report)
    ranks = f"from {count(source.manifest.world_size, 'rank')} to {target.world_size:,}"
    text = (
        f"Resharded {_contents(source)} {ranks}, {'in new' if rechunk else 'over the same'} chunks: {destination.url}"
    )
    return _done(text, src=source.storage.url, dst=destination.url, world_size=target.world_size)


def copy(src: str, dst: str, *, overwrite: bool) -> Result:
    source, destination = Source.open(locate(src)), locate(dst)
    left = "Any files copied so far are kept, hidden; run the same command again to resume."
    with signals.leaving(f"{_WHOLE.format(destination.url)} {left}"), progress("Copying") as report:
        rewrite.copy(source, destination, overwrite=overwrite, progress=report)
    text = f"Copied and verified {_contents(source)}: {destination.url}"
    return _done(text, src=source.storage.url, dst=destination.url)


def convert(src: str, dst: str, **options: Any) -> Result:
    from zckpt.convert import run_conversion

    with signals.leaving(_WHOLE.format(dst)), progress("Converting") as report:
        run_conversion(src, dst, progress=report, **options)
    return _done(f"Converted {src} to {dst}", src=src, dst=dst)
