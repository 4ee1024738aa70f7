"""Reading without a state to load into: lazy numpy arrays, and a Zarr store."""
