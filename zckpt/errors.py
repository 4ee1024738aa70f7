"""The errors that zckpt raises. Each message names the tensor, file or rank, and what to do."""

__all__ = [
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointNotFoundError",
    "CorruptCheckpointError",
    "PartialLoadError",
    "ReplicaMismatchError",
    "StateMismatchError",
    "UnsupportedVersionError",
    "WorldSizeMismatchError",
]


class CheckpointError(Exception):
    """The base of every zckpt error. Raised as itself for failed storage and lost ranks."""


class CheckpointNotFoundError(CheckpointError):
    """There is no committed checkpoint at the path."""


class CheckpointExistsError(CheckpointError):
    """The path is taken."""


class CorruptCheckpointError(CheckpointError):
    """A file of the checkpoint is missing, malformed, or does not match its digest."""


class UnsupportedVersionError(CheckpointError):
    """The checkpoint needs a newer reader."""


class WorldSizeMismatchError(CheckpointError):
    """The checkpoint belongs to another number of ranks."""


class StateMismatchError(CheckpointError):
    """The state does not fit the checkpoint, or the ranks' pieces do not fit one another."""


class ReplicaMismatchError(CheckpointError):
    """Several ranks hold different values under one name."""


class PartialLoadError(CheckpointError):
    """A load failed after it began to change the state. The state must not be used."""


class UsageError(CheckpointError, ValueError):
    """An argument makes no sense."""


class UnsupportedValueError(CheckpointError, TypeError):
    """The state holds something that the format cannot store."""


class UnreadableVersionError(UnsupportedVersionError, CorruptCheckpointError):
    """The version field alone was changed after the save: damage that looks like a newer format."""


class MissingManifestError(CorruptCheckpointError, CheckpointNotFoundError):
    """A checkpoint's other files are there, but not its manifest."""
