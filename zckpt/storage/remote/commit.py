"""The commit on an object store: a conditional put of the manifest. `roots` has the rules that it relies on."""

import contextlib
import logging
import secrets

from msgspec.structs import replace

from zckpt.errors import CheckpointError, CheckpointExistsError, UsageError
from zckpt.format.names import MANIFEST, ZARR_JSON
from zckpt.format.zarr_metadata import GROUP
from zckpt.storage.base import Attempt, Heartbeat, exists_error, looks_like_a_manifest, lost_race_error
from zckpt.storage.remote.bucket import Stored
from zckpt.storage.remote.roots import CLAIM, CONTROL_FOLDER, Marker, Prefix, fingerprint, root_named_by, roots_among

log = logging.getLogger("zckpt")


class RemoteAttempt(Attempt):
    """An attempt that has a root of its own under the prefix."""

    def __init__(self, prefix: Prefix, attempt_id: str, *, overwrite: bool) -> None:
        if not prefix.path:
            raise UsageError(f"{prefix.url} is a whole bucket. Save to a path inside it.")
        self._prefix = prefix
        self._bucket = prefix.bucket
        self._holder = secrets.token_hex(16)
        self._overwrite = overwrite
        self._was_empty = self._check_destination()
        self.root = self._take_root(attempt_id)
        self.ticket = f"{self._holder} {self.root}"
        self._heartbeat = Heartbeat(self._renew)
        self._is_open = True
        try:
            self._clean_up(set())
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
            has_own_files = ZARR_JSON in files and bool(roots_among(folders))
            is_ours = manifest is None or looks_like_a_manifest(manifest.data) or has_own_files
        else:
            is_ours = is_checkpoint
        if not is_ours and CONTROL_FOLDER not in folders:
            raise CheckpointExistsError(
                f"{prefix.url} holds objects that are not a checkpoint, so they are never replaced. Choose a new path."
            )
        if is_checkpoint and not self._overwrite:
            raise exists_error(prefix.url)
        return False

    def _take_root(self, attempt_id: str) -> str:
        """Mark a root as this attempt's: that of an interrupted run, or the plain paths, or else a new folder."""
        prefix = self._prefix
        is_first = self._bucket.put_if(prefix.key(CLAIM), self._holder.encode(), None)
        self._bucket.probe(prefix.key(CLAIM))
        if not self._was_empty:
            resumed = self._resume(attempt_id)
            if resumed is not None:
                return resumed
        marker = Marker(attempt_id, self._holder)
        # Without conditional puts, two jobs could both believe that they are the first.
        if self._was_empty and is_first and self._bucket.is_conditional and prefix.mark("", marker):
            return ""
        # Never named after the id: a copy that is made again has the same one.
        root = f"attempt-{self._holder}"
        if not prefix.mark(root, marker):
            raise lost_race_error(prefix.url)
        return root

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

    def _own_marker(self) -> Marker | None:
        """The root's marker, unless the root is no longer this attempt's."""
        marker = self._prefix.marker(self.root)
        return marker if marker and marker.is_held_by(self._holder) else None

    def _renew(self, **changes: str) -> bool:
        """Put a new version of the marker, as a sign of life. False if the root is no longer this attempt's."""

        def renewed(marker: Marker) -> Marker | None:
            if not marker.is_held_by(self._holder):
                return None
            return replace(marker, beat=marker.beat + 1, **changes)

        return self._prefix.change(self.root, renewed)

    def commit(self, manifest: bytes) -> None:
        prefix = self._prefix
        self._heartbeat.stop()
        old = prefix.manifest()
        if old and old.data != manifest and not self._overwrite:
            raise lost_race_error(prefix.url)
        old_roots = self._roots_of(old) - {self.root} if self._overwrite else set()
        for root in old_roots:
            prefix.mark_dead(root)
        for key in {prefix.key(ZARR_JSON), prefix.key(self.root, ZARR_JSON)}:
            self._bucket.put(key, GROUP)
        if not self._renew(replaces=fingerprint(old)):  # seals the marker
            raise self._taken_away()
        if not self._bucket.put_if(prefix.key(MANIFEST), manifest, old):
            raise lost_race_error(prefix.url)
        self._is_open = False
        self._require_files(manifest)
        self._clean_up(old_roots, is_committed=True)

    def _roots_of(self, old: Stored | None) -> set[str]:
        """The roots that the commit will leave without a manifest, also where the old one is damaged or lost."""
        folders = self._bucket.listing(self._prefix.path).folders
        roots = self._prefix.unmarked(folders)
        with contextlib.suppress(CheckpointError):
            roots |= roots_among(folders) & {root_named_by(old)}
        return roots

    def _require_files(self, manifest: bytes) -> None:
        """Take the manifest back if its files have gone.

        A put that was held up for long succeeds after all if, meanwhile, a rival has committed, has swept this root
        away, and has itself been removed.
        """
        prefix = self._prefix
        with contextlib.suppress(OSError):
            if self._own_marker() or self._bucket.find(prefix.key(self.root, ZARR_JSON), 1 << 20):
                return
            current = prefix.manifest()
            if current and current.data == manifest:
                self._bucket.delete([prefix.key(MANIFEST)])
                raise self._taken_away()

    def _taken_away(self) -> CheckpointError:
        return CheckpointError(
            f"Another job cleaned up or took over this write to {self._prefix.url}: it had been silent for too long, "
            "or the same copy was started twice. Nothing was committed; try again."
        )

    def _clean_up(self, old_roots: set[str], *, is_committed: bool = False) -> None:
        """Delete these roots and those of dead attempts. A failure here costs only space."""
        try:
            if is_committed:
                self._prefix.unmark(self.root)
            for root in old_roots:
                self._prefix.delete_root(root)
            if not self._was_empty:
                self._prefix.sweep(spare=self.root)
        except (OSError, CheckpointError) as error:
            log.warning("Could not clean up under %s; a later save will: %s", self._prefix.url, error)

    def abort(self, *, keep_files: bool = False) -> None:
        if not self._is_open:
            return
        self._is_open = False
        # The caller has an error to report, or Ctrl-C, and what stays here costs only space.
        with self._bucket.health.hurried():
            self._heartbeat.stop()
            if not keep_files:
                self._remove()

    def _remove(self) -> None:
        try:
            marker = self._own_marker()
            if marker:
                self._prefix.end_attempt(self.root, marker)
        except (OSError, CheckpointError) as error:
            log.warning("Could not remove the attempt under %s; a later save will: %s", self._prefix.url, error)
