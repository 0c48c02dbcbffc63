"""A checkpoint as headers and lazy tensors, and what each of its matrices is for."""
