"""Lends a Python caller's objects to one call, under names that settings can hold in place of paths."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath
from types import MappingProxyType
from typing import Any

from quantize.errors import QuantizeError

_ENDING = " in memory"
_lent = ContextVar[Mapping[str, object]]("lent", default=MappingProxyType({}))


def name_for(title: str) -> str:
    return title + _ENDING


@contextmanager
def lend(name: str, thing: object) -> Iterator[str]:
    """Let `borrow` find `thing` until the block ends. `name` comes from `name_for`, and is yielded."""
    token = _lent.set({**_lent.get(), name: thing})
    try:
        yield name
    finally:
        _lent.reset(token)


def is_lent(name: object) -> bool:
    return str(name) in _lent.get()


def was_lent(name: str | None) -> bool:
    """Tell whether a manifest's name is that of a lent object. A folder's is absolute, and a hub id has no spaces."""
    return name is not None and name.endswith(_ENDING) and not PurePath(name).is_absolute()


def borrow(name: object) -> Any:
    if not is_lent(name):
        raise QuantizeError(f"{name} was a Python program's, and has no files. Save it, and give that path.")
    return _lent.get()[str(name)]
