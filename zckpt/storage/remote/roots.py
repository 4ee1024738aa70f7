"""The roots under one prefix of an object store, and the only code that deletes any.

A root holds one attempt's files: the plain paths (the root ""), or a folder `attempt-HEX`. Beside them lie:

    .zckpt/claim        made by the one attempt that may use the plain paths; it outlives that attempt
    .zckpt/roots/NAME   the marker of a root that is being written or deleted; written before the root's first file

A marker changes only by a conditional put. It is in one of three states:

| State | Meaning | Becomes |
|---|---|---|
| writing | An attempt is putting files there | sealed, by that attempt; or dead, by anyone, after long silence |
| sealed | The attempt's manifest may land at any moment | dead, only once another manifest has made that put fail |
| dead | The root can never be committed | |

Files go only when their marker is dead and, read after that, the manifest does not name their root. So clocks decide
when a root is deleted, but never whether a committed one can be. A committed root has no marker.
"""

import contextlib
import errno
import re
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from zckpt.errors import CheckpointError
from zckpt.format.digests import sha256
from zckpt.format.limits import MAX_MANIFEST_BYTES
from zckpt.format.manifest import decode_manifest
from zckpt.format.names import ARRAYS, INDEX, MANIFEST, PACKS, ZARR_JSON
from zckpt.storage import base
from zckpt.storage.base import PART_NAME, WrongSizeError
from zckpt.storage.remote.bucket import Bucket, Stored

CONTROL_FOLDER = ".zckpt"
CLAIM = f"{CONTROL_FOLDER}/claim"
_MARKERS = f"{CONTROL_FOLDER}/roots"
_PLAIN_FOLDERS = (ARRAYS, INDEX, PACKS)
_ROOT = re.compile(r"|attempt-[0-9a-f]{32}")


class Marker(msgspec.Struct, frozen=True):
    """The state of a root that is being written or deleted."""

    #: The id by which an interrupted attempt is found again.
    attempt: str = ""
    #: The process that may change it; a resumed attempt has a new one.
    holder: str = ""
    #: Makes each heartbeat a new version: S3's ETag follows the content.
    beat: int = 0
    #: Once sealed, the `fingerprint` of the manifest that the attempt's own is to replace.
    replaces: str | None = None
    dead: bool = False

    def is_held_by(self, holder: str) -> bool:
        """Whether that process may still write to the root, and commit it."""
        return self.holder == holder and not self.dead


class Contents(NamedTuple):
    """What a checkpoint consists of."""

    #: The size of each object, by its name below the prefix.
    sizes: dict[str, int]
    roots: set[str]


def fingerprint(manifest: Stored | None) -> str:
    """What tells one manifest from another; empty for none."""
    return sha256(manifest.data) if manifest else ""


def root_named_by(manifest: Stored | None) -> str | None:
    """The root of a manifest; None without one.

    Raises CheckpointError if it cannot be understood. It might then name any root, so none may be deleted.
    """
    return decode_manifest(manifest.data, MANIFEST).root if manifest else None


def roots_among(folders: Iterable[str]) -> set[str]:
    """The roots that these folders, directly below a prefix, belong to."""
    roots = {"" if name in _PLAIN_FOLDERS else name for name in folders}
    return set(filter(_ROOT.fullmatch, roots))


