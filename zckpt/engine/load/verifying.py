"""The phase of a load in which all that can fail does, short of an object's own load: the match, and the digests."""

from dataclasses import dataclass
from typing import NamedTuple

from zckpt.engine.load.match.findings import Findings, require_match
from zckpt.engine.load.match.matcher import Match
from zckpt.engine.load.selection import Selection
from zckpt.engine.load.sharing.division import divide
from zckpt.engine.ranks.team import Team
from zckpt.engine.saved.state import Reading, Verify
from zckpt.engine.state.adapter import Adapter
from zckpt.errors import StateMismatchError

_PHASE = "verify"


class Readings(NamedTuple):
    """What one rank reads: for the state's own tensors, and for the new ones."""

    in_place: Reading
    fresh: Reading

    @property
    def nbytes(self) -> int:
        """The stored bytes that both need."""
        return self.in_place.nbytes + self.fresh.nbytes


@dataclass(frozen=True)
class Verification:
    """One rank's part in the phase. It leaves the state as it is."""

    team: Team
    adapter: Adapter
    match: Match
    #: Those of all ranks.
    findings: Findings
    selection: Selection
    url: str

    def run_dry(self) -> Readings:
        """Check the match alone."""
        return self.team.each(_PHASE, self._plan)

    def run(self, verify: Verify, *, share_reads: bool) -> Readings:
        """Afterwards the new values are built, and the other reading only needs its `copy`, on all ranks at once."""
        own = self.team.prepare(_PHASE, self._plan)
        self.team.prepare(_PHASE, self.match.targets.shared_memory.require_agreement)
        readings = Readings(*divide(self.team, _PHASE, own, verify, share_reads))

        def check() -> None:
            readings.fresh.fill(verify)  # nobody sees the new tensors yet
            readings.in_place.check(verify)

        self.team.each(_PHASE, check)
        # Only after that vote has each block had its SHA-256 checked, on whichever rank.
        self.team.each(_PHASE, self._build_new_values)
        return readings

    def _plan(self) -> Readings:
        source, targets, strict = self.match.source, self.match.targets.in_place, self.selection.strict
        require_match(self.findings, self.url, strict=strict)
        idle = set(self.selection.include.texts) - set(self.findings.used_patterns)
        if idle and strict:
            raise StateMismatchError(f"include={sorted(idle)} matches nothing in the state. Check the spelling.")
        saved = source.manifest.tensors
        self.adapter.require_filled(
            target.tensor for target in targets if target.tensor.shape == saved[target.saved_name].shape
        )
        in_place = source.plan([(target.saved_name, target.pieces) for target in targets])
        return Readings(in_place, source.plan(self.match.fresh.wanted))

    def _build_new_values(self) -> None:
        with self.adapter.rng_preserved():
            self.match.fresh.build()
