"""Tunes Python's garbage collector, and the C heap where it is glibc's."""

import atexit
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of mallopt
_MANY_OBJECTS = 50_000
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector, around code that may import a large library and that holds no weights.

    Such an import makes a great many objects and hardly any garbage, and the collector would walk them many times.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
                gc.freeze()  # these two calls move them all to the oldest generation, without a walk
                gc.unfreeze()
            gc.enable()


def skip_last_collections() -> None:
    """Spare the program the collections that Python makes as it exits, which walk all that was imported."""
    atexit.register(gc.freeze)


def reuse_freed_memory() -> None:
    """Keep a batch's freed temporaries in the heap, so that the next batch need not fault their pages in again."""
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**30)


def use_huge_pages() -> None:
    """Have torch ask for 2 MB pages for its large tensors: one page fault then does the work of 512.

    torch reads this setting once, when it makes its first tensor.
    """
    if os.access(_HUGE_PAGES, os.R_OK) and "[madvise]" in _HUGE_PAGES.read_text():  # otherwise asking changes nothing
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def trim() -> None:
    """Give back what is free, so that holes in the heap do not add up over a model's layers."""
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
