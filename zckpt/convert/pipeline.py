"""A conversion from end to end: read the structure, choose and cast, then stream the tensors to the target.

An average is a conversion of its last source, in which means take the place of the weights.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence

from zckpt.convert.files import outputs
from zckpt.convert.formats import detect, native
from zckpt.convert.request import ReadOptions, Request
from zckpt.convert.saved import ForeignState
from zckpt.convert.state import subtree
from zckpt.convert.state.averaging import Average, Term, plan_average
from zckpt.convert.state.casting import cast, warn_of_overflow
from zckpt.convert.state.contents import Contents, log, some
from zckpt.convert.state.inventory import Inventory, take_apart
from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.derive.tree import derived
from zckpt.engine.load.selection import Patterns
from zckpt.engine.progress import Meter, Progress
from zckpt.engine.ranks.failures import as_checkpoint_error
from zckpt.engine.run.steps.directory import reason_set_aside
from zckpt.engine.saved.state import check_whole
from zckpt.engine.state.buffers import Buffer
from zckpt.engine.tools import rewrite
from zckpt.errors import UsageError
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box
from zckpt.storage import locate
from zckpt.storage.base import Storage
from zckpt.storage.local.commit import OWN_FILES
from zckpt.threads import thread_count

# The other formats store a tied tensor once for each of its names.
_STORE_TIES_ONCE = ("zckpt", "dcp", "torch")
# Each thread that writes an average holds a sum and a term, and may hold a compressed chunk of the result.
_MOST_AVERAGING_THREADS = 3


def run(request: Request, progress: Progress | None) -> None:
    """Carry out a conversion. Whatever goes wrong is raised as a CheckpointError."""
    try:
        with _claim_destination(request) as claimed:
            _convert(claimed, progress)
    except OSError as error:
        raise as_checkpoint_error(error, f"convert {request.source.url}") from error


def run_average(
    request: Request, earlier: Sequence[Storage], from_last: Patterns, progress: Progress | None
) -> Average:
    """Write the average of the `earlier` sources and the request's own, which is the last."""
    if request.destination.url in [source.url for source in (*earlier, request.source)]:
        raise UsageError(f"{request.destination.url} is both DST and a source. Name the new checkpoint first.")
    try:
        with _claim_destination(request) as claimed:
            return _average(claimed, earlier, from_last, progress)
    except OSError as error:
        raise as_checkpoint_error(error, f"write the average to {request.destination.url}") from error


@contextlib.contextmanager
def _claim_destination(request: Request) -> Iterator[Request]:
    """Refuse a foreign target's place before the source is read. Keep a zckpt target from following a link."""
    destination = request.destination
    if request.to != "zckpt":
        outputs.check_destination(destination.url, detect.format_named(request.to).folder_kind, request.overwrite)
    elif not destination.remote and os.path.islink(destination.url) and destination.holds_checkpoint():
        with outputs.in_place_of_link(destination.url, OWN_FILES) as draft:
            yield dataclasses.replace(request, destination=locate(draft))
        return
    yield request


def _convert(request: Request, progress: Progress | None) -> None:
    options = ReadOptions(
        trust_pickle=request.trust_pickle, spool_near=request.spool_near, carries_config=request.config_from is not None
    )
    contents = detect.read_foreign(request.source, options)
    if contents is not None:
        if request.derive is not None:
            foreign = ForeignState(request.source, contents, trust_pickle=request.trust_pickle)
            check_whole(foreign, foreign.manifest.tensors)
            contents = native.read(derived(foreign, request.derive))
        _write(contents, request, _encoding(request, Encoding()), progress)
        return
    source = Source.open(request.source)
    native.warn_of_users_files(source, request.destination)
    encoding = _encoding(request, Encoding(source.manifest.compression, source.manifest.packed))
    keeps_values = request.to == "zckpt" and not request.subtree and not request.dtype and request.derive is None
    if keeps_values and encoding.compression == source.manifest.compression:
        for name in source.manifest.arrays():
            source.require_plausible(name)
        # The chunks stay as they are, and at most move into packs or out of them.
        rewrite.repack(
            source, request.destination, packed=encoding.packed, overwrite=request.overwrite, progress=progress
        )
    else:
        native.warn_of_strays(source)
        saved = source if request.derive is None else derived(source, request.derive)
        _write(native.read(saved, for_threads=request.to == "zckpt"), request, encoding, progress)


