"""The published figures are made by this code, so it must not favour a run."""

from benchmarks.runs import combine


def report(seconds, ratio, memory):
    return f"| | Load, s | x DCP | MiB |\n| --- | --- | --- | --- |\n| zckpt | {seconds} | {ratio} | {memory} |"


def test_each_figure_is_the_median_of_the_runs_and_a_ratio_has_their_range():
    runs = [
        report("0.50 (0.40-0.60)", "1.20", "1,100"),
        report("0.90 (0.10-1.00)", "0.70", "900"),
        report("0.60 (0.55-0.65)", "0.95", "1,300"),
    ]
    assert combine(runs).splitlines()[-1] == "| zckpt | 0.60 | 0.95 (0.70-1.20) | 1,100 |"
