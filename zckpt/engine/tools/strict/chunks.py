"""The rules for the entries of chunks, and for their bytes."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from zckpt.engine.chunks.fetch import inflate, read_stored, whole_chunk
from zckpt.engine.chunks.source import Source
from zckpt.engine.state.buffers import COMPRESSION_MEMORY
from zckpt.engine.tools.strict.rules import Rule, Violation
from zckpt.format.compression import HEADER, header_fault
from zckpt.format.index import Entry
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import part_key
from zckpt.threads import run_all


def check(source: Source) -> Iterator[Violation]:
    """The rules `own-entries`, `padding` and `blosc-header`. Only the chunks that have padding are read once more."""
    manifest = source.manifest
    arrays = manifest.arrays()
    yield from _check_entries(source, arrays)
    chunks = [(name, entry) for name in arrays for _, entry in source.entries(name)]
    threads = source.threads
    if manifest.compression and chunks:
        per_thread = 2 * max(arrays[name].chunk_bytes for name, _ in chunks)  # a frame and its chunk
        threads = max(1, min(threads, COMPRESSION_MEMORY // per_thread))
    for violations in run_all(lambda chunk: list(_check_chunk(source, *chunk)), chunks, threads):
        yield from violations


def _check_entries(source: Source, arrays: dict[str, TensorInfo]) -> Iterator[Violation]:
    name_by_path = {info.path: name for name, info in arrays.items()}
    for part in source.manifest.parts:
        file = part_key(part.rank)
        for path in source.part(part.rank, "the index").arrays:
            if path not in name_by_path:
                yield Violation(Rule.OWN_ENTRIES, f"{file} lists {path!r:.200}, which is no tensor's path. Drop it.")
                continue
            name = name_by_path[path]
            for index in source.listed(part.rank, name):
                writer = source.writer(arrays[name], index)
                if writer != part.rank:
                    yield Violation(
                        Rule.OWN_ENTRIES,
                        f"{file} lists chunk {list(index)} of {name!r}, whose writer is rank {writer}. Drop it.",
                    )


def _check_chunk(source: Source, name: str, entry: Entry) -> Iterator[Violation]:
    manifest = source.manifest
    info = manifest.tensors[name]
    chunk = f"Chunk {list(entry.chunk)} of {name!r}, in {entry.file},"
    if manifest.compression:
        fault = header_fault(_read_header(source, name, entry), manifest.compression, info.itemsize)
        if fault:
            yield Violation(Rule.BLOSC_HEADER, f"{chunk} {fault}. Compress it as the manifest says.")
    if _has_nonzero_padding(source, name, entry):
        yield Violation(Rule.PADDING, f"{chunk} has bytes other than zero outside the tensor. Pad it with zeros.")


def _read_header(source: Source, name: str, entry: Entry) -> bytes:
    header = bytearray(HEADER.size)
    ranges = [(entry.offset, entry.offset + HEADER.size)]
    with source.reading(entry.file, name) as key, source.storage.open(key, ranges) as read_into:
        read_into(entry.offset, memoryview(header))
    return bytes(header)


def _has_nonzero_padding(source: Source, name: str, entry: Entry) -> bool:
    overhangs = list(_overhangs(source.manifest.tensors[name], entry))
    if not overhangs:
        return False
    for read in whole_chunk(source, name, entry):
        data = read_stored(source, read, ("xxh3",))
        if source.manifest.compression:
            data = memoryview(inflate(source, read, data))
        window = np.frombuffer(data, np.uint8)
        if any(_has_nonzero_tail(window, read.start, period, used) for period, used in overhangs):
            return True
    return False


def _overhangs(info: TensorInfo, entry: Entry) -> Iterator[tuple[int, int]]:
    """(period, used) for each axis that overhangs: of every `period` bytes, all but the first `used` are padding."""
    stride = info.itemsize
    for size, edge, at in reversed(list(zip(info.shape, info.chunks, entry.chunk, strict=True))):
        inside = size - at * edge
        if inside < edge:
            yield edge * stride, inside * stride
        stride *= edge


def _has_nonzero_tail(window: NDArray[np.uint8], start: int, period: int, used: int) -> bool:
    """The window holds a chunk's bytes from `start` on: the end of a period, whole ones, and the start of another."""
    first = window[: -start % period]
    rest = window[len(first) :]
    whole_bytes = len(rest) // period * period
    tails = [
        first[max(0, used - start % period) :],
        rest[:whole_bytes].reshape(-1, period)[:, used:],
        rest[whole_bytes + used :],
    ]
    return any(tail.any() for tail in tails)
