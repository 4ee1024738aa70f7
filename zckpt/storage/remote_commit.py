"""The commit on an object store: a conditional put of the manifest. Beside a checkpoint's own files lie:

.zckpt/claim        the id of the one attempt that may use the plain paths; it outlives that attempt
.zckpt/roots/NAME   marks a root (`plain`, or `attempt-ID`) as being written or deleted, and is its heartbeat
"""

import contextlib
import logging
import re
import time
import warnings
from typing import TYPE_CHECKING

from zckpt.errors import CheckpointError, CheckpointExistsError, UsageError
from zckpt.format.limits import MAX_MANIFEST_BYTES
from zckpt.format.manifest import decode_manifest
from zckpt.format.names import ARRAYS, INDEX, MANIFEST, PACKS, ZARR_JSON
from zckpt.format.zarr_metadata import GROUP
from zckpt.storage import base
from zckpt.storage.base import Attempt, Heartbeat, exists_error, lost_race_error
from zckpt.storage.bucket import Bucket

if TYPE_CHECKING:
    from obstore import PutMode

log = logging.getLogger("zckpt")

_CLAIM = ".zckpt/claim"
_MARKERS = ".zckpt/roots"
_DEAD = b"dead"
_ROOT = re.compile(r"|attempt-[0-9a-f]{32}")


class Prefix:
    """The keys of one checkpoint, and the removal of what no manifest names."""

    def __init__(self, bucket: Bucket, path: str) -> None:
        self.bucket = bucket
        self.path = path
        self.url = f"{bucket.url}/{path}".rstrip("/")

    def key(self, name: str) -> str:
        return "/".join(filter(None, (self.path, name)))

    def names(self, below: str = "") -> list[str]:
        start = len(self.key("x")) - 1
        return [meta["path"][start:] for meta in self.bucket.objects(self.key(below))]

    def marker(self, root: str) -> str:
        return self.key(f"{_MARKERS}/{root or 'plain'}")

    def markers(self) -> dict[str, float]:
        """Each marked root, with the time of its last heartbeat."""
        found = self.bucket.objects(self.key(_MARKERS))
        beats = {meta["path"].rpartition("/")[2]: meta["last_modified"].timestamp() for meta in found}
        return {root: beat for name, beat in beats.items() if _ROOT.fullmatch(root := name.removeprefix("plain"))}

    def holds(self, key: str, content: bytes) -> bool:
        try:
            return self.bucket.get(key, MAX_MANIFEST_BYTES) == content
        except FileNotFoundError:
            return False

    def root_of(self, ticket: str) -> str:
        """Raises FileNotFoundError unless this store has the attempt's marker."""
        attempt_id, _, root = ticket.partition(" ")
        if not self.holds(self.marker(root), attempt_id.encode()):
            raise FileNotFoundError(self.marker(root))
        return root

    def committed_root(self) -> str | None:
        """None without a manifest. Raises CheckpointError if the manifest cannot be understood."""
        try:
            return decode_manifest(self.bucket.get(self.key(MANIFEST), MAX_MANIFEST_BYTES), MANIFEST).root
        except FileNotFoundError:
            return None

    def retire(self, root: str) -> None:
        """Delete a root's files, unless the manifest names it. Marking it dead first stops a late commit."""
        self.bucket.put(self.marker(root), _DEAD)
        committed = self.committed_root()
        if committed != root:
            folders = [root] if root else [ARRAYS, INDEX, PACKS]
            loose = [] if root or committed is not None else [ZARR_JSON]
            self.bucket.delete([self.key(name) for name in loose + [n for one in folders for n in self.names(one)]])
        self.bucket.delete([self.marker(root)])

    def sweep(self, spare: str = "") -> None:
        for root, beat in self.markers().items():
            expired = time.time() - beat > base.ABANDONED_SECONDS
            if expired and not self.holds(self.marker(root), spare.encode()):
                with contextlib.suppress(CheckpointError):  # a damaged manifest might name this root
                    self.retire(root)

    def remove(self) -> None:
        names = self.names()
        roots = {folder if _ROOT.fullmatch(folder := name.partition("/")[0]) else "" for name in names}
        for root in roots:
            self.bucket.put(self.marker(root), _DEAD)
        self.bucket.delete([self.key(MANIFEST)])
        self.bucket.delete([self.key(name) for name in names if name != MANIFEST and not name.startswith(_MARKERS)])
        self.bucket.delete([self.marker(root) for root in roots])


