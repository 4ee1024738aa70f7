"""The output of `zckpt info --json`."""

from dataclasses import asdict
from typing import Any

from zckpt.cli.info.state import class_labels
from zckpt.cli.info.subject import Subject
from zckpt.engine.reader.checkpoint import regions_of
from zckpt.format.layouts import Layout
from zckpt.format.manifest import Manifest
from zckpt.format.ranks import RankList
from zckpt.plan.ownership import most_replicas, split_axes

# These are null for a source in another format.
_ONLY_IN_ZCKPT = ("format_version", "id", "created", "software", "packed", "compression", "chunks", "writers")


def summary(manifest: Manifest) -> dict[str, Any]:
    """What `info` and `ls` both say of a checkpoint in JSON."""
    return {
        "format_version": manifest.format_version,
        "id": manifest.id,
        "created": manifest.created,
        "software": manifest.software,
        "world_size": manifest.world_size,
        "step": manifest.step,
        "metadata": manifest.metadata,
        "packed": manifest.packed,
        "compression": manifest.compression,
        "bytes": manifest.tensor_bytes(),
    }


def info_data(subject: Subject) -> dict[str, Any]:
    """The whole object. Its keys are public, and listed in docs/cli.md."""
    manifest = subject.source.manifest
    records = _tensor_records(subject)
    data = {"path": subject.source.url, "format": subject.source.format, **summary(manifest), "tensors": records}
    if subject.is_foreign:
        for record in (data, *records.values()):
            record.update({key: None for key in record if key in _ONLY_IN_ZCKPT})
    classes = class_labels(manifest.state)
    if classes:
        data["classes"] = classes
    if subject.resharding:
        ranks = subject.resharding.ranks
        data["reshard"] = {"world_size": len(ranks), "ranks": [asdict(rank) for rank in ranks]}
        if subject.only_tensor is not None:
            data["reshard"]["regions"] = _region_records(subject.resharding.layouts[subject.only_tensor])
    return data


def _tensor_records(subject: Subject) -> dict[str, dict[str, Any]]:
    manifest = subject.source.manifest
    first_names = {info.path: name for name, info in manifest.arrays().items()}
    # Thousands of tensors share a few layouts.
    splits = [{"split_axes": split_axes(layout), "replicas": most_replicas(layout)} for layout in manifest.layouts]
    records = {}
    for name in subject.names:
        info = manifest.tensors[name]
        first_name = first_names[info.path]
        record = {
            "dtype": info.dtype,
            "shape": info.shape,
            "bytes": info.nbytes,
            "chunks": info.chunks,
            **splits[info.layout],
            "tied_to": None if first_name == name else first_name,
        }
        if info.order:
            record["order"] = info.order
        if name in manifest.rank_copies:
            record["rank_copies"] = [held.tensor for held in manifest.rank_copies[name].held[1:]]
        if name == subject.only_tensor:
            record |= _details(manifest, name)
        records[name] = record
    return records


def _details(manifest: Manifest, name: str) -> dict[str, Any]:
    """What grows with the number of ranks, and so is given for one tensor only."""
    info = manifest.tensors[name]
    details: dict[str, Any] = {
        "regions": _region_records(manifest.layouts[info.layout]),
        "writers": list(RankList(manifest.writers[info.writers])),
    }
    if name in manifest.rank_copies:
        held = manifest.rank_copies[name].held
        details["held"] = [{"tensor": one.tensor, "ranks": list(RankList(one.ranks))} for one in held]
    return details


def _region_records(layout: Layout) -> list[dict[str, Any]]:
    return [vars(region) for region in regions_of(layout)]
