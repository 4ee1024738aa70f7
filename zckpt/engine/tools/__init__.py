"""What one process does with committed checkpoints: verify, compare, measure, copy and reshard."""
