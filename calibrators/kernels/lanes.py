"""Vectors of 16 lanes for numba, lowered straight to LLVM's vector instructions.

LLVM splits them to fit the machine (one AVX-512 register, two of AVX2, four of NEON), so nothing depends on its
auto-vectoriser. No instruction carries a fast-math flag: every lane is rounded as IEEE 754 says, on any CPU.

Python's operators work lane by lane, and a scalar operand is repeated in each lane. Addresses are plain integers.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from calibrators.kernels.launch import primitive

LANES = 16
VECTOR_BYTES = 4 * LANES

# For annotations only: inside a kernel these are the numba types below.
Floats: TypeAlias = Any
Ints: TypeAlias = Any

_I8, _I16, _I32, _I64 = (ir.IntType(width) for width in (8, 16, 32, 64))


class _Vector(types.Type):
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(f"{lane}x{LANES}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.lane).get_value_type(), LANES))


_FLOATS, _INTS, _MASK = _Vector(types.float32), _Vector(types.int32), _Vector(types.boolean)
_FLOATS_IR, _INTS_IR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)


def _shuffle(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(order)), order))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, vector: _Vector) -> Any:
    if given == vector:
        return value
    blank = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, given, vector.lane), _I32(0))
    return _shuffle(builder, first, blank, [0] * LANES)


def _common(*operands: Any) -> Any:
    """Return the single vector type among operands that are otherwise numbers, or None."""
    vectors = {operand for operand in operands if not isinstance(operand, types.Number)}
    return vectors.pop() if len(vectors) == 1 and vectors <= {_FLOATS, _INTS, _MASK} else None


def _operator(function: Any, for_floats: str | None, for_ints: str | None, comparison: str | None = None) -> None:
    def typer(a: Any, b: Any) -> Any:
        vector = _common(a, b)
        if vector is None or (for_floats if vector == _FLOATS else for_ints) is None:
            return None
        return _MASK if comparison else vector

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _common(*signature.args)
        a, b = (_as_vector(context, builder, v, t, vector) for v, t in zip(values, signature.args, strict=True))
        emit = getattr(builder, str(for_floats if vector == _FLOATS else for_ints))
        return emit(comparison, a, b) if comparison else emit(a, b)

    type_callable(function)(lambda context: typer)
    for operands in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(function, *operands)(lower)


_operator(operator.add, "fadd", "add")
_operator(operator.sub, "fsub", "sub")
_operator(operator.mul, "fmul", "mul")
_operator(operator.truediv, "fdiv", None)
_operator(operator.and_, None, "and_")
_operator(operator.or_, None, "or_")
_operator(operator.xor, None, "xor")
_operator(operator.lshift, None, "shl")
_operator(operator.rshift, None, "lshr")  # shifts in zeros
_operator(operator.lt, "fcmp_ordered", "icmp_signed", "<")
_operator(operator.le, "fcmp_ordered", "icmp_signed", "<=")
_operator(operator.gt, "fcmp_ordered", "icmp_signed", ">")
_operator(operator.ge, "fcmp_ordered", "icmp_signed", ">=")
_operator(operator.eq, "fcmp_ordered", "icmp_signed", "==")


def _unary(result: Any, operand: Any, emit: Callable[[Any, Any], Any]) -> Any:
    """Make an intrinsic from `operand` to `result`. A scalar argument is first repeated in each lane."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, _as_vector(context, builder, values[0], signature.args[0], operand))

    def unary(typing: Any, x: Any) -> Any:
        return (result(x), codegen) if x == operand or isinstance(x, types.Number) else None

    return intrinsic(unary)


def _largest_lane(builder: Any, x: Any) -> Any:
    reduce = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_I32, [_INTS_IR]), f"llvm.vector.reduce.smax.v{LANES}i32"
    )
    return builder.call(reduce, [x])


def _square_roots(builder: Any, x: Any) -> Any:
    root = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_FLOATS_IR, [_FLOATS_IR]), f"llvm.sqrt.v{LANES}f32"
    )
    return builder.call(root, [x])


