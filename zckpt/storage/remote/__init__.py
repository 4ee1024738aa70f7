"""Checkpoints under a prefix of an object store. Start at `storage`."""
