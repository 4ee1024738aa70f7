"""The option `derive`: tensors that are slices, transpositions, concatenations or stacks of saved ones."""
