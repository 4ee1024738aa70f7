"""`zckpt reshard`, `zckpt copy`, `zckpt convert` and `zckpt average`."""

import re
from typing import Any

from zckpt.cli import signals
from zckpt.cli.terminal import Result, progress
from zckpt.cli.text import count, paragraph, size
from zckpt.convert.files.sources import locate_checkpoint, locate_source
from zckpt.engine.chunks.source import Source
from zckpt.engine.load.selection import Patterns
from zckpt.engine.tools import rewrite
from zckpt.errors import UsageError
from zckpt.plan.resplit import Target
from zckpt.storage import locate, without_secrets

_NOTHING_LEFT = "Nothing half-written is left at {}."


def parse_target(world_size: int, mesh: str | None, axis: str | None) -> Target:
    """The ranks that --world-size, --mesh and --axis describe. Raises UsageError if they make no sense."""
    if mesh is not None and not re.fullmatch("[0-9]{1,9}(,[0-9]{1,9})*", mesh):
        raise UsageError(f"--mesh is {mesh!r}. Give sizes with commas between them, such as 2,4.")
    if axis is not None and not re.fullmatch("(none|-?[0-9]{1,9})(,(none|-?[0-9]{1,9}))*", axis):
        raise UsageError(f"--axis is {axis!r}. Give an axis, or one for each dimension of the mesh, such as none,0.")
    sizes = None if mesh is None else [int(length) for length in mesh.split(",")]
    return Target.parse(world_size, sizes, _parse_axes(axis))


def _parse_axes(text: str | None) -> int | list[int | None] | None:
    if text is None:
        return None
    if "," not in text and text != "none":
        return int(text)  # unlike a list, a lone axis suits a mesh of any number of dimensions
    return [None if axis == "none" else int(axis) for axis in text.split(",")]


def _done(text: str, **data: Any) -> Result:
    return Result(lambda: data, lambda page: paragraph(text, page))


def _contents(source: Source) -> str:
    return f"{count(len(source.manifest.state_tensors()), 'tensor')} ({size(source.manifest.tensor_bytes())})"


def run_reshard(src: str, dst: str, target: Target, *, rechunk: bool, overwrite: bool) -> Result:
    """Write the checkpoint at `src` to `dst`, for the ranks of `target`."""
    destination = locate(dst)
    source = Source.open(locate_checkpoint(src))
    with signals.leaving(_NOTHING_LEFT.format(destination.url)), progress("Resharding") as report:
        rewrite.reshard(source, destination, target, rechunk=rechunk, overwrite=overwrite, progress=report)
    ranks = f"from {count(source.manifest.world_size, 'rank')} to {target.world_size:,}"
    chunks = "in new chunks" if rechunk else "over the same chunks"
    text = f"Resharded {_contents(source)} {ranks}, {chunks}: {destination.url}"
    return _done(text, src=source.storage.url, dst=destination.url, world_size=target.world_size)


def run_copy(src: str, dst: str, *, overwrite: bool, base: str | None) -> Result:
    """Copy a checkpoint, or go on with a copy that was interrupted."""
    destination = locate(dst)
    source = Source.open(locate_checkpoint(src))
    left = "Any files copied so far are kept, hidden; run the same command again to resume."
    with signals.leaving(f"{_NOTHING_LEFT.format(destination.url)} {left}"), progress("Copying") as report:
        rewrite.copy(
            source, destination, overwrite=overwrite, progress=report, base=None if base is None else locate(base)
        )
    text = f"Copied and verified {_contents(source)}: {destination.url}"
    return _done(text, src=source.storage.url, dst=destination.url)


def run_convert(src: str, dst: str, **options: Any) -> Result:
    """Convert between formats. `options` are those of `zckpt.convert`."""
    from zckpt.convert import run_conversion

    with signals.leaving(_NOTHING_LEFT.format(dst)), progress("Converting") as report:
        run_conversion(src, dst, progress=report, **options)
    shown = without_secrets(src)
    return _done(f"Converted {shown} to {dst}", src=shown, dst=dst)


def run_average(dst: str, sources: list[str], *, from_last: list[str], **options: Any) -> Result:
    """Average checkpoints. `options` are some of those of `zckpt.convert`."""
    from zckpt.convert import pipeline, request
    from zckpt.convert.state.contents import some

    if len(sources) < 2:
        raise UsageError("An average needs two or more sources. Name the new checkpoint first, and then those.")
    conversion = request.parse(sources[-1], dst, **options)
    earlier = [locate_source(source) for source in sources[:-1]]
    with signals.leaving(_NOTHING_LEFT.format(dst)), progress("Averaging") as report:
        average = pipeline.run_average(conversion, earlier, Patterns("--from-last", from_last), report)

    shown = [without_secrets(source) for source in sources]
    sentences = [f"Averaged {count(len(average.averaged), 'tensor')} of {len(sources):,} checkpoints: {dst}"]
    if average.identical:
        sentences.append(f"Identical in all, and kept: {some(average.identical, 3)}.")
    sentences.append(f"The step, the metadata and the plain values are those of {shown[-1]}.")
    if average.from_last:
        sentences.append(f"Also taken from there, not averaged: {some(average.from_last, 3)}.")
    data = {
        "src": shown,
        "dst": dst,
        "averaged": average.averaged,
        "identical": average.identical,
        "from_last": average.from_last,
    }
    return Result(lambda: data, lambda page: [line for text in sentences for line in paragraph(text, page)])
