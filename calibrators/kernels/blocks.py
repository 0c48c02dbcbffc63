"""What the kernels of error feedback do with one block of columns, for 16 rows of the weight, one to a lane.

A *block* is (its size, the address of its values, that of its part of the transposed factor, the bytes in a row of
that).
"""

from typing import Any

from calibrators.kernels.elements import floats_at, store_floats
from calibrators.kernels.lanes import LANES, VECTOR_BYTES, Floats, float_at, floats, where
from calibrators.kernels.launch import inlined


@inlined
def vector_at(address: int, index: int) -> Floats:
    return floats_at(address + index * VECTOR_BYTES, LANES)


@inlined
def put(address: int, index: int, x: Floats) -> None:
    store_floats(address + index * VECTOR_BYTES, LANES, x)


@inlined
def weight_of(block: Any, i: int) -> Floats:
    return floats(floats(1.0) / float_at(block[2] + i * (block[3] + 4)))


@inlined
def fed_value(block: Any, errors: int, i: int) -> Floats:
    """Return value `i` of the block, once it has made up for the errors of those before it."""
    x = vector_at(block[1], i)
    for j in range(i):
        x = x - vector_at(errors, j) * float_at(block[2] + i * block[3] + 4 * j)
    return x


@inlined
def loss_of(block: Any, old: int, stride: int, count: int, errors: int) -> Floats:
    """Return the loss of rounding the block to the values at `old`."""
    loss = floats(0.0)
    for i in range(block[0]):
        error = (fed_value(block, errors, i) - floats_at(old + i * stride, count)) * weight_of(block, i)
        put(errors, i, error)
        loss = loss + error * error
    return loss


@inlined
def feed(block: Any, fed: int, earlier: int) -> None:
    """Take from the block's values what the panel's `earlier` columns feed forward."""
    size, values, factor, stride = block
    pulls = factor - 4 * earlier
    for a in range(0, size, 4):
        b, c, d = min(a + 1, size - 1), min(a + 2, size - 1), min(a + 3, size - 1)
        x_a, x_b, x_c, x_d = vector_at(values, a), vector_at(values, b), vector_at(values, c), vector_at(values, d)
        for j in range(earlier):
            error, at = vector_at(fed, j), pulls + 4 * j
            x_a, x_b = x_a - error * float_at(at + a * stride), x_b - error * float_at(at + b * stride)
            x_c, x_d = x_c - error * float_at(at + c * stride), x_d - error * float_at(at + d * stride)
        put(values, a, x_a)
        put(values, b, x_b)
        put(values, c, x_c)
        put(values, d, x_d)


@inlined
def keep_if_better(block: Any, old: int, stride: int, count: int, errors: int, is_better: Any, step: Floats) -> Floats:
    """Restore the values at `old` in the other rows, whose step becomes zero. `errors` gets how far each has moved."""
    for i in range(block[0]):
        kept = floats_at(old + i * stride, count)
        put(block[1], i, where(is_better, vector_at(block[1], i), kept))
        put(errors, i, vector_at(block[1], i) - kept)
    return where(is_better, step, 0.0)


@inlined
def store_block(block: Any, errors: int, panel: int, fed: int, stride: int, count: int) -> None:
    for i in range(block[0]):
        store_floats(panel + i * stride, count, vector_at(block[1], i))
        store_floats(fed + i * stride, count, vector_at(errors, i))