class RemoteAttempt(Attempt):
    def __init__(self, prefix: Prefix, attempt_id: str, *, overwrite: bool) -> None:
        if not prefix.path:
            raise UsageError(f"{prefix.url} is a whole bucket. Save to a path inside it.")
        self._prefix, self._bucket = prefix, prefix.bucket
        self._id = attempt_id.encode()
        self._overwrite = overwrite
        exists = self._check_destination()
        prefix.sweep(spare=attempt_id)
        claimed = self._claim()
        self.root = "" if claimed and not exists and self._bucket.is_conditional else f"attempt-{attempt_id}"
        self.ticket = f"{attempt_id} {self.root}"
        self._marker = prefix.marker(self.root)
        self._bucket.put(self._marker, self._id)
        self._heartbeat = Heartbeat(self._beat)
        self._is_open = True

    def _check_destination(self) -> bool:
        folders, files = self._bucket.listing(self._prefix.path)
        if MANIFEST not in files:
            return False
        if not self._overwrite:
            raise exists_error(self._prefix.url)
        if ZARR_JSON not in files and INDEX not in folders:
            raise CheckpointExistsError(
                f"{self._prefix.url} holds a {MANIFEST} that is not a checkpoint's, so it is never replaced. "
                "Choose a new path."
            )
        return True

    def _claim(self) -> bool:
        key = self._prefix.key(_CLAIM)
        created = self._create(key, self._id)
        if self._bucket.is_conditional is None:
            try:
                self._bucket.put(key, self._bucket.get(key, 64), "create")
            except FileExistsError:
                self._bucket.is_conditional = True
            else:
                self._bucket.is_conditional = False
                warnings.warn(
                    f"The store at {self._bucket.url} ignores conditional puts. If two jobs save to one path at "
                    "once, both may succeed and the later one stands. Give each job its own path.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return created

    def _create(self, key: str, content: bytes, mode: "PutMode" = "create") -> bool:
        try:
            self._bucket.put(key, content, mode)
        except FileExistsError:
            # A put that was stored but answered with an error is retried, and then collides with itself.
            return self._prefix.holds(key, content)
        return True

    def _beat(self) -> bool:
        if alive := self._prefix.holds(self._marker, self._id):
            self._bucket.put(self._marker, self._id)
        return alive

    def commit(self, manifest: bytes) -> None:
        self._heartbeat.stop()
        if not self._beat():
            raise CheckpointError(
                f"The save to {self._prefix.url} was silent for so long that another job cleaned it up. Save again."
            )
        key = self._prefix.key(MANIFEST)
        mode: PutMode = "create"
        old_root = None
        with contextlib.suppress(FileNotFoundError):
            old = self._bucket.head(key)
            if not self._overwrite:
                raise lost_race_error(self._prefix.url)
            mode = {"e_tag": old["e_tag"], "version": old["version"]}
            with contextlib.suppress(CheckpointError):  # a damaged manifest: its files stay
                old_root = self._prefix.committed_root()
        if old_root is not None and _ROOT.fullmatch(old_root) and old_root != self.root:
            self._bucket.put(self._prefix.marker(old_root), _DEAD)
        else:
            old_root = None
        if self.root:
            self._bucket.put(self._prefix.key(ZARR_JSON), GROUP)
        # From here on a failure may hide a success, so the files must stay. A later sweep decides.
        self._is_open = False
        if not self._create(key, manifest, mode):
            self._is_open = True
            raise lost_race_error(self._prefix.url)
        try:
            self._bucket.delete([self._marker])
            if old_root is not None:
                self._prefix.retire(old_root)
        except (OSError, CheckpointError) as error:
            log.warning("Could not clean up under %s; a later save will: %s", self._prefix.url, error)

    def abort(self, *, keep_files: bool = False) -> None:
        self._heartbeat.stop()
        if self._is_open and not keep_files:
            try:
                self._prefix.retire(self.root)
            except (OSError, CheckpointError) as error:
                log.warning("Could not remove the attempt under %s; a later save will: %s", self._prefix.url, error)
        self._is_open = False
