"""Modules, under the names that they have without wrappers. Start at `holder`."""
