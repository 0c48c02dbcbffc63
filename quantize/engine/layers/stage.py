"""A stage is a set of a layer's matrices that can be fitted now, with their inputs in batches of one form."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from quantize.engine.model.experts import ExpertBlock, Projections, Read
from quantize.engine.passes.dispatch import ExpertBatch, TokenDispatch
from quantize.engine.ranks import Communicator
from quantize.source.matrices import Matrix

Group = Sequence[Matrix]  # the matrices to quantize that an engine fuses into one, and that so read one input
Sensitivities = dict[tuple[Matrix, ...], dict[Matrix, Tensor]]  # by group


class InputBatch(NamedTuple):
    """Some of the tokens that reach a group, `[..., in]`."""

    served: Tensor  # as the quantized matrix will get them: after those before it, and rounded as its scheme says
    source: Tensor | None = None  # the same tokens in the source. None without a quantized stream: they are `served`
    weight: Tensor | None = None  # the tokens' routing weights, [tokens, 1]. None outside an expert
    output: Tensor | None = None  # in place of `source`: what the group's one matrix made of them there, without bias


class LayerProbes(NamedTuple):
    """These functions run the rest of the layer, to show what becomes of one group's output."""

    # Each batch with the residual stream's error, in units of the group's output, if that is the last thing added.
    batches_with_errors: Callable[[], Iterator[tuple[InputBatch, Tensor | None]]]
    # For each batch and matrix, [..., out] gradients of a random direction in the output of the part that it is in.
    gradients: Callable[[], Iterator[dict[Matrix, Tensor]]]
    sensitivities: Sensitivities  # what the first target to ask has made of those, for all targets


@dataclass(frozen=True)
class Expert:
    """One routed expert, while it is in memory."""

    matrices: Sequence[Matrix]
    read: Read
    tokens: Mapping[TokenDispatch, ExpertBatch] = field(default_factory=dict)  # that each stream routes to it


@dataclass
class Stage:
    """The groups of a stage do not depend on each other, so they can be fitted in any order."""

    groups: Sequence[Group]
    ranks: Communicator  # those that are at this stage together, each with its part of the inputs
    read: Read  # gives a matrix as it is in the source
    batches: Callable[[Group], Iterable[InputBatch]] = lambda group: ()  # none, if the layer cannot be run again
    is_sequential: bool = False  # the quantized stream has reached it, and waits there for its result
    expert: Projections | None = None  # set if it is one routed expert, on the rank that has all of its tokens
    expert_tokens: int = 0  # how many those are
    block: ExpertBlock | None = None  # set just before a block's experts: it has no groups, but all of their tokens
    probes: LayerProbes | None = None  # set if it is one sequential group outside the experts
