"""The commands that read a checkpoint's chunks and write nothing: `verify`, `stats` and `diff`."""
