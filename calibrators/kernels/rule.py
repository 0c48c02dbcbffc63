"""Describes the scales that are tried for a block, as data, so that one kernel serves every format.

`formats/trials.py` is the reference for what a rule means. Importing this compiles nothing.
"""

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
