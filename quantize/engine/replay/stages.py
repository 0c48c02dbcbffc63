"""The stages of a layer that can be rerun. They differ in the inputs that they can give."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from quantize.engine.model.experts import ExpertBlock, linear
from quantize.engine.replay.dispatch import ExpertBatch
from quantize.engine.replay.layer import Group, Stage
from quantize.source.matrices import Matrix


class Pair(NamedTuple):
    """The same tokens in both streams, [..., in]."""

    served: Tensor  # as the quantized matrix will get them: after those before it, and rounded as its scheme says
    source: Tensor


@dataclass
class DenseStage(Stage):
    """Groups outside the experts. All ranks are at it."""

    rerun: Callable[[Group], Iterator[Tensor]]

    def inputs(self, group: Group) -> Iterator[Tensor]:
        return self.rerun(group)


@dataclass
class PairedStage(DenseStage):
    """One such group, which the quantized stream has reached. The main rank sets it."""

    pairs: Callable[[], Iterator[Pair]]
    # With each pair, the residual stream's error in units of the group's output, if that is the last thing added to it.
    pairs_and_errors: Callable[[], Iterator[tuple[Pair, Tensor | None]]]
    # A batch at a time, by matrix: [..., out] gradients of a random direction in the output of the part that it is in.
    gradients: Callable[[], Iterator[dict[Matrix, Tensor]]]


@dataclass
class BlockStage(Stage):
    """The quantized stream has reached the experts. All ranks are at it, and it has no groups of its own."""

    block: ExpertBlock
    pairs: Callable[[], Iterator[Pair]]  # all of the block's tokens


@dataclass
class ExpertStage(Stage):
    """One expert, on the one rank that has all of its tokens."""

    block: ExpertBlock
    tokens: ExpertBatch

    def inputs(self, group: Group) -> Iterator[Tensor]:
        is_down, product = group[0] == self.block.experts[self.tokens.index]["down"], linear(self.read)
        for chunk in self.tokens.chunks():
            x = chunk.source_inputs()
            yield self.block.hidden(self.tokens.index, x, product) if is_down else x


@dataclass
class PairedExpertStage(ExpertStage):
    """An expert's gate and up, or then its down, on the tokens that the quantized stream routes to it."""

    pair: Callable[[], Pair]
