"""What the checks found, for people and for scripts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from zckpt.cli.terminal import Result
from zckpt.cli.text import Line, Page, count, paragraph, plain

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "not_run": "dim"}
_STATUS_WIDTH = 9
_NAME_WIDTH = 13


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. With a warning, zckpt works, but less well than it could."""

    status: Literal["ok", "warning", "failed", "not_run"]
    detail: str
    remedy: str | None = None


@dataclass
class Report:
    """The findings so far, by the checks' names, and what was learned on the way."""

    path: str
    world_size: int
    findings: dict[str, Finding] = field(default_factory=dict)
    machines: int | None = None
    speed: dict[str, float | str] | None = None

    def named(self, status: str) -> list[str]:
        """The checks that have this status."""
        return [name for name, finding in self.findings.items() if finding.status == status]

    def result(self) -> Result:
        """The exit status is 1 if a check failed."""
        return Result(self._data, self._lines, status=1 if self.named("failed") else 0)

    def _data(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "ok": not self.named("failed"),
            "world_size": self.world_size,
            "machines": self.machines,
            "checks": [{"name": name, **vars(finding)} for name, finding in self.findings.items()],
            "speed": self.speed,
        }

    def _lines(self, page: Page) -> Iterator[Line]:
        for name, finding in self.findings.items():
            yield from _finding_lines(name, finding, page)
        yield ""
        failed, warned = self.named("failed"), self.named("warning")
        where = f"{self.path} on {count(self.world_size, 'rank')}"
        if failed:
            yield from paragraph(f"Failed at {where}: {', '.join(failed)}.", page, "red")
        elif warned:
            yield from paragraph(f"OK: zckpt works at {where}, with {count(len(warned), 'warning')}.", page, "yellow")
        else:
            yield from paragraph(f"OK: zckpt works at {where}.", page, "green")


def _finding_lines(name: str, finding: Finding, page: Page) -> Iterator[Line]:
    indent = " " * (_STATUS_WIDTH + _NAME_WIDTH)
    first, *rest = paragraph(" ".join(finding.detail.split("\n")), page, first=indent, rest=indent)
    status = finding.status.replace("_", " ").ljust(_STATUS_WIDTH)
    yield [(status, _STYLES[finding.status]), name.ljust(_NAME_WIDTH), plain(first).removeprefix(indent)]
    yield from rest
    if finding.remedy:
        yield from paragraph(f"Remedy: {finding.remedy}", page, "bold", first=indent, rest=indent)
