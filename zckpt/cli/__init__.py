"""The `zckpt` command. Its flags, JSON and exit statuses are public; these modules are not."""

from zckpt.cli.process import main

__all__ = ["main"]
