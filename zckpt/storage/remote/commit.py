"""The commit on an object store: a conditional put of the manifest. `roots` has the rules that it relies on."""

import contextlib
import logging
import secrets
from typing import Any

from msgspec.structs import replace

from zckpt.errors import CheckpointError, CheckpointExistsError, UsageError
from zckpt.format.manifest import SEAL
from zckpt.format.names import MANIFEST, ZARR_JSON
from zckpt.format.zarr_metadata import GROUP
from zckpt.storage.base import Attempt, Heartbeat, exists_error, lost_race_error
from zckpt.storage.remote.bucket import Stored
from zckpt.storage.remote.roots import BOOKS, CLAIM, Marker, Prefix, fingerprint, root_named_by, roots_among

log = logging.getLogger("zckpt")


class RemoteAttempt(Attempt):
    def __init__(self, prefix: Prefix, attempt_id: str, *, overwrite: bool) -> None:
        if not prefix.path:
            raise UsageError(f"{prefix.url} is a whole bucket. Save to a path inside it.")
        self._prefix, self._bucket = prefix, prefix.bucket
        self._holder = secrets.token_hex(16)
        self._overwrite = overwrite
        is_empty = self._check_destination()
        claimed = self._bucket.put_if(prefix.key(CLAIM), self._holder.encode(), None)
        self._bucket.probe(prefix.key(CLAIM))
        resumed = None if is_empty else self._resume(attempt_id)
        if resumed is not None:
            self.root = resumed
        else:
            marker = Marker(attempt_id, self._holder)
            is_plain = is_empty and claimed and self._bucket.is_conditional and prefix.mark("", marker)
            # Never named after the id: a copy that is made again has the same one.
            self.root = "" if is_plain else f"attempt-{self._holder}"
            if self.root and not prefix.mark(self.root, marker):
                raise lost_race_error(prefix.url)
        self.ticket = f"{self._holder} {self.root}"
        self._heartbeat = Heartbeat(self._update)
        self._is_open = True
        self._is_first = is_empty
        try:
            self._tidy(set())
        except BaseException:
            self.abort()
            raise

    def _check_destination(self) -> bool:
        """Whether the prefix is empty. Raises if whatever is there must stay."""
        prefix = self._prefix
        folders, files = self._bucket.listing(prefix.path)
        if not folders and not files:
            return True
        is_checkpoint = prefix.holds_checkpoint()
        if MANIFEST in files:
            manifest = prefix.manifest()
            is_own = not manifest or SEAL[1:-2] in manifest.data[:128] or (ZARR_JSON in files and roots_among(folders))
        else:
            is_own = is_checkpoint
        if not is_own and BOOKS not in folders:
            raise CheckpointExistsError(
                f"{prefix.url} holds objects that are not a checkpoint, so they are never replaced. Choose a new path."
            )
        if is_checkpoint and not self._overwrite:
            raise exists_error(prefix.url)
        return False

    def _resume(self, attempt_id: str) -> str | None:
        """Take over the root of an interrupted run of this attempt. If that run is alive, it can no longer commit."""

        def taken(marker: Marker) -> Marker | None:
            if marker.attempt != attempt_id or marker.dead:
                return None
            return replace(marker, holder=self._holder)

        for root in self._prefix.marked():
            with contextlib.suppress(CheckpointError):  # see `root_named_by`
                if root_named_by(self._prefix.manifest()) != root and self._prefix.change(root, taken):
                    return root
        return None

    def _is_own(self, marker: Marker | None) -> bool:
        return marker is not None and marker.holder == self._holder and not marker.dead

    def _update(self, **changes: Any) -> bool:
        """A heartbeat. False if the root is no longer this attempt's."""
        return self._prefix.change(
            self.root, lambda marker: replace(marker, beat=marker.beat + 1, **changes) if self._is_own(marker) else None
        )

    def commit(self, manifest: bytes) -> None:
        prefix = self._prefix
        self._heartbeat.stop()
        old = prefix.manifest()
        if old and old.data != manifest and not self._overwrite:
            raise lost_race_error(prefix.url)
        old_roots = self._roots_of(old) - {self.root} if self._overwrite else set()
        for root in old_roots:
            prefix.condemn(root)
        for key in {prefix.key(ZARR_JSON), prefix.key(self.root, ZARR_JSON)}:
            self._bucket.put(key, GROUP)
        if not self._update(replaces=fingerprint(old)):
            raise self._taken_away()
        if not self._bucket.put_if(prefix.key(MANIFEST), manifest, old):
            raise lost_race_error(prefix.url)
        self._is_open = False
        self._require_files(manifest)
        self._tidy(old_roots, is_committed=True)

    def _roots_of(self, old: Stored | None) -> set[str]:
        """The roots that the commit will leave without a manifest, also where the old one is damaged or lost."""
        folders = self._bucket.listing(self._prefix.path)[0]
        roots = self._prefix.unmarked(folders)
        with contextlib.suppress(CheckpointError):
            roots |= roots_among(folders) & {root_named_by(old)}
        return roots

    def _require_files(self, manifest: bytes) -> None:
        """A put that was held up for long succeeds after all if a rival has committed, swept, and been removed."""
        prefix = self._prefix
        with contextlib.suppress(OSError):
            if self._is_own(prefix.marker(self.root)) or self._bucket.find(prefix.key(self.root, ZARR_JSON), 1 << 20):
                return
            if (now := prefix.manifest()) and now.data == manifest:
                self._bucket.delete([prefix.key(MANIFEST)])
                raise self._taken_away()

    def _taken_away(self) -> CheckpointError:
        return CheckpointError(
            f"Another job cleaned up or took over this write to {self._prefix.url}: it had been silent for too long, "
            "or the same copy was started twice. Nothing was committed; try again."
        )

    def _tidy(self, old_roots: set[str], *, is_committed: bool = False) -> None:
        try:
            if is_committed:
                self._prefix.unmark(self.root)
            for root in old_roots:
                self._prefix.bury(root)
            if not self._is_first:
                self._prefix.sweep(spare=self.root)
        except (OSError, CheckpointError) as error:
            log.warning("Could not clean up under %s; a later save will: %s", self._prefix.url, error)

    def abort(self, *, keep_files: bool = False) -> None:
        self._heartbeat.stop()
        was_open, self._is_open = self._is_open, False
        if was_open and not keep_files:
            try:
                if (marker := self._prefix.marker(self.root)) and self._is_own(marker):
                    self._prefix.kill(self.root, marker)
            except (OSError, CheckpointError) as error:
                log.warning("Could not remove the attempt under %s; a later save will: %s", self._prefix.url, error)
