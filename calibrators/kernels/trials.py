"""Works out the steps and offsets that a `Rule` tries. The reference is `formats/trials.py`.

A work item is 16 blocks, a lane for each.
"""

from typing import Any

from torch import Tensor

from calibrators.kernels.elements import SIGN, at_least, at_most, floats_at, round_to_grid, size_of, store_floats
from calibrators.kernels.lanes import LANES, VECTOR_BYTES, Floats, bits_of, float_at, floats, from_bits, where
from calibrators.kernels.launch import Kernel, arguments, inlined, real
from calibrators.kernels.rule import PEAK, RANGE, RANGE_FROM_ZERO, RANGE_WITH_ZERO_POINT, SIGNED_PEAK, Rule, table
from calibrators.numerics import Grid


def rule_arguments(rule: Rule, codes: Grid, like: Tensor) -> tuple[Tensor | int | float, ...]:
    """Return the 15 arguments that `read_rule` turns back into a rule."""
    return len(rule.trials), rule.measure, table(rule, like.device), *codes, *rule.steps, *rule.offsets


def stored_steps(low: Tensor, high: Tensor, units: Tensor, rule: Rule, codes: Grid) -> Tensor:
    result, blocks = low.new_empty((1 + rule.has_offsets, len(rule.trials), *low.shape)), low.numel()
    tensors = low.contiguous(), high.contiguous(), units.contiguous(), result
    _stored_steps(-(-blocks // LANES), LANES * len(rule.trials), *rule_arguments(rule, codes, low), blocks, *tensors)
    return result


@inlined
def read_grid(words: Any) -> Any:
    return words[0], real(words[1]), real(words[2]), real(words[3])


@inlined
def read_rule(words: Any) -> Any:
    """Return the number of trials, the measure, the table's address, and the grids of codes, steps and offsets."""
    return words[0], words[1], words[2], read_grid(words[3:7]), read_grid(words[7:11]), read_grid(words[11:15])


@inlined
def read_units(address: int, stride: int, count: int) -> tuple[Floats, Floats, Floats]:
    return floats_at(address, count), floats_at(address + stride, count), floats_at(address + 2 * stride, count)


@inlined
def _negated(x: Floats) -> Floats:
    return from_bits(bits_of(x) + SIGN)


@inlined
def _moved(size: Floats, move: int, grid: Any) -> Floats:
    bits = where(size < grid[1], bits_of(size + grid[1]) - (1 << 23), bits_of(size)) + (move << (23 - grid[0]))
    return where(from_bits(bits) < grid[1], from_bits(bits + (1 << 23)) - grid[1], from_bits(bits))


@inlined
def trial(rule: Any, index: int, low: Floats, high: Floats, units: Any) -> tuple[Floats, Floats]:
    """Return the step and offset of one trial."""
    _, kind, trials, codes, step_grid, offset_grid = rule
    unit, offset_unit, least = units
    entry = trials + 12 * index
    divisor, move, trim = float_at(entry), float_at(entry + 4), float_at(entry + 8)
    if kind in (PEAK, SIGNED_PEAK):
        measure = where(_negated(low) > high, _negated(low) if kind == PEAK else low, high)
    else:
        low = at_most(low, 0.0) if kind >= RANGE_FROM_ZERO else low
        measure = (at_least(high, 0.0) if kind == RANGE_WITH_ZERO_POINT else high) - low
    exact = measure / divisor
    nearest = round_to_grid(exact / unit, step_grid)
    size = size_of(nearest)
    size = _moved(where(size > least, size, least), int(move), step_grid)
    size = where(size > least, size, least)
    step = round_to_grid(where(nearest < 0.0, _negated(size), size), step_grid) * unit
    if kind < RANGE:
        return step, floats(0.0)
    offset = low + exact * trim + (exact - step) * ((codes[3] - codes[2]) / 2) - step * codes[2]
    offset_unit = _negated(step) if kind == RANGE_WITH_ZERO_POINT else offset_unit
    return step, round_to_grid(offset / offset_unit, offset_grid) * offset_unit + 0.0


@Kernel
def _stored_steps(first: int, last: int, job: Any) -> None:
    words = arguments(job, 20)
    rule, (blocks, lows, highs, all_units, result) = read_rule(words), words[15:]
    for item in range(first, last):
        at, count = item * VECTOR_BYTES, blocks - item * LANES
        low, high = floats_at(lows + at, count), floats_at(highs + at, count)
        units = read_units(all_units + at, 4 * blocks, count)
        for index in range(rule[0]):
            step, offset = trial(rule, index, low, high, units)
            store_floats(result + 4 * index * blocks + at, count, step)
            if rule[1] >= RANGE:
                store_floats(result + 4 * (rule[0] + index) * blocks + at, count, offset)
