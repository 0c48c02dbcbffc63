"""Kernels: numba for CPUs, and Triton for GPUs. Each gives the bytes of the torch reference in its scheme.

Importing a module here imports numba, so schemes do it only when they first need a kernel.
"""