def _average(request: Request, earlier: Sequence[Storage], from_last: Patterns, progress: Progress | None) -> Average:
    _warn_of_steps_set_aside([*earlier, request.source])
    terms = []
    for storage in (*earlier, request.source):
        contents, encoding = _read_term(storage, request)
        terms.append(Term(storage.url, take_apart(contents, keeps_ranks=True, defers_errors=True)))
    # The contents and the encoding are now those of the last source.
    last = take_apart(contents, keeps_ranks=request.to == "zckpt")
    average = plan_average(terms, from_last)
    threads = min(_MOST_AVERAGING_THREADS, thread_count())
    _write_inventory(average.applied_to(last), request, encoding, progress, threads)
    if average.with_nan:
        log.warning(
            "The average has NaN in %s. `zckpt stats` shows which source it is from.", some(sorted(average.with_nan))
        )
    return average


def _warn_of_steps_set_aside(sources: Sequence[Storage]) -> None:
    """A shell's `step_*` matches these too."""
    names = [os.path.basename(source.url) for source in sources]
    set_aside = [name for name in names if reason_set_aside(name)]
    if set_aside:
        log.warning(
            "The average includes steps that the run rolled back or found corrupt: %s. To leave them out, name the "
            "steps as step_????????.",
            some(set_aside),
        )


def _read_term(storage: Storage, request: Request) -> tuple[Contents, Encoding]:
    options = ReadOptions(
        trust_pickle=request.trust_pickle, spool_near=request.spool_near, converting=storage is request.source
    )
    contents = detect.read_foreign(storage, options)
    if contents is not None:
        return _chosen(contents, request), Encoding()
    source = Source.open(storage)
    if storage is request.source:
        native.warn_of_strays(source)
    contents = native.read(source, for_threads=True)
    return _chosen(contents, request), Encoding(source.manifest.compression, source.manifest.packed)


def _encoding(request: Request, default: Encoding) -> Encoding:
    """For a zckpt target: what the request asks for, and otherwise the default."""
    compression = request.compression or default.compression
    packed = default.packed if request.packed is None else request.packed
    return Encoding(None if compression == "none" else compression, packed)


def _chosen(contents: Contents, request: Request) -> Contents:
    if not request.subtree:
        return contents
    return dataclasses.replace(contents, state=subtree.select(contents.state, request.subtree))


def _write(contents: Contents, request: Request, encoding: Encoding, progress: Progress | None) -> None:
    inventory = take_apart(_chosen(contents, request), keeps_ranks=request.to == "zckpt")
    _write_inventory(inventory, request, encoding, progress)


def _write_inventory(
    inventory: Inventory, request: Request, encoding: Encoding, progress: Progress | None, threads: int | None = None
) -> None:
    _warn_of_placeholders(inventory)
    overflowed: set[str] = set()
    if request.dtype:
        inventory = cast(inventory, request.dtype, overflowed)

    stores_ties_once = request.to in _STORE_TIES_ONCE or request.drop_ties
    written = inventory.first_names() if stores_ties_once else inventory.tensors.values()
    total = sum(tensor.nbytes for tensor in written)
    if request.to != "zckpt" or not encoding.compression:
        request.destination.require_space(total)
    inventory = _metered(inventory, Meter(total, progress))
    if request.to == "zckpt":
        native.write(inventory, request.destination, encoding, request.overwrite, threads)
    else:
        detect.format_named(request.to).write(inventory, request)
    if request.dtype:
        warn_of_overflow(request.dtype, overflowed)


def _warn_of_placeholders(inventory: Inventory) -> None:
    """A `state_dict` that was taken under ZeRO-3 and saved in any format says nothing of DeepSpeed."""
    empty = [name for name, tensor in inventory.tensors.items() if tensor.shape == (0,) and name.endswith("weight")]
    if empty:
        log.warning(
            "These weights have no elements in the source: %s. DeepSpeed's ZeRO-3 and FSDP leave such placeholders "
            "in a model whose parameters were not gathered; the values are not in this checkpoint.",
            some(empty),
        )


def _metered(inventory: Inventory, meter: Meter) -> Inventory:
    """Every writer reads each tensor that it writes once, so the bytes read are the progress."""
    meter.add(0)
    return inventory.mapped(lambda _, tensor: dataclasses.replace(tensor, buffer=_MeteredBuffer(tensor.buffer, meter)))


class _MeteredBuffer(Buffer):
    def __init__(self, inner: Buffer, meter: Meter) -> None:
        self._inner = inner
        self._meter = meter

    def read(self, box: Box, out: Array) -> None:
        self._inner.read(box, out)
        self._meter.add(out.nbytes)
