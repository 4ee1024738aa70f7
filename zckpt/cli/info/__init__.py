"""`zckpt info`: what a manifest says, as an overview (`overview.py`), for one tensor (`tensor.py`), or as JSON."""

from zckpt.cli.info.command import run_info
from zckpt.cli.info.data import summary

__all__ = ["run_info", "summary"]
