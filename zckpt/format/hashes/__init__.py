"""The digests in C, and the choice of the kernels to use. `hashes.h` is the place to start."""
