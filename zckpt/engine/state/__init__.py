"""The user's state as the engine sees it: tensors, their memory, and the objects that hold them."""
