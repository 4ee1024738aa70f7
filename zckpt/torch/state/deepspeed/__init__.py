"""A live DeepSpeed engine as a value of the state. Nothing here imports DeepSpeed."""
