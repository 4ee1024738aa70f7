"""What `zckpt doctor` needs of torch, having no training script to start the job and make the tensors."""
