"""The engine's communicator for the ranks of torch.distributed. Start reading at `gloo`."""
