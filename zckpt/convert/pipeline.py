"""A conversion from end to end: read the structure, choose and cast, then stream the tensors to the target."""

import dataclasses
from typing import Any

from zckpt.convert.files import outputs
from zckpt.convert.formats import detect, native
from zckpt.convert.request import Request
from zckpt.convert.state.casting import cast
from zckpt.convert.state.contents import Contents, Stored, log, some
from zckpt.convert.state.inventory import Inventory, take_apart
from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.progress import Meter, Progress
from zckpt.engine.ranks.team import as_checkpoint_error
from zckpt.engine.state.buffers import Buffer
from zckpt.engine.tools import rewrite
from zckpt.errors import UsageError
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box

# The other formats store a tied tensor once for each of its names.
_STORE_TIES_ONCE = ("zckpt", "dcp", "torch")


def run(request: Request, progress: Progress | None) -> None:
    try:
        _run(request, progress)
    except OSError as error:
        raise as_checkpoint_error(error, f"convert {request.source.url}") from error


def _run(request: Request, progress: Progress | None) -> None:
    destination = request.destination
    writer = None if request.to == "zckpt" else detect.module_of(request.to)
    if writer:
        outputs.check_free(destination.url, getattr(writer, "KIND", None), request.overwrite)
    if foreign := detect.identify(request.source):
        name, file = foreign
        contents, encoding = detect.module_of(name).read(file, request), _encoding(request, Encoding())
    else:
        source = Source.open(request.source)
        encoding = _encoding(request, Encoding(source.manifest.compression, source.manifest.packed))
        if not (writer or request.subtree or request.dtype) and encoding.compression == source.manifest.compression:
            rewrite.repack(source, destination, packed=encoding.packed, overwrite=request.overwrite, progress=progress)
            return
        contents = native.read(source)

    overflowed: set[str] = set()
    inventory = _prepare(contents, request, overflowed)
    written = inventory.first_names() if request.to in _STORE_TIES_ONCE else inventory.tensors.values()
    total = sum(tensor.nbytes for tensor in written)
    meter = Meter(total, progress)
    meter.add(0)
    inventory = inventory.mapped(lambda _, tensor: dataclasses.replace(tensor, buffer=_Metered(tensor, meter)))
    if writer:
        destination.require_space(total)
        writer.write(inventory, request)
    else:
        native.write(inventory, destination, encoding, request.overwrite)
    if overflowed:
        log.warning("Values that %s cannot hold became inf or NaN in %s.", request.dtype, some(sorted(overflowed)))


def _encoding(request: Request, found: Encoding) -> Encoding:
    compression = None if request.compression == "none" else request.compression or found.compression
    return Encoding(compression, found.packed if request.packed is None else request.packed)


def _prepare(contents: Contents, request: Request, overflowed: set[str]) -> Inventory:
    if request.subtree:
        contents = dataclasses.replace(contents, state=_subtree(contents.state, request.subtree))
    inventory = take_apart(contents, keeps_ranks=request.to == "zckpt")
    return cast(inventory, request.dtype, overflowed) if request.dtype else inventory


class _Metered(Buffer):
    def __init__(self, tensor: Stored, meter: Meter) -> None:
        self._inner, self._meter = tensor.buffer, meter

    def read(self, box: Box, out: Array) -> None:
        self._inner.read(box, out)
        self._meter.add(out.nbytes)


def _subtree(state: dict[Any, Any], subtree: str) -> dict[Any, Any]:
    """What lies below a name. In a dict with flat keys such as "encoder.weight", their prefixes count as names."""
    here: Any = state
    rest = subtree.strip("/")
    while True:
        items = here.items() if isinstance(here, dict) else enumerate(here) if isinstance(here, list | tuple) else ()
        children = {str(key): value for key, value in items}
        if rest in children:
            return children[rest] if isinstance(children[rest], dict) else {rest: children[rest]}
        for mark in "/.":
            prefix = rest + mark
            if below := {key.removeprefix(prefix): one for key, one in children.items() if key.startswith(prefix)}:
                return below
        step = max((key for key in children if rest.startswith(f"{key}/")), key=len, default=None)
        if step is None:
            choices = f"In its place are {some(children, 10)}" if children else "Nothing lies that deep"
            raise UsageError(f"The source has no subtree {subtree!r}. {choices}; pass a name that it has.")
        here, rest = children[step], rest[len(step) + 1 :]
