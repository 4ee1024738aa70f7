"""Ranks that need the same blocks divide the work: one checks the SHA-256, and with `share_reads` fetches for all."""
