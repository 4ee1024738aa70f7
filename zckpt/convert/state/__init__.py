"""A state on its way from one format to another, with its tensors still on disk."""
