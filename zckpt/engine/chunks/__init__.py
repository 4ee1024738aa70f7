"""Chunk bytes on their way to and from a storage, with their digests."""
