"""The engine's communicator on torch.distributed."""
