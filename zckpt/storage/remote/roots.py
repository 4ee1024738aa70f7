"""The roots under one prefix of an object store, and the only code that deletes any.

A root holds one attempt's files: the plain paths (the root ""), or a folder `attempt-HEX`. Beside them lie:

    .zckpt/claim        made by the one attempt that may use the plain paths; it outlives that attempt
    .zckpt/roots/NAME   the marker of a root that is being written or deleted; written before the root's first file

A marker changes only by a conditional put, from writing to sealed (its manifest may land at any moment) or to dead.
Files go only when their marker is dead and, read after that, the manifest does not name their root. A sealed marker
dies only once another manifest has landed, which makes its own put fail. So clocks decide when a root is deleted, but
never whether a committed one can be.
"""

import contextlib
import errno
import re
import time
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from zckpt.errors import CheckpointError
from zckpt.format.digests import sha256
from zckpt.format.limits import MAX_MANIFEST_BYTES
from zckpt.format.manifest import decode_manifest
from zckpt.format.names import ARRAYS, INDEX, MANIFEST, PACKS, ZARR_JSON
from zckpt.storage import base
from zckpt.storage.base import WrongSizeError
from zckpt.storage.remote.bucket import Bucket, Stored

BOOKS = ".zckpt"
CLAIM = f"{BOOKS}/claim"
_MARKERS = f"{BOOKS}/roots"
_PLAIN_FOLDERS = (ARRAYS, INDEX, PACKS)
_ROOT = re.compile(r"|attempt-[0-9a-f]{32}")


class Marker(msgspec.Struct, frozen=True):
    attempt: str = ""
    #: The process that may change it; a resumed attempt has a new one.
    holder: str = ""
    #: Makes each heartbeat a new version: S3's ETag follows the content.
    beat: int = 0
    #: Once sealed, the `fingerprint` of the manifest that the attempt's own is to replace.
    replaces: str | None = None
    dead: bool = False


def fingerprint(manifest: Stored | None) -> str:
    return sha256(manifest.data) if manifest else ""


def root_named_by(manifest: Stored | None) -> str | None:
    """None without a manifest. Raises CheckpointError if it cannot be understood, for then it might name any root."""
    return decode_manifest(manifest.data, MANIFEST).root if manifest else None


def roots_among(folders: Iterable[str]) -> set[str]:
    return {root for name in folders if _ROOT.fullmatch(root := "" if name in _PLAIN_FOLDERS else name)}


