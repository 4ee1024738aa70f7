"""A copy of a checkpoint in which every rank sends its own files. Start at `protocol`."""
