"""The commands and their flags. Each imports its work only when it runs, so that the others start quickly."""

import enum
from typing import Annotated

import typer
from typer import Argument, Option

from zckpt.cli.terminal import show
from zckpt.errors import UsageError
from zckpt.format.limits import MAX_RANKS
from zckpt.version import __version__

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    help=(
        "Inspect, verify, reshard and convert checkpoints. A path is a folder, or an s3://, gs:// or az:// URL. "
        "A source may also be an http(s):// or hf:// URL, or a zip of a checkpoint."
    ),
    epilog="Exit status: 0 success; 1 damage, a difference or a failed operation; 2 wrong usage.",
)


class Format(enum.StrEnum):
    """The choices of --to."""

    zckpt = "zckpt"
    safetensors = "safetensors"
    hf = "hf"
    dcp = "dcp"
    torch = "torch"
    npz = "npz"


class Compression(enum.StrEnum):
    """The choices of --compression."""

    none = "none"
    zstd = "zstd"
    lz4 = "lz4"


class Sort(enum.StrEnum):
    """The choices of --sort."""

    name_ = "name"  # an Enum's member has a `name` of its own
    change = "change"


class Best(enum.StrEnum):
    """The choices of --best."""

    min = "min"
    max = "max"


Checkpoint = Annotated[str, Argument(metavar="PATH", help="The checkpoint.")]
AnySource = Annotated[str, Argument(metavar="PATH", help="A checkpoint, in any format that convert reads.")]
Directory = Annotated[str, Argument(metavar="DIRECTORY", help="A run's directory.")]
Src = Annotated[str, Argument(metavar="SRC", help="What to read. It is left as it is.")]
Dst = Annotated[str, Argument(metavar="DST", help="Where to write.")]
Tensors = Annotated[str | None, Argument(metavar="[TENSOR]", help="A tensor, a subtree or a pattern.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, for scripts.")]
TrustPickle = Annotated[bool, Option("--trust-pickle", help="Read pickles without restriction. They can run any code.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is at DST, once the new one is whole.")]


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        typer.echo(f"zckpt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def info(
    path: AnySource,
    name: Tensors = None,
    world_size: Annotated[
        int | None, Option(metavar="M", min=1, max=MAX_RANKS, help="Show what each of M ranks would read.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Fold nothing, and leave nothing out.")] = False,
    trust_pickle: TrustPickle = False,
    as_json: Json = False,
) -> int:
    """Show a checkpoint's tensors, or who owns one of them."""
    from zckpt.cli.info import run_info

    return show(run_info(path, name, world_size, everything, trust_pickle=trust_pickle), as_json=as_json)


@app.command()
def ls(directory: Directory = ".", as_json: Json = False) -> int:
    """List the checkpoints of a run."""
    from zckpt.cli.runs import list_run

    return show(list_run(directory), as_json=as_json)


@app.command()
def verify(
    path: Checkpoint,
    quick: Annotated[bool, Option("--quick", help="Check the chunks' presence and sizes, not their bytes.")] = False,
    strict: Annotated[
        bool, Option("--strict", help="Also check every rule that the specification has for writers.")
    ] = False,
    as_json: Json = False,
) -> int:
    """Check every file of a checkpoint, and list every problem."""
    from zckpt.cli.checks.verify import run_verify

    return show(run_verify(path, quick, strict=strict), as_json=as_json)


@app.command()
def diff(
    a: Annotated[str, Argument(metavar="A", help="A checkpoint.")],
    b: Annotated[str, Argument(metavar="B", help="Another, of any format and world size.")],
    name: Tensors = None,
    sort: Annotated[
        Sort | None, Option(metavar="name|change", help="List tensors by name, or the largest relative change first.")
    ] = None,
    tolerance: Annotated[
        float | None, Option(metavar="X", help="Let a tensor pass if norm(B - A) / norm(A) is at most X.")
    ] = None,
    trust_pickle: TrustPickle = False,
    as_json: Json = False,
) -> int:
    """Compare the tensors and values of two checkpoints."""
    from zckpt.cli.checks.diff import run_diff

    result = run_diff(a, b, name, by_change=sort is Sort.change, tolerance=tolerance, trust_pickle=trust_pickle)
    return show(result, as_json=as_json)


@app.command()
def stats(
    path: AnySource,
    name: Tensors = None,
    trust_pickle: TrustPickle = False,
    as_json: Json = False,
) -> int:
    """Show each tensor's range, mean, deviation, norm, NaNs and infinities."""
    from zckpt.cli.checks.stats import run_stats

    return show(run_stats(path, name, trust_pickle=trust_pickle), as_json=as_json)


