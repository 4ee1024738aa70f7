"""The rules for the names of files and folders."""

import contextlib
from collections.abc import Iterator

from zckpt.engine.chunks.source import Source
from zckpt.engine.tools.strict.rules import Rule, Violation
from zckpt.engine.tools.verify import MAX_DOCUMENT_BYTES, is_same_json
from zckpt.format.names import ARRAYS, ZARR_JSON, parents
from zckpt.format.zarr_metadata import GROUP, hierarchy
from zckpt.storage.base import WrongSizeError


def check(source: Source) -> Iterator[Violation]:
    """The rules `zarr-names`, `path-case`, `packed-arrays` and `top-group`."""
    manifest = source.manifest
    for name, info in manifest.arrays().items():
        for segment in info.path.split("/"):
            if segment.startswith("__") or segment == ZARR_JSON:
                yield Violation(
                    Rule.ZARR_NAMES, f"The path of {name!r} has the segment {segment}, which Zarr reserves. Escape it."
                )
    yield from _check_case(source)
    if manifest.packed and _has_arrays_folder(source):
        yield Violation(
            Rule.PACKED_ARRAYS,
            f"The checkpoint is packed, and has {manifest.key(ARRAYS)}/, where Zarr readers would find only fill "
            "values. Leave that folder out.",
        )
    if manifest.root and not _has_top_group(source):
        yield Violation(
            Rule.TOP_GROUP, f"The {ZARR_JSON} beside the manifest is missing, or is not the empty group. Write it too."
        )


def _check_case(source: Source) -> Iterator[Violation]:
    """Also for the arrays of a packed checkpoint, which get their folders when it is unpacked."""
    arrays = source.manifest.arrays()
    files = set(hierarchy(arrays.values()))
    if source.manifest.packed:
        files.update(entry.file for name in arrays for _, entry in source.entries(name))
    first_spellings: dict[str, str] = {}
    for path in sorted(files.union(*map(parents, files))):
        first = first_spellings.setdefault(path.lower(), path)
        is_in_same_folder = first.rpartition("/")[0] == path.rpartition("/")[0]
        if first != path and is_in_same_folder:
            yield Violation(Rule.PATH_CASE, f"{first} and {path} differ only in case. Escape their capitals.")


def _has_arrays_folder(source: Source) -> bool:
    folder = source.storage
    for segment in filter(None, source.manifest.root.split("/")):
        folder = folder.child(segment)
    with contextlib.suppress(OSError):
        if ARRAYS in folder.listing().folders:
            return True
    # Some places cannot be listed, such as a web server. Zarr readers begin with this document.
    try:
        folder.size(f"{ARRAYS}/{ZARR_JSON}")
    except OSError:
        return False
    return True


def _has_top_group(source: Source) -> bool:
    try:
        return is_same_json(source.storage.read(ZARR_JSON, MAX_DOCUMENT_BYTES), GROUP)
    except (FileNotFoundError, WrongSizeError):
        return False
