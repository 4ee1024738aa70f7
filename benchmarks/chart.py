"""The chart of the GPT-2 benchmark, drawn from its table so that the two agree."""

import itertools
import re
from pathlib import Path

from benchmarks.runs import cells_of

#: Each panel's title, and the column with its ratios.
PANELS = {"Durable save": 2, "Load, cold cache": 4, "Load, warm cache": 6}


def draw(report: str, file: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "zckpt", "font.size": 9})
    _head, _rule, *rows = map(cells_of, itertools.takewhile(bool, report.splitlines()))
    names = [row[0] for row in rows]
    figure, panels = pyplot.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
    for panel, (title, column) in zip(panels, PANELS.items(), strict=True):
        for position, row in enumerate(rows):
            ratios = [float(number) for number in re.findall(r"[\d.]+", row[column])]  # the median, then its range
            if ratios:
                panel.barh(position, ratios[0], color=_color(row[0]))
                panel.plot([min(ratios), max(ratios)], [position, position], color="#333333", linewidth=0.8)
                panel.text(max(ratios), position, f" {ratios[0]:.2f}", va="center")
        panel.set(title=title, xlabel="x DCP's time (median and range)", yticks=range(len(names)), yticklabels=names)
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def _color(name: str) -> str:
    if name.startswith("zckpt"):
        return "#1f6fb2"
    return "#d9822b" if name == "DCP" else "#b0b6bd"