@app.command()
def reshard(
    src: Src,
    dst: Dst,
    world_size: Annotated[int, Option(metavar="M", min=1, max=MAX_RANKS, help="The new number of ranks.")],
    mesh: Annotated[str | None, Option(metavar="SIZES", help="The ranks as a mesh, such as 2,4.")] = None,
    axis: Annotated[
        str | None,
        Option(metavar="AXES", help="The axis to split. With --mesh, one for each dimension; 'none' replicates."),
    ] = None,
    rechunk: Annotated[bool, Option("--rechunk", help="Also rewrite the chunks to follow the new ranks.")] = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> int:
    """Write a checkpoint for another number of ranks."""
    from zckpt.cli import writes

    target = writes.parse_target(world_size, mesh, axis)
    return show(writes.run_reshard(src, dst, target, rechunk=rechunk, overwrite=overwrite), as_json=as_json)


@app.command()
def convert(
    src: Src,
    dst: Dst,
    to: Annotated[
        Format | None,
        Option(metavar="FORMAT", help="zckpt, safetensors, hf, dcp, torch or npz. By default DST's name tells."),
    ] = None,
    packed: Annotated[
        bool | None,
        Option("--packed/--plain", show_default=False, help="To zckpt: a few large files, or a file per chunk."),
    ] = None,
    subtree: Annotated[str | None, Option(metavar="NAME", help="Only this part, such as model.")] = None,
    dtype: Annotated[str | None, Option("--dtype", metavar="DTYPE", help="Cast floats, such as to bfloat16.")] = None,
    compression: Annotated[Compression | None, Option(metavar="CODEC", help="To zckpt: zstd, lz4 or none.")] = None,
    max_shard_size: Annotated[str | None, Option(metavar="SIZE", help="To hf: the largest file, such as 5GB.")] = None,
    config_from: Annotated[
        str | None, Option(metavar="FOLDER", help="To hf: copy this model's config and tokenizer.")
    ] = None,
    drop_ties: Annotated[bool, Option("--drop-ties", help="To hf: store tied weights once.")] = False,
    trust_pickle: TrustPickle = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> int:
    """Convert from or to safetensors, DCP, torch.save and npz."""
    from zckpt.cli import writes

    result = writes.run_convert(
        src,
        dst,
        to=to.value if to else None,
        packed=packed,
        subtree=subtree,
        dtype=dtype,
        compression=compression.value if compression else None,
        max_shard_size=max_shard_size,
        config_from=config_from,
        drop_ties=drop_ties,
        trust_pickle=trust_pickle,
        overwrite=overwrite,
    )
    return show(result, as_json=as_json)


@app.command()
def average(
    dst: Dst,
    src: Annotated[list[str], Argument(metavar="SRC", help="Two or more checkpoints of one model, in any format.")],
    subtree: Annotated[str | None, Option(metavar="NAME", help="Only this part, such as model.")] = None,
    from_last: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Take these tensors from the last SRC. May be repeated.")
    ] = None,
    trust_pickle: TrustPickle = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> int:
    """Average the weights of several checkpoints.

    Floating-point tensors are summed in wider precision. Optimizer state, counters and plain values come from the last
    SRC. DST's name tells its format, as in convert.
    """
    from zckpt.cli import writes

    result = writes.run_average(
        dst, src, subtree=subtree, from_last=from_last or [], trust_pickle=trust_pickle, overwrite=overwrite
    )
    return show(result, as_json=as_json)


@app.command()
def copy(
    src: Src,
    dst: Dst,
    overwrite: Overwrite = False,
    base: Annotated[
        str | None, Option(metavar="PATH", help="Share the files that this checkpoint beside DST has too.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Copy a checkpoint and verify it; resume if interrupted."""
    from zckpt.cli import writes

    return show(writes.run_copy(src, dst, overwrite=overwrite, base=base), as_json=as_json)


@app.command()
def gather(
    folders: Annotated[
        list[str], Argument(metavar="FOLDER", help="The local folders of the nodes, or copies of them.")
    ],
    dst: Dst,
    step: Annotated[int | None, Option(metavar="N", min=0, help="The step; by default the newest.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> int:
    """Make one ordinary checkpoint of the folders of a run's nodes."""
    from zckpt.cli.runs import gather_step

    return show(gather_step(folders, dst, step=step, overwrite=overwrite), as_json=as_json)


@app.command()
def prune(
    directory: Directory,
    keep: Annotated[int, Option(metavar="N", min=1, help="Keep the newest N.")],
    keep_every: Annotated[
        int | None, Option(metavar="STEPS", min=1, help="Also keep the steps that are multiples of this.")
    ] = None,
    keep_best: Annotated[
        str | None, Option(metavar="KEY", help="Also keep the best by this key of the metadata.")
    ] = None,
    best: Annotated[Best | None, Option(metavar="min|max", help="Which value is best; by default the least.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would go, and change nothing.")] = False,
    as_json: Json = False,
) -> int:
    """Remove a run's old checkpoints and abandoned attempts."""
    from zckpt.cli.runs import prune_run
    from zckpt.engine.run.steps.retention import Retention

    if best and keep_best is None:
        raise UsageError("--best needs --keep-best, which names the key of the metadata to go by.")
    retention = Retention(keep, keep_every, keep_best, (best or Best.min).value)
    return show(prune_run(directory, retention, dry_run), as_json=as_json)


@app.command()
def doctor(
    path: Annotated[str, Argument(metavar="PATH", help="Where checkpoints are to go. What is there is left as it is.")],
    timeout: Annotated[int, Option(metavar="SECONDS", min=1, max=86_400, help="How long one step may take.")] = 25,
    megabytes: Annotated[int, Option(metavar="N", min=4, help="The most that a rank saves to measure speed.")] = 256,
    as_json: Json = False,
) -> int:
    """Check that zckpt works here; alone, or under torchrun or srun."""
    from zckpt.cli.doctor import run_doctor

    return run_doctor(path, seconds=timeout, megabytes=megabytes, as_json=as_json)