class Prefix:
    """The keys of one checkpoint."""

    def __init__(self, bucket: Bucket, path: str) -> None:
        self.bucket = bucket
        self.path = path
        self.url = f"{bucket.url}/{path}".rstrip("/")

    def key(self, *names: str) -> str:
        """The key of a path below the prefix. Empty names, such as the plain root, are left out."""
        return "/".join(filter(None, (self.path, *names)))

    def manifest(self) -> Stored | None:
        """The manifest as it is now, if there is one."""
        return self.bucket.find(self.key(MANIFEST), MAX_MANIFEST_BYTES)

    def holds_checkpoint(self) -> bool:
        """Whether a checkpoint was committed here and not removed, even if it has lost its manifest."""
        folders, files = self.bucket.listing(self.path)
        if MANIFEST in files:
            return True
        # A root without a marker belongs to a checkpoint that lost its manifest, unless it has just been deleted.
        for root in self.unmarked(folders):
            if any(map(PART_NAME.fullmatch, self.bucket.listing(self.key(root, INDEX)).files)):
                return True
        return False

    def unmarked(self, folders: Iterable[str]) -> set[str]:
        """The roots among folders, listed before this call, that no attempt is writing."""
        roots = roots_among(folders)
        if roots:
            roots -= self.marked().keys()
        return roots

    def _marker_key(self, root: str) -> str:
        return self.key(_MARKERS, root or "plain")

    def marked(self) -> dict[str, float]:
        """Each marked root, with the time of its marker by the store's clock."""
        found = self.bucket.objects(self.key(_MARKERS))
        beats = {name.removeprefix("plain"): meta["last_modified"].timestamp() for name, meta in found.items()}
        return {root: beat for root, beat in beats.items() if _ROOT.fullmatch(root)}

    def _stored_marker(self, root: str) -> tuple[Marker | None, Stored | None]:
        stored = self.bucket.find(self._marker_key(root), 4096)
        if stored is None:
            return None, None
        try:
            return msgspec.json.decode(stored.data, type=Marker), stored
        except msgspec.MsgspecError:
            raise OSError(errno.EIO, "Not a marker of zckpt's; delete it", f"{self.url}/{_MARKERS}/{root}") from None

    def marker(self, root: str) -> Marker | None:
        """A root's marker as it is now, if it has one."""
        marker, _ = self._stored_marker(root)
        return marker

    def mark(self, root: str, marker: Marker) -> bool:
        """Give a root its first marker. False if it has another."""
        return self.bucket.put_if(self._marker_key(root), msgspec.json.encode(marker), None)

    def change(self, root: str, changed: Callable[[Marker], Marker | None]) -> bool:
        """Replace a marker atomically. False if it is gone, or if `changed` declines."""
        for _ in range(10):
            marker, stored = self._stored_marker(root)
            new = changed(marker) if marker else None
            if new is None:
                return False
            if self.bucket.put_if(self._marker_key(root), msgspec.json.encode(new), stored):
                return True
        raise OSError(errno.EIO, "The store refuses each conditional put", f"{self.url}/{_MARKERS}")

    def mark_dead(self, root: str) -> None:
        """Mark a root that is or was committed, so that a sweep finishes its deletion if this process does not."""
        self.bucket.put(self._marker_key(root), msgspec.json.encode(Marker(dead=True)))

    def unmark(self, root: str) -> None:
        """Delete a root's marker."""
        self.bucket.delete([self._marker_key(root)])

    def end_attempt(self, root: str, seen: Marker) -> None:
        """End an attempt whose marker is still as `seen`, and delete its files, unless it has committed or still may.

        The dead marker stays until a later sweep, which then also deletes what a slow rank has put meanwhile.
        """
        if seen.replaces is not None:
            manifest = self.manifest()
            if root_named_by(manifest) == root:
                self.unmark(root)
                return
            if fingerprint(manifest) in ("", seen.replaces):
                return  # its manifest may still land
        if self.change(root, lambda now: replace(now, dead=True) if now == seen else None):
            self._delete_files(root)

    def delete_root(self, root: str) -> None:
        """Delete the files of a root whose marker is dead, and then the marker."""
        self._delete_files(root)
        self.unmark(root)

    def _delete_files(self, root: str) -> None:
        folders = [root] if root else _PLAIN_FOLDERS
        keys = [self.key(folder, name) for folder in folders for name in self.bucket.objects(self.key(folder))]
        committed_root = root_named_by(self.manifest())
        if committed_root == root:
            return
        self.bucket.delete(keys)
        if committed_root is None and self.marked().keys() <= {root}:
            self.bucket.delete([self.key(ZARR_JSON)])  # nothing is left that needs it

    def sweep(self, spare: str | None = None) -> None:
        """Delete the roots, other than `spare`, whose markers have not changed for long."""
        marked = {root: beat for root, beat in self.marked().items() if root != spare}
        # This machine's clock decides only whether the store is worth asking.
        if not any(time.time() - beat > base.ABANDONED_SECONDS for beat in marked.values()):
            return
        now = self._store_time()
        for root in marked:
            marker, stored = self._stored_marker(root)
            if marker is None or stored is None:
                continue
            if now - stored.meta["last_modified"].timestamp() <= base.ABANDONED_SECONDS:
                continue
            with contextlib.suppress(CheckpointError, WrongSizeError):  # see `root_named_by`
                if marker.dead:
                    self.delete_root(root)
                else:
                    self.end_attempt(root, marker)

    def _store_time(self) -> float:
        """The time by the clock that dates the markers, which this machine's may be ahead of."""
        key = self.key(CONTROL_FOLDER, "clock")
        self.bucket.put(key, b"")
        try:
            return self.bucket.head(key)["last_modified"].timestamp()
        finally:
            self.bucket.delete([key])

    def contents(self) -> Contents:
        """The checkpoint's objects with their sizes, and its roots. What attempts are writing is left out."""
        sizes = {name: meta["size"] for name, meta in self.bucket.objects(self.path).items()}
        folders = {name.partition("/")[0] for name in sizes if "/" in name}
        roots = self.unmarked(folders)
        with contextlib.suppress(CheckpointError, WrongSizeError):
            roots |= roots_among(folders) & {root_named_by(self.manifest())}
        others = {CONTROL_FOLDER} | {folder for folder in folders if roots_among([folder]) - roots}
        own = {name: size for name, size in sizes.items() if name.partition("/")[0] not in others}
        return Contents(own, roots)

    def remove(self) -> None:
        """Delete the checkpoint. It is gone once its manifest is, and a sweep can finish the rest."""
        names, roots = self.contents()
        if not names:
            raise FileNotFoundError(errno.ENOENT, "No such checkpoint", self.url)
        for root in roots:
            self.mark_dead(root)
        self.bucket.delete([self.key(MANIFEST)])
        self.bucket.delete([self.key(name) for name in names if name != MANIFEST])
        for root in roots:
            self.unmark(root)
        # A claimant that never committed may only be suspended, and would write into its successor's files.
        if "" in roots:
            self.bucket.delete([self.key(CLAIM)])
