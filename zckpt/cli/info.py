"""`zckpt info`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from zckpt.cli.names import select
from zckpt.cli.ownership_map import ownership_map
from zckpt.cli.terminal import Result
from zckpt.cli.text import Line, Page, count, ends, fields, numbers, paragraph, size, table, typed
from zckpt.cli.tree import tensor_lines
from zckpt.cli.values import assignments, cut, full_text, plain_values
from zckpt.engine.chunks.source import Source
from zckpt.engine.tools.forecast import RankReads, forecast
from zckpt.format.layouts import Layout
from zckpt.format.manifest import Manifest
from zckpt.format.ranks import RankList
from zckpt.plan.boxes import Box, shape_of, volume
from zckpt.plan.ownership import most_replicas, owned_boxes, split_axes
from zckpt.plan.resplit import layouts_at
from zckpt.storage import locate


def describe(path: str, name: str | None, world_size: int | None, everything: bool) -> Result:
    view = _View(Source.open(locate(path)), name, world_size, everything)
    return Result(view.data, view.lines)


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


def _slices(box: Box, shape: Sequence[int]) -> str:
    parts = (
        ":" if edges == (0, length) else f"{edges[0]}:{edges[1]}" for edges, length in zip(box, shape, strict=True)
    )
    return f"[{', '.join(parts)}]"


class _View:
    def __init__(self, source: Source, name: str | None, world_size: int | None, everything: bool) -> None:
        self._source, self._manifest, self._everything = source, source.manifest, everything
        self._names = select(source, name)
        self._is_whole = name is None
        self._is_one = name is not None and len(self._names) == 1
        self._layouts: dict[str, Layout] = {}
        self._reads: list[RankReads] = []
        if world_size is not None:
            layouts = layouts_at(self._manifest, world_size)
            self._layouts = {name: layouts[name] for name in self._names}
            self._reads = forecast(source, self._layouts, world_size)

    def data(self) -> dict[str, Any]:
        manifest = self._manifest
        first_names = {info.path: name for name, info in manifest.arrays().items()}
        shares = [(split_axes(layout), most_replicas(layout)) for layout in manifest.layouts]
        tensors: dict[str, dict[str, Any]] = {}
        for name in self._names:
            info = manifest.tensors[name]
            tensors[name] = {
                "dtype": info.dtype,
                "shape": info.shape,
                "bytes": info.nbytes,
                "chunks": info.chunks,
                "split_axes": shares[info.layout][0],
                "replicas": shares[info.layout][1],
                "tied_to": None if first_names[info.path] == name else first_names[info.path],
            }
            if self._is_one:
                tensors[name]["regions"] = _regions(manifest.layouts[info.layout])
                tensors[name]["writers"] = list(RankList(manifest.writers[info.writers]))
        data = {"path": self._source.storage.url, **summary(manifest), "tensors": tensors}
        if self._reads:
            data["reshard"] = {"world_size": len(self._reads), "ranks": [asdict(rank) for rank in self._reads]}
            if self._is_one:
                data["reshard"]["regions"] = _regions(self._layouts[self._names[0]])
        return data

    def lines(self, page: Page) -> Iterator[Line]:
        if self._is_one:
            sections = self._tensor(self._names[0], page)
        else:
            tree = tensor_lines(self._manifest, self._names, page, everything=self._everything)
            sections = [self._summary(page), tree, self._values(page) if self._is_whole else []]
        for at, section in enumerate(filter(None, [*sections, *self._resharding(page)])):
            yield from ["", *section] if at else section

    def _summary(self, page: Page) -> list[Line]:
        manifest = self._manifest
        arrays = {manifest.tensors[name].path: manifest.tensors[name] for name in self._names}.values()
        tied = len(self._names) - len(arrays)
        contents = (
            f"{len(self._names):,}{f' ({tied:,} tied)' if tied else ''}"
            f"{'' if self._is_whole else f' of {len(manifest.tensors):,}'}: "
            f"{count(sum(math.prod(info.shape) for info in arrays), 'element')}, "
            f"{size(sum(info.nbytes for info in arrays))}"
        )
        storage = (
            f"{count(sum(math.prod(info.grid) for info in arrays), 'chunk')}, "
            f"{'packed' if manifest.packed else 'a file each'}, {manifest.compression or 'uncompressed'}"
        )
        metadata = assignments(manifest.metadata, manifest)
        if not self._everything:
            more = [f"and {len(metadata) - 8:,} more"] if len(metadata) > 8 else []
            metadata = [cut(one, 66, page) for one in metadata[:8]] + more
        pairs = [
            ("step", "none" if manifest.step is None else str(manifest.step)),
            ("world size", str(manifest.world_size)),
            ("tensors", contents),
            ("storage", storage),
            ("created", f"{manifest.created} by {manifest.software}, format {manifest.format_version}"),
            *(("" if at else "metadata", one) for at, one in enumerate(metadata)),
        ]
        return [(self._source.storage.url, "bold"), *fields(pairs, page)]

    def _values(self, page: Page) -> list[Line]:
        found = list(plain_values(self._manifest.state))
        shown = found if self._everything or len(found) <= 12 else found[:11]
        room = (page.width or 100) - 2 - min(30, max((len(name) for name, _ in shown), default=0))
        texts = [(name, full_text(node, self._manifest)) for name, node in shown]
        rows = [[name, text if self._everything else cut(text, room, page)] for name, text in texts]
        if len(shown) < len(found):
            rows.append([f"{page.ellipsis} {len(found) - len(shown):,} more", ""])
        return table(("value", ""), rows, "<<", replace(page, width=None) if self._everything else page)

    def _tensor(self, name: str, page: Page) -> list[list[Line]]:
        manifest = self._manifest
        info = manifest.tensors[name]
        layout = manifest.layouts[info.layout]
        regions = list(owned_boxes(layout))
        owners = {rank for _, ranks in regions for rank in ranks}
        twins = [other for other, same in manifest.tensors.items() if same.path == info.path and other != name]
        pairs = [
            ("type", f"{typed(info.dtype, info.shape)}, {size(info.nbytes)}"),
            ("chunks", f"{math.prod(info.grid):,} of {list(info.chunks)}, {size(info.chunk_bytes)} each"),
            ("owners", f"{len(owners):,} of {count(manifest.world_size, 'rank')}, in {count(len(regions), 'region')}"),
            ("writers", numbers(RankList(manifest.writers[info.writers]), page, 60) or "none"),
            *([("tied to", ", ".join(twins))] if twins else []),
            *([] if manifest.packed else [("array", manifest.key(info.path))]),
        ]
        rows: list[list[Line]] = [
            [numbers(one[1], page, 30), _slices(one[0], info.shape), size(volume(one[0]) * info.itemsize)]
            if one
            else [page.ellipsis, "", ""]
            for one in (regions if self._everything else ends(regions, 6, 2))
        ]
        return [
            [(name, "bold"), *fields(pairs, page)],
            ownership_map(info, layout, page, everything=self._everything),
            table(("ranks", "region", "size"), rows, "<<>", page),
        ]

    def _resharding(self, page: Page) -> list[list[Line]]:
        if not (reads := self._reads):
            return []
        owned, read = sum(one.owned_bytes for one in reads), sum(one.read_bytes for one in reads)
        head = f"On {count(len(reads), 'rank')}, a load reads {size(read)} for the {size(owned)} that they own"
        head += f" ({read / owned:.2f}x)." if owned else "."
        busiest = max(reads, key=lambda one: one.read_bytes)
        if len(reads) > 9:
            head += f" No rank reads more than {size(busiest.read_bytes)}."
        if read > 2 * owned:
            head += " After `zckpt reshard --rechunk`, each would read little but its own."
        picture = []
        if self._is_one:
            name = self._names[0]
            picture = ownership_map(
                self._manifest.tensors[name], self._layouts[name], page, everything=self._everything
            )
        rows: list[list[Line]] = [
            [str(one.rank), size(one.owned_bytes), size(one.read_bytes), f"{one.chunks:,}"]
            if one
            else [page.ellipsis, "", "", ""]
            for one in (reads if self._everything else ends(reads, 6, 2))
        ]
        return [paragraph(head, page, "bold"), picture, table(("rank", "owns", "reads", "chunks"), rows, "<>>>", page)]


def _regions(layout: Layout) -> list[dict[str, Any]]:
    return [
        {"offset": [start for start, _ in box], "shape": shape_of(box), "ranks": ranks}
        for box, ranks in owned_boxes(layout)
    ]
