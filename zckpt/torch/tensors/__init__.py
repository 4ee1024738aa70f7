"""torch's tensors, on any device and in any sharding, as the engine's tensors."""
