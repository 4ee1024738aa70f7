"""A conversion from end to end: read the structure, choose and cast, then stream the tensors to the target."""

import dataclasses

from zckpt.convert import formats, native, outputs
from zckpt.convert.casting import cast
from zckpt.convert.contents import Contents, Stored, log, select, some
from zckpt.convert.parts import Parts, take_apart
from zckpt.convert.request import Request
from zckpt.engine import rewrite
from zckpt.engine.buffers import Buffer
from zckpt.engine.source import Source
from zckpt.engine.team import as_checkpoint_error
from zckpt.engine.verify import Meter, Progress
from zckpt.engine.writer import Encoding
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
    writer = None if request.to == "zckpt" else formats.module_of(request.to)
    if writer:
        outputs.check_free(destination.url, getattr(writer, "KIND", None), request.overwrite)
    if foreign := formats.identify(request.source):
        name, file = foreign
        contents, encoding = formats.module_of(name).read(file, request), _encoding(request, Encoding())
    else:
        source = Source.open(request.source)
        encoding = _encoding(request, Encoding(source.manifest.compression, source.manifest.packed))
        if not (writer or request.subtree or request.dtype) and encoding.compression == source.manifest.compression:
            rewrite.repack(source, destination, packed=encoding.packed, overwrite=request.overwrite, progress=progress)
            return
        contents = native.read(source)

    overflowed: set[str] = set()
    parts = _prepare(contents, request, overflowed)
    written = parts.first_names() if request.to in _STORE_TIES_ONCE else parts.tensors.values()
    total = sum(tensor.nbytes for tensor in written)
    meter = Meter(total, progress)
    meter.add(0)
    parts = parts.mapped(lambda _, tensor: dataclasses.replace(tensor, buffer=_Metered(tensor, meter)))
    if writer:
        destination.require_space(total)
        writer.write(parts, request)
    else:
        native.write(parts, destination, encoding, request.overwrite)
    if overflowed:
        log.warning("Values that %s cannot hold became inf or NaN in %s.", request.dtype, some(sorted(overflowed)))


def _encoding(request: Request, found: Encoding) -> Encoding:
    compression = None if request.compression == "none" else request.compression or found.compression
    return Encoding(compression, found.packed if request.packed is None else request.packed)


def _prepare(contents: Contents, request: Request, overflowed: set[str]) -> Parts:
    if request.subtree:
        contents = dataclasses.replace(contents, state=select(contents.state, request.subtree))
    parts = take_apart(contents, keeps_ranks=request.to == "zckpt")
    return cast(parts, request.dtype, overflowed) if request.dtype else parts


class _Metered(Buffer):
    def __init__(self, tensor: Stored, meter: Meter) -> None:
        self._inner, self._meter = tensor.buffer, meter

    def read(self, box: Box, out: Array) -> None:
        self._inner.read(box, out)
        self._meter.add(out.nbytes)
