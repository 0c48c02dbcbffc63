"""Compiles kernels on first use, and runs them on torch's own threads.

numba's `parallel=True` starts a second thread pool, and the two then spin against each other whenever kernels
alternate with matrix products. So a kernel is a C function over a range of work items, and is handed to the OpenMP
runtime that torch has loaded. Items are independent, so the thread count cannot change a result.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, wraps
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

_VALUES_A_CHUNK = 1 << 14
_WORDS = types.CPointer(types.int64)

# A job is an array of int64: this header, then the kernel's arguments.
_NEXT, _TOTAL, _CHUNK, _FUNCTION, _ARGUMENTS = range(5)

# For the pieces that kernels are made of.
inlined = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def primitive(result: Any, *operands: Any) -> Callable[[Callable[..., Any]], Any]:
    """Decorate `emit(builder, *values)`, which writes LLVM IR. Kernels call it with the values, of these types."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result == types.void else value

        return intrinsic(wraps(emit)(lambda typing, *given: (result(*operands), codegen)))

    return decorate


class Kernel:
    """Decorates `function(first, last, job)`, which handles work items `first` to `last - 1`."""

    def __init__(self, function: Callable[[int, int, Any], None]) -> None:
        self._function = function

    @cached_property
    def compiled(self) -> Any:
        return _compile(self._function, types.void(types.int64, types.int64, _WORDS))

    def __call__(self, items: int, values_an_item: int, *arguments: Tensor | int | float) -> None:
        """Run over `items` items. A tensor, contiguous and on the CPU, is passed as its address."""
        chunk = max(1, _VALUES_A_CHUNK // values_an_item)
        job = (ctypes.c_int64 * (_ARGUMENTS + len(arguments)))(
            0, items, chunk, self.compiled.address, *map(_word, arguments)
        )
        # The whole team or none of it: libgomp ends the threads that a smaller team leaves out.
        threads = torch.get_num_threads() if items >= 2 * chunk else 1
        if threads == 1:
            self.compiled.ctypes(0, items, job)
        elif (parallel := _openmp_parallel()) is not None:
            parallel(_worker().address, job, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(_worker().ctypes, [job] * threads))


def _word(argument: Tensor | int | float) -> int:
    if isinstance(argument, Tensor):
        if not (argument.is_cpu and argument.is_contiguous()):
            raise ValueError("kernels take contiguous CPU tensors")
        return argument.data_ptr()
    return struct.unpack("q", struct.pack("d", argument))[0] if isinstance(argument, float) else argument


@intrinsic(prefer_literal=True)
def arguments(typing: Any, job: Any, count: Any) -> Any:
    """Return a job's `count` arguments as integers. `real` recovers an argument that was a float."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [builder.load(_slot(builder, values[0], _ARGUMENTS + i)) for i in range(count.literal_value)]
        return context.make_tuple(builder, signature.return_type, words)

    return types.UniTuple(types.int64, count.literal_value)(job, count), codegen


@primitive(types.float32, types.int64)
def real(builder: Any, word: Any) -> Any:
    return builder.fptrunc(builder.bitcast(word, ir.DoubleType()), ir.FloatType())


def _slot(builder: Any, job: Any, index: int) -> Any:
    return builder.gep(job, [ir.IntType(64)(index)])


@primitive(types.int64, _WORDS)
def _claim(builder: Any, job: Any) -> Any:
    """Claim a chunk that no other thread has, and return its first item."""
    chunk = builder.load(_slot(builder, job, _CHUNK))
    return builder.atomic_rmw("add", _slot(builder, job, _NEXT), chunk, "monotonic")


@primitive(types.void, types.int64, types.int64, _WORDS)
def _run(builder: Any, first: Any, last: Any, job: Any) -> None:
    prototype = ir.FunctionType(ir.VoidType(), [first.type, last.type, job.type])
    address = builder.load(_slot(builder, job, _FUNCTION))
    builder.call(builder.inttoptr(address, prototype.as_pointer()), [first, last, job])


def _run_chunks(job: Any) -> None:
    while True:
        first = _claim(job)
        if first >= job[_TOTAL]:
            return
        _run(first, min(first + job[_CHUNK], job[_TOTAL]), job)


@cache
def _worker() -> Any:
    return _compile(_run_chunks, types.void(_WORDS))


@cache
def _openmp_parallel() -> Any:
    """Return `GOMP_parallel` of the OpenMP runtime that torch links to (GNU's, LLVM's or Intel's), or None."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _compile(function: Any, signature: Any) -> Any:
    # numba checks only a function's own file for changes, but names the cache entry after the function.
    function.__qualname__ = f"{function.__name__}_{_source_digest()}"
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):
        # Neither the package's folder nor the user's cache folder can be written.
        return numba.cfunc(signature, error_model="numpy")(function)
