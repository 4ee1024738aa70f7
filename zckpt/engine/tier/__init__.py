"""The local tier: checkpoints on the nodes' own disks, with each file on several nodes."""
