"""GPU kernels, in Triton. Each gives the bytes of its torch reference.

Importing a module here imports Triton, so only `calibrators.kernels.gpu` does it, when it first needs a kernel.
"""
