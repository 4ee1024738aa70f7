"""Checkpoints in folders of a POSIX file system. Start at `storage`."""
