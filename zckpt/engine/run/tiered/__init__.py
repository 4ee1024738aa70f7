"""What a manager with `local` does in place of its ordinary save and restore. Start at `places`."""
