"""Tunes the C heap where it is glibc's, and does nothing elsewhere."""

import ctypes
import sys

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of mallopt


def reuse_freed_memory() -> None:
    """Keep a batch's freed temporaries in the heap, so that the next batch need not fault their pages in again."""
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**30)


def trim() -> None:
    """Give back what is free, so that holes in the heap do not add up over a model's layers."""
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
