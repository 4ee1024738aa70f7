"""The export of a model that lies on several ranks, as a Hugging Face folder. No rank ever holds a whole tensor.

1. **Describe.** The ranks compare their arguments and their lists of tensors.
2. **Plan.** Rank 0 works out who holds which region (`catalog.py`). Replicas that nobody declared equal are compared.
3. **Begin.** Rank 0 makes a hidden draft with the small files, and the weights' files at their full size but empty.
4. **Join.** Every rank makes sure that it sees the draft.
5. **Write.** Every rank writes its segments of each file (`segments.py`, `writing.py`), and syncs them.
6. **Commit.** Rank 0 checks that it sees what the others wrote, and renames the draft into place.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zckpt.convert.files import outputs
from zckpt.convert.formats.hf_export import catalog, segments
from zckpt.convert.formats.hf_export.catalog import Catalog, Holdings, Region, Spec
from zckpt.convert.formats.hf_export.segments import Entry
from zckpt.convert.formats.hf_export.writing import Sample, Writer
from zckpt.convert.formats.hf_folder import KIND, companions
from zckpt.convert.formats.hf_folder import writer as hf_writer
from zckpt.convert.formats.safetensors_file import writer as safetensors_writer
from zckpt.engine.ranks.failures import require_same
from zckpt.engine.ranks.team import Team, always
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.save import replicas
from zckpt.engine.save.merge import REMEDY
from zckpt.engine.state.buffers import HostBuffer
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import CheckpointError, ReplicaMismatchError, UsageError
from zckpt.plan.boxes import whole
from zckpt.storage import Path, locate
from zckpt.storage.descriptors import Descriptor

_METADATA = {"format": "pt"}
_IN_HUB_CACHE = re.compile(r"/models--[^/]+/snapshots/")


@dataclass(frozen=True, kw_only=True)
class Export:
    """What one rank has to export."""

    folder: Path
    #: By their names in the files.
    tensors: Mapping[str, Tensor]
    max_shard_size: int
    #: What an index says beside the total size.
    summary: Mapping[str, object]
    #: Called on rank 0, to write files such as the configuration into a folder. They appear with the weights.
    write_companions: Callable[[str], None]


class _File(NamedTuple):
    """A file of weights. Its header is its first entry: a tensor of bytes that every rank holds."""

    header: Tensor
    entries: list[Entry]


def export(team: Team, describe: Callable[[], Export]) -> None:
    """Write a folder, in place of any weights there. `describe` is called inside a vote, so its error is everyone's."""
    job = team.prepare("describe", describe)
    team.vote("describe", lambda: _arguments(job), _require_same_arguments, ballot=tuple[bytes, int])
    team.pool("describe", lambda: [catalog.specs_of(job.tensors)], catalog.require_same_specs, message=list[Spec])
    layouts = team.vote(
        "plan",
        lambda: catalog.holdings_of(job.tensors),
        lambda by_rank: catalog.make_catalog(job.tensors, by_rank),
        ballot=Holdings,
        decision=Catalog,
        keep_waiting=always,
    )
    if layouts.to_compare:
        team.pool(
            "compare",
            lambda: [replicas.digest_pieces(job.tensors, layouts.to_compare)],
            _require_equal,
            message=list[replicas.PieceDigest],
        )
    files = team.each("plan", lambda: _lay_out(job, layouts, team.size))
    draft = _Draft(job, files)
    with team.closing(draft.close):
        folder = os.fsdecode(team.lead("begin", draft.begin, decision=bytes))
        team.each("join", lambda: _join(folder, team.rank))
        team.vote(
            "write",
            lambda: _write(team, job, files, folder),
            lambda samples: _require_arrival(folder, samples),
            ballot=list[Sample],
            keep_waiting=always,
        )
        team.lead("commit", draft.commit)


def _arguments(job: Export) -> tuple[bytes, int]:
    storage = locate(job.folder)
    if storage.remote:
        raise UsageError(f"{storage.url} is a URL. Export to a disk that all ranks share, and upload the folder.")
    if _IN_HUB_CACHE.search(storage.url):
        raise UsageError(
            f"{storage.url} is in the cache of the Hugging Face hub, where the export would pass for the published "
            "model. Choose another folder."
        )
    return os.fsencode(storage.url), job.max_shard_size