class Prefix:
    """The keys of one checkpoint."""

    def __init__(self, bucket: Bucket, path: str) -> None:
        self.bucket = bucket
        self.path = path
        self.url = f"{bucket.url}/{path}".rstrip("/")

    def key(self, *names: str) -> str:
        return "/".join(filter(None, (self.path, *names)))

    def manifest(self) -> Stored | None:
        return self.bucket.find(self.key(MANIFEST), MAX_MANIFEST_BYTES)

    def holds_checkpoint(self) -> bool:
        folders, files = self.bucket.listing(self.path)
        if MANIFEST in files:
            return True
        # A root without a marker belongs to a checkpoint that lost its manifest, unless it has just been deleted.
        if not (unmarked := self.unmarked(folders)):
            return False
        indexes = (self.bucket.listing(self.key(root, INDEX))[1] for root in unmarked)
        return any(re.fullmatch(r"\d{5,}\.json", name) for names in indexes for name in names)

    def unmarked(self, folders: Iterable[str]) -> set[str]:
        """The roots among folders, listed before this call, that no attempt is writing."""
        roots = roots_among(folders)
        return roots - self.marked().keys() if roots else roots

    def _marker_key(self, root: str) -> str:
        return self.key(_MARKERS, root or "plain")

    def marked(self) -> dict[str, float]:
        """Each marked root, with the time of its marker by the store's clock."""
        found = self.bucket.objects(self.key(_MARKERS))
        beats = {name.removeprefix("plain"): meta["last_modified"].timestamp() for name, meta in found.items()}
        return {root: beat for root, beat in beats.items() if _ROOT.fullmatch(root)}

    def _stored_marker(self, root: str) -> tuple[Marker | None, Stored | None]:
        stored = self.bucket.find(self._marker_key(root), 4096)
        try:
            return (msgspec.json.decode(stored.data, type=Marker) if stored else None), stored
        except msgspec.MsgspecError:
            raise OSError(errno.EIO, "Not a marker of zckpt's; delete it", f"{self.url}/{_MARKERS}/{root}") from None

    def marker(self, root: str) -> Marker | None:
        return self._stored_marker(root)[0]

    def mark(self, root: str, marker: Marker) -> bool:
        """False if the root has another marker."""
        return self.bucket.put_if(self._marker_key(root), msgspec.json.encode(marker), None)

    def change(self, root: str, changed: Callable[[Marker], Marker | None]) -> bool:
        """Replace a marker atomically. False if it is gone, or if `changed` declines."""
        for _ in range(10):
            marker, stored = self._stored_marker(root)
            if marker is None or (new := changed(marker)) is None:
                return False
            if self.bucket.put_if(self._marker_key(root), msgspec.json.encode(new), stored):
                return True
        raise OSError(errno.EIO, "The store refuses each conditional put", f"{self.url}/{_MARKERS}")

    def condemn(self, root: str) -> None:
        """Mark a root that is or was committed, so that a sweep finishes its deletion if this process does not."""
        self.bucket.put(self._marker_key(root), msgspec.json.encode(Marker(dead=True)))

    def unmark(self, root: str) -> None:
        self.bucket.delete([self._marker_key(root)])

    def kill(self, root: str, seen: Marker) -> None:
        """End an attempt whose marker is still as `seen`, and delete its files, unless it has committed or still may.

        The dead marker stays until a later sweep, and so answers for files that a straggling rank may yet put.
        """
        if seen.replaces is not None:
            manifest = self.manifest()
            if root_named_by(manifest) == root:
                self.unmark(root)
                return
            if fingerprint(manifest) in ("", seen.replaces):
                return
        if self.change(root, lambda now: replace(now, dead=True) if now == seen else None):
            self._delete_files(root)

    def bury(self, root: str) -> None:
        """Finish with a root whose marker is dead."""
        self._delete_files(root)
        self.unmark(root)

    def _delete_files(self, root: str) -> None:
        folders = [root] if root else _PLAIN_FOLDERS
        keys = [self.key(folder, name) for folder in folders for name in self.bucket.objects(self.key(folder))]
        if (named := root_named_by(self.manifest())) != root:
            self.bucket.delete(keys)
            if named is None and self.marked().keys() <= {root}:
                self.bucket.delete([self.key(ZARR_JSON)])

    def sweep(self, spare: str | None = None) -> None:
        marked = {root: beat for root, beat in self.marked().items() if root != spare}
        if not any(time.time() - beat > base.ABANDONED_SECONDS for beat in marked.values()):
            return
        now = self._store_time()
        for root in marked:
            marker, stored = self._stored_marker(root)
            if marker and stored and now - stored.meta["last_modified"].timestamp() > base.ABANDONED_SECONDS:
                with contextlib.suppress(CheckpointError, WrongSizeError):  # see `root_named_by`
                    if marker.dead:
                        self.bury(root)
                    else:
                        self.kill(root, marker)

    def _store_time(self) -> float:
        """This machine's clock may be ahead of the one that dates the markers."""
        self.bucket.put(key := self.key(BOOKS, "clock"), b"")
        try:
            return self.bucket.head(key)["last_modified"].timestamp()
        finally:
            self.bucket.delete([key])

    def contents(self) -> tuple[dict[str, int], set[str]]:
        """The checkpoint's objects with their sizes, and its roots. What attempts are writing is left out."""
        sizes = {name: meta["size"] for name, meta in self.bucket.objects(self.path).items()}
        folders = {name.partition("/")[0] for name in sizes if "/" in name}
        roots = self.unmarked(folders)
        with contextlib.suppress(CheckpointError, WrongSizeError):
            roots |= roots_among(folders) & {root_named_by(self.manifest())}
        others = {BOOKS} | {folder for folder in folders if roots_among([folder]) - roots}
        return {name: size for name, size in sizes.items() if name.partition("/")[0] not in others}, roots

    def remove(self) -> None:
        names, roots = self.contents()
        if not names:
            raise FileNotFoundError(errno.ENOENT, "No such checkpoint", self.url)
        for root in roots:
            self.condemn(root)
        self.bucket.delete([self.key(MANIFEST)])
        self.bucket.delete([self.key(name) for name in names if name != MANIFEST])
        for root in roots:
            self.unmark(root)
        # A claimant that never committed may only be suspended, and would write into its successor's files.
        if "" in roots:
            self.bucket.delete([self.key(CLAIM)])
