"""Gather what `zckpt info` is asked about, and put the sections of its output together."""

from collections.abc import Iterator

from zckpt.cli.info.data import info_data
from zckpt.cli.info.overview import overview_sections
from zckpt.cli.info.ownership_map import ownership_map
from zckpt.cli.info.subject import Resharding, Subject
from zckpt.cli.info.tensor import excerpt_table, tensor_sections
from zckpt.cli.names import select
from zckpt.cli.sources import open_any
from zckpt.cli.terminal import Result
from zckpt.cli.text import Line, Page, count, paragraph, size
from zckpt.engine.chunks.source import Source
from zckpt.engine.reader import claims
from zckpt.engine.tools.forecast import RankReads, forecast
from zckpt.errors import UsageError
from zckpt.plan.resplit import layouts_at


def run_info(path: str, pattern: str | None, world_size: int | None, everything: bool, *, trust_pickle: bool) -> Result:
    """Describe the tensors that `pattern` selects; without one, the whole checkpoint."""
    source = open_any(path, trust_pickle=trust_pickle)
    names = select(source, pattern)
    resharding = None
    if world_size is not None:
        if not isinstance(source, Source):
            raise UsageError(
                f"--world-size counts the chunks of a zckpt checkpoint, and {source.url} is none. Leave it out."
            )
        all_layouts = layouts_at(source.manifest, world_size)
        layouts = {name: all_layouts[name] for name in names}
        resharding = Resharding(layouts, forecast(source, layouts, world_size))
    subject = Subject(source, names, is_whole=pattern is None, everything=everything, resharding=resharding)
    if subject.only_tensor is not None and isinstance(source, Source):
        claims.check_before_listing_chunks(source, subject.only_tensor)
    return Result(lambda: info_data(subject), lambda page: _lines(subject, page))


def _lines(subject: Subject, page: Page) -> Iterator[Line]:
    if subject.only_tensor is None:
        sections = overview_sections(subject, page)
    else:
        sections = tensor_sections(subject, subject.only_tensor, page)
    if subject.resharding:
        sections += _resharding_sections(subject, subject.resharding, page)
    first, *others = filter(None, sections)
    yield from first
    for section in others:
        yield ""
        yield from section


def _resharding_sections(subject: Subject, resharding: Resharding, page: Page) -> list[list[Line]]:
    sections = [paragraph(_resharding_headline(resharding.ranks), page, "bold")]
    name = subject.only_tensor
    if name is not None:
        info = subject.source.manifest.tensors[name]
        sections.append(ownership_map(info, resharding.layouts[name], page, everything=subject.everything))

    def row(reads: RankReads) -> list[Line]:
        return [str(reads.rank), size(reads.owned_bytes), size(reads.read_bytes), f"{reads.chunks:,}"]

    header = ("rank", "owns", "reads", "chunks")
    sections.append(excerpt_table(header, resharding.ranks, row, "<>>>", page, everything=subject.everything))
    return sections


def _resharding_headline(ranks: list[RankReads]) -> str:
    owned = sum(rank.owned_bytes for rank in ranks)
    read = sum(rank.read_bytes for rank in ranks)
    ratio = f" ({read / owned:.2f}x)" if owned else ""
    text = f"On {count(len(ranks), 'rank')}, a load reads {size(read)} for the {size(owned)} that they own{ratio}."
    if len(ranks) > 9:  # then the table leaves ranks out
        text += f" No rank reads more than {size(max(rank.read_bytes for rank in ranks))}."
    if read > 2 * owned:
        text += " After `zckpt reshard --rechunk`, each would read little but its own."
    return text
