"""The chart of the GPT-2 benchmark."""

from pathlib import Path

from benchmarks.harness import Samples


def draw(samples: Samples, file: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "zckpt", "font.size": 9})
    names = list(dict.fromkeys(key.partition("/")[0] for key in samples.rounds))
    titles = {"save": "Durable save", "cold": "Load, cold cache", "warm": "Load, warm cache"}
    figure, panels = pyplot.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
    for panel, (operation, title) in zip(panels, titles.items(), strict=True):
        for row, name in enumerate(names):
            if (key := f"{name}/{operation}") in samples.rounds:
                seconds = [sample.seconds for sample in samples.rounds[key]]
                color = "#1f6fb2" if name.startswith("zckpt") else "#d9822b" if name == "DCP" else "#b0b6bd"
                panel.barh(row, samples.median(key), color=color)
                panel.plot([min(seconds), max(seconds)], [row, row], color="#333333", linewidth=0.8)
                panel.text(max(seconds), row, f" {samples.median(key):.2f}", va="center")
        panel.set(title=title, xlabel="seconds (median and range)", yticks=range(len(names)), yticklabels=names)
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(file, metadata={"Date": None, "Creator": None})