def _require_same_arguments(by_rank: list[tuple[bytes, int]]) -> None:
    require_same("the folder", [os.fsdecode(folder) for folder, _ in by_rank])
    require_same("max_shard_size", [size for _, size in by_rank])


def _require_equal(digests: list[Pooled[list[replicas.PieceDigest]]]) -> None:
    try:
        replicas.require_equal(digests)
    except ReplicaMismatchError as error:
        remedy = "Give all ranks the same weights, or pass a group of the ranks that hold one model."
        raise ReplicaMismatchError(str(error).replace(REMEDY, remedy)) from None


def _lay_out(job: Export, layouts: Catalog, world_size: int) -> dict[str, _File]:
    """The files, by name. Each lists its tensors by name, as the safetensors library does."""
    specs = {spec.name: spec for spec in catalog.specs_of(job.tensors)}
    regions = {name: layouts.layouts[choice] for name, choice in zip(specs, layouts.choices, strict=True)}
    files = {}
    for file_name, members in hf_writer.split(specs, job.max_shard_size).items():
        text, offsets = safetensors_writer.make_header(dict(sorted(members.items())), _METADATA)
        spec = Spec(f"the header of {file_name}", "uint8", (len(text),))
        entries = [Entry(spec, 0, [Region(whole(spec.shape), tuple(range(world_size)))])]
        entries += [Entry(specs[name], len(text) + offset, regions[name]) for name, offset in offsets.items()]
        header = Tensor.whole(spec.dtype, spec.shape, HostBuffer(np.frombuffer(text, np.uint8)))
        files[file_name] = _File(header, entries)
    return files


class _Draft:
    """Rank 0's hold on the unfinished folder."""

    def __init__(self, job: Export, files: Mapping[str, _File]) -> None:
        self._job = job
        self._files = files
        self._draft: outputs.FolderDraft | None = None

    def begin(self) -> bytes:
        """Make all files, and return the folder that they lie in."""
        destination = locate(self._job.folder)
        sizes = {name: sum(entry.spec.nbytes for entry in file.entries) for name, file in self._files.items()}
        self._draft = outputs.FolderDraft(destination.url, KIND, overwrite=True, prefers_in_place=True)
        destination.require_space(sum(sizes.values()))
        companions.warn_of_adapter(destination.url)
        folder = self._draft.path
        self._job.write_companions(folder)
        outputs.sync_files(folder)
        shards = {name: {one.spec.name: one.spec for one in file.entries[1:]} for name, file in self._files.items()}
        hf_writer.write_index(folder, shards, self._job.summary)
        for name, size in sizes.items():
            with outputs.durable_file(f"{folder}/{name}") as file:
                file.truncate(size)
        return os.fsencode(folder)

    def commit(self) -> None:
        assert self._draft is not None
        self._draft.commit()

    def close(self) -> None:
        if self._draft is not None:
            self._draft.close()


def _join(folder: str, rank: int) -> None:
    try:
        outputs.wait_for_draft(folder)
    except FileNotFoundError:
        raise CheckpointError(
            f"Rank {rank} does not see {folder}, which rank 0 has just made. Export to storage that all ranks share."
        ) from None


def _write(team: Team, job: Export, files: Mapping[str, _File], folder: str) -> list[Sample]:
    headers = {file.entries[0].spec.name: file.header for file in files.values()}
    writer = Writer(team.communicator, {**job.tensors, **headers})
    written: Counter[int] = Counter()
    for name, file in files.items():
        writer.write_file(f"{folder}/{name}", segments.segments(file.entries, written))
    return writer.finish()


def _require_arrival(folder: str, samples_by_rank: Sequence[Sequence[Sample]]) -> None:
    """A mounted bucket uploads each machine's own copy of a file, so that the last one wins."""
    for rank, samples in enumerate(samples_by_rank):
        for sample in samples:
            with Descriptor.open(f"{folder}/{sample.file}", os.O_RDONLY) as file:
                found = os.pread(file.fd, len(sample.data), sample.offset)
            if found != sample.data:
                raise CheckpointError(
                    f"Rank 0 does not see what rank {rank} wrote into {sample.file}. Export to a file system on which "
                    "several machines can write into one file, which a mounted bucket is not."
                )
