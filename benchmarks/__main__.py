"""Run benchmarks, and print their tables as Markdown."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    background,
    export,
    hashing,
    incremental,
    local_tier,
    object_store,
    pretrained,
    release,
    resharding,
    save_load,
    scaling,
    simulation,
    trainer,
)
from benchmarks.chart import draw
from benchmarks.harness import Settings
from benchmarks.runs import combine

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        save_load.gpt2,
        release.release,
        hashing.sha256,
        resharding.reshard,
        resharding.columns,
        resharding.offline,
        background.pause,
        trainer.trainer,
        incremental.incremental,
        scaling.threads,
        save_load.small_tensors,
        save_load.large_tensor,
        save_load.replicated,
        pretrained.pretrained,
        export.export,
        object_store.minio,
        object_store.fetched,
        object_store.throttled,
        local_tier.local,
        scaling.growth,
        scaling.bandwidth,
        simulation.simulation,
    )
}


def main() -> None:
    listing = "\n".join(f"  {name:14} {benchmark.__doc__}" for name, benchmark in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--rounds", type=int, default=3, help="in each run")
    parser.add_argument("--runs", type=int, default=3, help="each in new processes; their median is printed")
    parser.add_argument("--folder", type=Path, default=Path("checkpoints"), help="on the disk to measure")
    parser.add_argument("--revision", default=Settings.revision, help="for release; by default, the last release")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {sorted(unknown)}; choose from {list(BENCHMARKS)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    reports: dict[str, list[str]] = {name: [] for name in arguments.names or BENCHMARKS}
    # The benchmarks take turns, so that a slow minute of the machine does not fall on all runs of one.
    for run in range(1, arguments.runs + 1):
        for name, own in reports.items():
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                own.append(BENCHMARKS[name](Settings(Path(folder).resolve(), arguments.rounds, arguments.revision)))
            print(f"{name}, run {run} of {arguments.runs}\n\n{own[-1]}\n", file=sys.stderr, flush=True)
    for name, own in reports.items():
        print(f"## {name}\n\n{BENCHMARKS[name].__doc__}\n\n{combine(own)}\n")
    if "gpt2" in reports:
        draw(combine(reports["gpt2"]), arguments.folder / "gpt2.svg")


if __name__ == "__main__":
    main()