def _sum_of_lanes(builder: Any, x: Any) -> Any:
    """Add the lanes up by halving, as `ordered_sum` does."""
    while (half := x.type.count // 2) > 0:
        x = builder.fadd(*(_shuffle(builder, x, x, list(range(start, start + half))) for start in (0, half)))
    return builder.extract_element(x, _I32(0))


floats = _unary(_FLOATS, _FLOATS, lambda builder, x: x)
ints = _unary(_INTS, _INTS, lambda builder, x: x)
bits_of = _unary(_INTS, _FLOATS, lambda builder, x: builder.bitcast(x, _INTS_IR))
from_bits = _unary(_FLOATS, _INTS, lambda builder, x: builder.bitcast(x, _FLOATS_IR))
to_floats = _unary(_FLOATS, _INTS, lambda builder, x: builder.sitofp(x, _FLOATS_IR))
to_ints = _unary(_INTS, _FLOATS, lambda builder, x: builder.fptosi(x, _INTS_IR))  # toward zero
square_roots = _unary(_FLOATS, _FLOATS, _square_roots)
largest_lane = _unary(types.int32, _INTS, _largest_lane)
sum_of_lanes = _unary(types.float32, _FLOATS, _sum_of_lanes)
any_lane = _unary(
    types.boolean, _MASK, lambda builder, x: builder.icmp_unsigned("!=", builder.bitcast(x, _I16), _I16(0))
)


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    vector = _common(a, b)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        yes, no = (_as_vector(context, builder, values[i], signature.args[i], vector) for i in (1, 2))
        return builder.select(values[0], yes, no)

    return (vector(mask, a, b), codegen) if mask == _MASK and vector is not None else None


# Memory


def _pointer(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


def _copy_lanes(builder: Any, target: Any, source: Any, count: Any, width: int) -> None:
    size = builder.lshr(builder.mul(count, _I64(width)), _I64(3))
    cgutils.raw_memcpy(builder, target, source, size, 1)


def _stored_type(width: int) -> Any:
    return ir.VectorType(_I8, LANES // 2) if width == 4 else ir.VectorType(ir.IntType(width), LANES)


def _memory(width: int) -> tuple[Any, Any]:
    """Make `load(address, count)` and `store(address, count, ints)` for unsigned lanes of `width` bits.

    Only the first `count` lanes touch memory, and the others load as zero. Of two 4-bit lanes the first is low.
    """
    stored = _stored_type(width)
    double_lanes = ir.VectorType(_I64, LANES // 2)
    gap = ir.Constant(double_lanes, [28] * (LANES // 2))  # from a byte's high nibble to the upper lane of a pair

    @primitive(_INTS, types.int64, types.int64)
    def load(builder: Any, address: Any, count: Any) -> Any:
        source = _pointer(builder, address, stored)
        result, padded = cgutils.alloca_once(builder, stored), cgutils.alloca_once(builder, stored)
        with builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(source, align=1), result)
            with part:
                builder.store(ir.Constant(stored, None), padded)
                _copy_lanes(builder, padded, source, count, width)
                builder.store(builder.load(padded), result)
        raw = builder.load(result)
        if width != 4:
            return builder.zext(raw, _INTS_IR)
        wide = builder.zext(raw, double_lanes)
        spread = builder.bitcast(builder.or_(wide, builder.shl(wide, gap)), _INTS_IR)
        return builder.and_(spread, ir.Constant(_INTS_IR, [15] * LANES))

    @primitive(types.void, types.int64, types.int64, _INTS)
    def store(builder: Any, address: Any, count: Any, lanes: Any) -> None:
        target = _pointer(builder, address, stored)
        if width == 4:
            wide = builder.bitcast(lanes, double_lanes)
            lanes = builder.or_(wide, builder.lshr(wide, gap))
        raw, padded = builder.trunc(lanes, stored), cgutils.alloca_once(builder, stored)
        with builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(raw, target, align=1)
            with part:
                builder.store(raw, padded)
                _copy_lanes(builder, target, padded, count, width)

    return load, store


load4, store4 = _memory(4)
load8, store8 = _memory(8)
load16, store16 = _memory(16)
load32, store32 = _memory(32)


def _each_width(builder: Any, bits: Any) -> Iterator[int]:
    """Yield each width from 2 to 8, with the builder in the case of a switch on `bits` that handles it."""
    done = builder.append_basic_block()
    switch = builder.switch(bits, done)
    for width in range(2, 9):
        switch.add_case(_I64(width), block := builder.append_basic_block())
        builder.position_at_end(block)
        yield width
        builder.branch(done)
    builder.position_at_end(done)


def _joins(width: int) -> list[tuple[Any, int, int]]:
    """List the steps that join 16 bytes into a stream, each as (vector type, bits in half a lane, code bits there)."""
    return [(ir.VectorType(ir.IntType(16 << i), 8 >> i), 8 << i, width << i) for i in range(4)]


def _move_upper_codes(builder: Any, x: Any, used: int, origin: int, target: int) -> Any:
    """In each lane keep the `used` low bits, and move the codes that begin at bit `origin` to bit `target`."""
    mask, down, up = (ir.Constant(x.type, [value] * x.type.count) for value in ((1 << used) - 1, origin, target))
    return builder.or_(builder.and_(x, mask), builder.shl(builder.lshr(x, down), up))


@primitive(types.void, types.int64, types.int64, _INTS)
def store_codes(builder: Any, address: Any, bits: Any, lanes: Any) -> None:
    """Store all 16 lanes as a little-endian stream of `bits` each, 2 to 8. No lane may hold more bits."""
    for width in _each_width(builder, bits):
        x = builder.trunc(lanes, _stored_type(8))
        for vector, half, used in _joins(width):
            x = _move_upper_codes(builder, builder.bitcast(x, vector), used, half, used)
        stream = builder.trunc(builder.extract_element(x, _I32(0)), ir.IntType(LANES * width))
        builder.store(stream, _pointer(builder, address, stream.type), align=1)


@primitive(_INTS, types.int64, types.int64)
def load_codes(builder: Any, address: Any, bits: Any) -> Any:
    """Load what `store_codes` has stored."""
    result = cgutils.alloca_once(builder, _INTS_IR, zfill=True)
    for width in _each_width(builder, bits):
        stream = builder.load(_pointer(builder, address, ir.IntType(LANES * width)), align=1)
        x = builder.zext(stream, ir.IntType(LANES * 8))
        for vector, half, used in reversed(_joins(width)):
            x = _move_upper_codes(builder, builder.bitcast(x, vector), used, used, half)
        builder.store(builder.zext(builder.bitcast(x, _stored_type(8)), _INTS_IR), result)
    return builder.load(result)


@primitive(types.float32, types.int64)
def float_at(builder: Any, address: Any) -> Any:
    """Load the single float32 at `address`."""
    return builder.load(_pointer(builder, address, ir.FloatType()), align=1)


@primitive(types.int32, types.int64)
def int_at(builder: Any, address: Any) -> Any:
    """Load the single int32 at `address`."""
    return builder.load(_pointer(builder, address, _I32), align=1)


@primitive(_FLOATS, _FLOATS, _INTS)
def look_up(builder: Any, table: Any, places: Any) -> Any:
    """Return the lanes of `table` that the low four bits of `places` name. AVX-512 does that in one instruction."""
    result, places = ir.Constant(_FLOATS_IR, ir.Undefined), builder.and_(places, ir.Constant(_INTS_IR, [15] * LANES))
    for lane in map(_I32, range(LANES)):
        found = builder.extract_element(table, builder.extract_element(places, lane))
        result = builder.insert_element(result, found, lane)
    return result


@intrinsic(prefer_literal=True)
def squares_on_stack(typing: Any, count: Any) -> Any:
    """Return the address of space for `count` squares of 16 vectors. It lasts until the caller returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array_type = ir.ArrayType(_INTS_IR, LANES * count.literal_value)
        return builder.ptrtoint(cgutils.alloca_once(builder, array_type), _I64)

    return types.int64(count), codegen


@primitive(types.void, types.int64)
def transpose(builder: Any, square: Any) -> None:
    """Transpose the 16 vectors at `square` in place, by four perfect shuffles."""
    half = LANES // 2
    orders = [[lane + side for lane in range(start, start + half) for side in (0, LANES)] for start in (0, half)]
    slots = [_pointer(builder, builder.add(square, _I64(i * VECTOR_BYTES)), _INTS_IR) for i in range(LANES)]
    rows = [builder.load(slot, align=4) for slot in slots]
    for _ in range(4):
        rows = [_shuffle(builder, rows[i], rows[i + half], order) for i in range(half) for order in orders]
    for row, slot in zip(rows, slots, strict=True):
        builder.store(row, slot, align=4)
