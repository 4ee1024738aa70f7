"""A save to the nodes' disks. `protocol` has its phases."""
