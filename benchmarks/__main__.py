"""Run benchmarks, and print their tables as Markdown."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    background,
    export,
    hashing,
    object_store,
    pretrained,
    release,
    resharding,
    save_load,
    scaling,
    simulation,
    trainer,
)
from benchmarks.harness import Settings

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
        scaling.threads,
        save_load.small_tensors,
        save_load.large_tensor,
        save_load.replicated,
        pretrained.pretrained,
        export.export,
        object_store.minio,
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
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("checkpoints"), help="on the disk to measure")
    parser.add_argument("--revision", default=Settings.revision, help="for release; by default, the last release")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {sorted(unknown)}; choose from {list(BENCHMARKS)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or BENCHMARKS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            result = BENCHMARKS[name](Settings(Path(folder).resolve(), arguments.rounds, arguments.revision))
        print(f"## {name}\n\n{BENCHMARKS[name].__doc__}\n\n{result}\n", flush=True)


if __name__ == "__main__":
    main()
