"""The version of this package. The format has its own, in `format.manifest`."""

__version__ = "1.0.0"
