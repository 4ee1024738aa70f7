"""The public functions: the engine, joined with torch in a process that has imported it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal

from zckpt.convert.files.sources import locate_checkpoint, locate_run
from zckpt.convert.sources import AnySource, open_source
from zckpt.engine.chunks.source import Source
from zckpt.engine.derive.tree import Derive
from zckpt.engine.load.protocol import Load, LoadRequest
from zckpt.engine.load.renaming import Rename
from zckpt.engine.load.selection import Globs
from zckpt.engine.ranks.team import Team
from zckpt.engine.reader.checkpoint import Checkpoint
from zckpt.engine.results import LoadReport, SaveResult
from zckpt.engine.run.manager import Manager
from zckpt.engine.run.opening import open_step
from zckpt.engine.save import background
from zckpt.engine.save.protocol import SaveRequest
from zckpt.engine.tools import rewrite
from zckpt.engine.tools import verify as audit
from zckpt.engine.tools.verify import VerifyReport
from zckpt.plan.resplit import Target
from zckpt.runtime import current_runtime
from zckpt.storage import Path, StorageOptions, locate


def save(
    path: Path,
    state: dict[Any, Any],
    *,
    step: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    compression: Literal["zstd", "lz4"] | None = None,
    packed: bool = False,
    overwrite: bool = False,
    group: Any = None,
    replicas: Literal["compare", "lowest"] = "compare",
    timeout: float | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
    include: Globs | None = None,
    exclude: Globs | None = None,
) -> SaveResult:
    """Write `state` as a checkpoint, and return once it is durable. Every rank of `group` must call this.

    Args:
        path: A folder that does not exist yet, or an s3://, gs:// or az:// URL.
        state: A nested dict of modules, optimizers, objects with `state_dict`, tensors, arrays and plain values.
            A lazy array from `open` is copied a few megabytes at a time.
        step: Recorded in the manifest.
        metadata: Plain values to record; rank 0's are the ones kept.
        compression: Compress each chunk with Blosc.
        packed: Write a few large files per rank instead of a file per chunk.
        overwrite: Replace a checkpoint at `path`, atomically.
        group: The process group; by default all ranks, or this process alone if torch.distributed is not running.
        replicas: Where several ranks hold one name, "compare" requires them to agree; "lowest" takes the lowest rank's.
        timeout: Seconds to wait for other ranks in each phase; by default the group's own timeout.
        storage_options: Keyword arguments for obstore, such as `endpoint` and `region`.
        base: An earlier checkpoint. Its files that would come out the same are checked and hard-linked, or copied
            inside the object store. The new checkpoint does not need it, but damage to a linked file hits both.
        include: Save only the names that match these patterns. Each must match something.
        exclude: Leave out the names that match these patterns. With a parameter goes its optimizer state.

    Raises:
        CheckpointExistsError: The path is taken, and `overwrite` is false.
        ReplicaMismatchError: Ranks hold different values under one name.
        StateMismatchError: The ranks' pieces of a tensor do not fit together.
        CheckpointError: A value is unsupported, an argument is wrong, storage failed, or a rank was lost.

    Example:
        >>> zckpt.save("run/step_100", {"model": model, "optim": optim, "step": 100})
    """
    runtime = current_runtime()
    request = SaveRequest(
        path=path,
        state=state,
        step=step,
        metadata=metadata,
        compression=compression,
        packed=packed,
        overwrite=overwrite,
        replicas=replicas,
        storage_options=storage_options,
        base=base,
        include=include,
        exclude=exclude,
    )
    return background.save(runtime, runtime.communicator(group, timeout), request)


def async_save(
    path: Path,
    state: dict[Any, Any],
    *,
    step: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    compression: Literal["zstd", "lz4"] | None = None,
    packed: bool = False,
    overwrite: bool = False,
    group: Any = None,
    replicas: Literal["compare", "lowest"] = "compare",
    timeout: float | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
    include: Globs | None = None,
    exclude: Globs | None = None,
) -> Future[SaveResult]:
    """Like `save`, but return as soon as the state has been copied and may change again.

    One save runs at a time: this waits for the one before. An error that nobody takes from the future is raised by
    the next `save` or `async_save`, or ends the process with status 1.

    Raises:
        CheckpointError: As `save`, for what is found before the state is copied. Later errors go into the future.

    Example:
        >>> future = zckpt.async_save("run/step_100", state)
        >>> train_step()
        >>> future.result()
    """
    runtime = current_runtime()
    request = SaveRequest(
        path=path,
        state=state,
        step=step,
        metadata=metadata,
        compression=compression,
        packed=packed,
        overwrite=overwrite,
        replicas=replicas,
        storage_options=storage_options,
        base=base,
        include=include,
        exclude=exclude,
    )
    return background.async_save(runtime, runtime.communicator(group, timeout), request)


def load(
    path: Path,
    state: dict[Any, Any],
    *,
    reshard: bool = False,
    verify: Literal["full", "fast"] = "full",
    strict: bool = True,
    group: Any = None,
    include: Globs | None = None,
    exclude: Globs | None = None,
    rename: Rename | None = None,
    cast: Globs | bool = False,
    pad: Globs | bool = False,
    dry_run: bool = False,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
    trust_pickle: bool = False,
    derive: Derive | None = None,
    device: Any = None,
    share_reads: bool | None = None,
) -> LoadReport:
    """Load a checkpoint into `state`, in place. Every rank of `group` must call this.

    After any error but `PartialLoadError`, the state is as it was on every rank.

    Args:
        path: The checkpoint's folder, zip or URL, which may also be http(s):// or hf://. It may be in any format that
            `convert` reads, and each rank reads only its own ranges. A flat dict of tensors goes into the state's only
            module.
        state: As for `save`. Tensors and objects are filled; plain values are replaced in their dict.
        reshard: Allow another world size than the checkpoint's.
        verify: "full" checks each block's SHA-256, on one of the ranks that need it, before the state is touched;
            "fast" checks XXH3 as blocks land.
        strict: Refuse a state that does not match. Otherwise load what does, and report the rest.
        group: As for `save`.
        include: Load only the names that match these patterns.
        exclude: Leave the names that match these patterns as they are.
        rename: Maps saved names, or whole components of them, to the state's.
        cast: Convert to the state's dtype: True, or patterns.
        pad: Where shapes differ, load the overlap and leave the rest: True, or patterns.
        dry_run: Check and report, without reading tensors or changing anything.
        timeout: As for `save`.
        storage_options: As for `save`.
        trust_pickle: Read another format's pickles without restriction, which runs any code that they name.
        derive: A function that gets a dict of the saved tensors, unread, and changes it or returns another. It may
            slice, transpose, concatenate and stack them. An optimizer's moments follow. It runs before `rename`.
        device: Give the state's meta tensors memory there. The load must fill each of them entirely.
        share_reads: Let one of the ranks that need a block fetch it for all of them. By default, on object stores and
            over HTTP.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`.
        CorruptCheckpointError: A file is missing or damaged.
        UnsupportedVersionError: The checkpoint needs a newer zckpt.
        WorldSizeMismatchError: It was saved on another number of ranks, and `reshard` or a PerRank forbids that.
        StateMismatchError: The state does not fit it. The message lists every difference.
        PartialLoadError: The load failed after it began to change the state.
        CheckpointError: A target is unsupported, an argument is wrong, storage failed, or a rank was lost.

    Example:
        >>> state = {"model": model, "optim": optim, "step": 0}
        >>> report = zckpt.load("run/step_100", state, reshard=True)
        >>> state["step"], report.warnings
        (100, ())
    """
    runtime = current_runtime()
    request = LoadRequest(
        path=path,
        state=state,
        reshard=reshard,
        verify=verify,
        strict=strict,
        include=include,
        exclude=exclude,
        rename=rename,
        cast=cast,
        pad=pad,
        derive=derive,
        device=device,
        share_reads=share_reads,
        dry_run=dry_run,
        storage_options=storage_options,
        foreign=AnySource(trust_pickle=trust_pickle),
    )
    background.wait_until_idle()
    team = Team(runtime.communicator(group, timeout))
    return Load(team, runtime.adapter(team.size), request).run()


def open(
    path: Path,
    *,
    storage_options: StorageOptions = None,
    trust_pickle: bool = False,
    step: int | Literal["latest"] | None = None,
) -> Checkpoint:
    """Open a checkpoint of any format for reading with numpy. Only its structure is read now.

    With `step`, `path` is the directory of a `CheckpointManager`, and that step of it is opened; "latest" is the newest
    one that is committed. The other arguments are those of `load`.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`, or no such step.
        CorruptCheckpointError: Its manifest is damaged. Damage to a tensor is found when that is read.
        UnsupportedVersionError: It needs a newer zckpt.

    Example:
        >>> zckpt.open("run/step_100")["model/head.weight"][:2]
        >>> zckpt.open("run", step="latest").step
    """
    current_runtime()  # registers torch's value types, where torch is in use
    if step is not None:
        return Checkpoint(open_step(locate_run(path, storage_options), step))
    return Checkpoint(open_source(path, storage_options, trust_pickle=trust_pickle))


def verify(path: Path, *, quick: bool = False, storage_options: StorageOptions = None) -> VerifyReport:
    """Check every file of a checkpoint, and report what is damaged. With `quick`, chunks are measured but not read.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`.
        UnsupportedVersionError: It needs a newer zckpt.

    Example:
        >>> zckpt.verify("run/step_100").ok
        True
    """
    return audit.verify(locate_checkpoint(path, storage_options), quick=quick)


def reshard(
    src: Path,
    dst: Path,
    *,
    world_size: int,
    mesh: Sequence[int] | None = None,
    axis: int | Sequence[int | None] | None = None,
    rechunk: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a checkpoint for `world_size` ranks over the same chunk files, in one process and without torch.

    Args:
        src: The checkpoint.
        dst: Where the new one goes. On the same file system its chunks are hard links.
        world_size: The new number of ranks.
        mesh: The ranks as a mesh, whose sizes multiply to `world_size`.
        axis: The tensor axis to split; with a mesh, one for each dimension, or None where that replicates. By default
            tensors keep the axes that they were split along, and replicated ones stay replicated.
        rechunk: Also rewrite the chunks, so that they follow the new ranks.
        overwrite: Replace a checkpoint at `dst`.
        storage_options: As for `save`.

    Raises:
        CheckpointExistsError: `dst` is taken, and `overwrite` is false.
        CheckpointError: As `open` for `src`; or the mesh and the axes do not fit the world size or the tensors.

    Example:
        >>> zckpt.reshard("run/step_100", "run/step_100_on_6", world_size=6)
    """
    target = Target.parse(world_size, mesh, axis)
    destination = locate(dst, storage_options)
    source = Source.open(locate_checkpoint(src, storage_options))
    rewrite.reshard(source, destination, target, rechunk=rechunk, overwrite=overwrite)


def copy(
    src: Path, dst: Path, *, overwrite: bool = False, storage_options: StorageOptions = None, base: Path | None = None
) -> None:
    """Copy a checkpoint, verifying every block. The manifest goes last, and an interrupted copy resumes.

    `base` is a checkpoint on the same file system or in the same bucket as `dst`. Files that it has too are taken from
    there, as in `save`.

    Raises:
        CheckpointExistsError: `dst` is taken, and `overwrite` is false.
        CorruptCheckpointError: `src` is damaged. Nothing is committed at `dst`.
        CheckpointError: As `open` for `src`; or storage failed.

    Example:
        >>> zckpt.copy("run/step_100", "s3://bucket/run/step_100")
    """
    destination = locate(dst, storage_options)
    source = Source.open(locate_checkpoint(src, storage_options))
    rewrite.copy(source, destination, overwrite=overwrite, base=None if base is None else locate(base, storage_options))


def register_zarr_dtypes() -> None:
    """Teach zarr-python bfloat16 and the float8 types. From zarr 3.4.1 on it finds them by itself."""
    from zckpt.engine.reader import zarr_dtypes

    zarr_dtypes.register()


class CheckpointManager(Manager):
    """Keeps a run's checkpoints in `directory`, as `step_00001000` and so on. Use it as a context manager.

    Args:
        directory: A folder or URL that all ranks can reach. With `local`, None means that there is no such storage.
        keep: How many checkpoints exist at most, counting the one being written; None keeps all. The newest good one
            is never removed before its successor commits.
        keep_every: Also keep the steps that are multiples of this.
        keep_best: Also keep the checkpoint with the best value under this key of its metadata.
        best: Whether the least or the greatest value is best.
        every_steps: Let `save` skip the steps that are not multiples of this.
        every_seconds: Let `save` skip until this much time has passed. With both intervals, either will do.
        save_on_sigterm: After a SIGTERM to any rank, the next `save` saves on all, waits, and sets `should_stop`.
        background: Save as `async_save` does.
        mirror: Copy each checkpoint to this folder or URL in the background, and restore from there if need be.
        incremental: Save each step with the one before as its `base`, in the mirror too. Steps then share the files
            that have not changed, so damage to such a file hits all of them.
        local: A folder on each node's own disk or RAM disk. Steps are saved there first, and restored from there.
            Ranks that see the same folder are one node.
        local_copies: On how many nodes each file lies. With 2, a step outlasts the loss of any one node.
        durable_every: With `local`, copy every save of this many to `directory` in the background. The last is copied
            too, on `close` or SIGTERM, and so are the steps of `keep_every` and `keep_best`.

    The other arguments are those of `save`.

    Raises:
        CheckpointError: An argument makes no sense. Each method names its own errors.

    Example:
        >>> with zckpt.CheckpointManager("run", keep=3, every_steps=100) as run:
        ...     last = run.restore(state, reshard=True)
        ...     for step in range((last or 0) + 1, 1001):
        ...         train_step()
        ...         run.save(step, state)
    """

    _runtime = staticmethod(current_runtime)
