"""Describes the scales that are tried for a block, as data, so that one kernel serves every format.

`formats/trials.py` is the reference for what a rule means. Importing this compiles nothing.
"""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from calibrators.numerics import Grid, constant

# What a trial divides to get its step. The ranges have offsets too.
PEAK = 0  # the largest magnitude
SIGNED_PEAK = 1  # the value that has it
RANGE = 2
RANGE_FROM_ZERO = 3  # widened to start at zero or below
RANGE_WITH_ZERO_POINT = 4  # widened to hold zero. The offset is minus a whole number of steps


class Trial(NamedTuple):
    divisor: float
    move: int = 0  # how many places the step then moves up its grid
    trim: float = 0.0  # what is cut off the low end of a range, in steps


class Rule(NamedTuple):
    """A stored step is a value of `steps` times the block's unit, and an offset one of `offsets` times its own unit.

    A block's *units* are three float32 values: those two, and the least magnitude on `steps` that it may take.
    """

    measure: int
    trials: tuple[Trial, ...]  # the first wins a tie
    steps: Grid
    offsets: Grid = (0, 0.0, 0.0, 0.0)

    @property
    def has_offsets(self) -> bool:
        return self.measure >= RANGE


@cache
def table(rule: Rule, device: torch.device) -> Tensor:
    """Return the trials as float32 `[trials, 3]`."""
    return constant([value for trial in rule.trials for value in trial], torch.float32, device).view(-1, 3)


class Signs(IntEnum):
    """What a codebook type stores beside each entry."""

    FREE = 0  # a sign for each weight
    EVEN = 1  # seven signs of each eight; the last makes the count of negatives even
    SHIFTED_BLOCKS = 2  # entries have signs of their own, and each block is shifted up or down by `SHIFT` steps
    SHIFTED_VECTORS = 3  # the same, for each vector


SHIFT = 0.125


class Book(NamedTuple):
    """A codebook, as its search reads it. A *cell* is a vector of levels, numbered with the first as its last digit."""

    signs: Signs
    levels: Tensor  # the values that a coordinate can have, rising
    entries: Tensor  # [entries, vector], as indices of levels
    near: Tensor  # [cells, 16]: the entries nearest to each cell, the nearest first
    near_words: Tensor  # those entries' levels, four bits each


class Metric(NamedTuple):
    """What errors cost in each column of a panel, and the steps to try."""

    mixing: Tensor  # [vectors, vector, vector]: an error e in a vector costs |e @ mixing|²
    flips: Tensor  # [columns]: the cost of a unit error in one column alone
    emphasis: Tensor  # [columns]: a block's fourth powers, weighted by this, add up to that of the step to start from
    trials: Tensor  # [trials, 2]: how many sub-scales to move from that step, and the sign to give it
    top: int  # the largest sub-scale s. A step is 2s + 1 units
