"""Ranks acting together: the transport between them, and the votes that end each phase."""
