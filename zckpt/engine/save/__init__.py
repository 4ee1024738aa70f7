"""Saving, from the ranks' agreement to the commit. Start at `protocol`."""
