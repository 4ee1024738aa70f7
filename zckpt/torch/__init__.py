"""Adapters for torch's own checkpoint interfaces. Importing this package imports torch."""
