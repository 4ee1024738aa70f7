"""What a load, `zckpt.open` and the tools read from, whatever its format."""
