"""zckpt behind the checkpoint interfaces of torch.distributed.checkpoint and Lightning."""
