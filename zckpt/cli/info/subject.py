"""What `zckpt info` was asked about."""

from dataclasses import dataclass

from zckpt.engine.saved.state import SavedState
from zckpt.engine.tools.forecast import RankReads
from zckpt.format.layouts import Layout


@dataclass(frozen=True)
class Resharding:
    """The selected tensors on the ranks of --world-size."""

    layouts: dict[str, Layout]
    ranks: list[RankReads]


@dataclass(frozen=True)
class Subject:
    """A checkpoint, the tensors that the command line selects in it, and what its flags add."""

    source: SavedState
    #: The selected tensors, in the order in which to list them.
    names: list[str]
    #: Whether there was no TENSOR argument.
    is_whole: bool
    #: --all
    everything: bool
    resharding: Resharding | None

    @property
    def is_foreign(self) -> bool:
        """Whether it is in another format, and so has no chunks or writers to tell of."""
        return self.source.format != "zckpt"

    @property
    def only_tensor(self) -> str | None:
        """The tensor to show in detail, if the TENSOR argument selects just one."""
        if self.is_whole or len(self.names) != 1:
            return None
        return self.names[0]
