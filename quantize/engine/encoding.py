"""Quantizes a fused group's matrices together, from what the data has shown so far."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.api import pick
from calibrators.calibrator import Calibrator
from calibrators.moments import Moments
from calibrators.mse import Mse
from calibrators.registry import Chain
from quantize.engine.experts import ExpertBlock, Read
from quantize.engine.ranks import Team
from quantize.engine.record import ModuleRecord, Record, Sink
from quantize.engine.smoothing import FEWEST_TOKENS, Smoother
from quantize.engine.statistics import Seen, Statistics
from quantize.errors import QuantizeError, some
from quantize.planning.names import condense
from quantize.planning.plan import Choice, Plan
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak

_ROWS_MEASURED = 256
_NO_MOMENTS = "it saw too few tokens, or inputs too large to measure"
_ONE_SCALE = "it shares its one scale with the rest of its fused group"
_NO_BETTER = "it did no better than mse on tokens kept out of the fit"


class GroupEncoder:
    def __init__(
        self,
        plan: Plan,
        statistics: Statistics,
        sink: Sink,
        device: torch.device,
        team: Team,
        advance: Callable[[float], None],
    ) -> None:
        self.plan, self.statistics, self.team, self.record = plan, statistics, team, Record()
        self.smoother = Smoother(plan, statistics, sink, self.record, device, team)
        self._sink, self._device, self._advance = sink, device, advance
        self._elsewhere: set[str] = set()  # matrices that other ranks have taken
        self._unannounced: list[str] = []

    def reads_moments(self, matrix: Matrix) -> bool:
        """Whether any calibrator of the matrix's group does."""
        return any(self.plan.choices[one.name].chain.reads_moments for one in self.plan.groups.get(matrix.group, ()))

    def watch(self, matrices: Iterable[Matrix]) -> None:
        """Have the statistics record the moments that these matrices' calibrators read."""
        for matrix in filter(self.reads_moments, matrices):
            self.statistics.watch(self.plan.groups[matrix.group][0].name, holds_out=True)

    def is_due(self, matrix: Matrix) -> bool:
        name = matrix.name
        return name in self.plan.choices and name not in self.record.modules and name not in self._elsewhere

    def enter_block(self, block: ExpertBlock) -> None:
        self.smoother.settle(filter(self.is_due, self.plan.source.expert_blocks[block.name]))

    def encode(self, matrices: Iterable[Matrix], read: Read) -> None:
        """On this rank alone, which has seen all of their inputs: quantize the groups of those that are due."""
        for matrix in filter(self.is_due, matrices):
            group = self.plan.groups[matrix.group]
            self._encode_group(group, read, self.statistics.take(group[0].name, holds_out=True))

    def fit(self, matrix: Matrix, read: Read, seen: Seen) -> dict[str, Tensor]:
        """Quantize a matrix's group on these inputs. Gives the decoded weights, with AWQ's factors undone."""
        group = self.plan.groups[matrix.group] if self.is_due(matrix) else []
        found = self._encode_group(group, read, seen) if group else {}
        return {member.name: self.smoother.undone(member, one.dequantize()) for member, one in found.items()}

    def fit_together(self, matrix: Matrix, seen: Seen) -> dict[str, Tensor]:
        """`fit`, where each rank has seen a part of the inputs and needs the result."""
        seen.pool(self.team, self._device)
        group = self.plan.groups[matrix.group]
        if self.team.leads:
            decoded = {name: one.contiguous() for name, one in self.fit(matrix, self.plan.source.read, seen).items()}
        else:
            decoded = {member.name: torch.empty(member.shape, device=self._device) for member in group}
            self._elsewhere.update(decoded)
        for weight in decoded.values():
            self.team.copy(weight, 0)
        return decoded

    def finish(self, matrices: Iterable[Matrix]) -> None:
        """With all ranks, quantize what is still due of matrices that all of the data has passed."""
        self._announce()
        due = list(filter(self.is_due, matrices))
        groups = [self.plan.groups[name] for name in dict.fromkeys(matrix.group for matrix in due)]
        self.smoother.settle(member for group in groups for member in group)
        work = [(group, self.statistics.take(group[0].name, holds_out=True)) for group in groups]
        for watched in (seen for _, seen in work if seen):
            watched.pool(self.team, self._device)
        for group, seen in self.team.mine(work, lambda one: sum(math.prod(member.shape) for member in one[0])):
            self._encode_group(group, self.plan.source.read, seen)
        self.smoother.flush()

    def require_inputs(self, matrices: Iterable[Matrix]) -> None:
        """Raise if one of these needs an input scale, and no data has reached it."""
        choices, seen = self.plan.choices, self.statistics.input_amax
        static = (m.name for m in matrices if m.name in choices and choices[m.name].scheme.activations == "static")
        if idle := [name for name in static if name not in seen]:
            raise no_data(
                idle, "no calibration sample reached them, or the model uses their weights without calling them"
            )

    def _announce(self) -> None:
        self._elsewhere.update(name for names in self.team.gather(self._unannounced) for name in names)
        self._unannounced = []

    def _encode_group(self, group: list[Matrix], read: Read, seen: Seen | None) -> dict[Matrix, Quantized]:
        choices = {matrix: self.plan.choices[matrix.name] for matrix in group}
        weights = {matrix: self._as_stored(matrix, self.smoother.rescaled(matrix, read)) for matrix in group}
        peaks = {matrix: peak(weight) for matrix, weight in weights.items()}
        # Engines keep one tensor scale for a fused matrix, and do not rescale its parts.
        sharing = [matrix for matrix in group if choices[matrix].scheme.shares_tensor_scale]
        shared = max((peaks[matrix] * choices[matrix].chain.last.headroom for matrix in sharing), default=0)
        moments, held_out = _usable(seen, self.smoother.factors(group[0]))
        as_one = [m for m in group if choices[m].scheme.name == "fp8" and self.plan.recipe.share_fp8_scales]
        peaks |= dict.fromkeys(as_one, max((peaks[matrix] for matrix in as_one), default=0))
        results = {}
        joined: dict[Matrix, tuple[Quantized, Calibrator, str | None]] = {}
        for matrix, weight in weights.items():
            choice, amax = choices[matrix], shared if matrix in sharing else peaks[matrix]
            try:
                if matrix in as_one and len(as_one) > 1:
                    joined = joined or _calibrate_as_one({one: weights[one] for one in as_one}, choices, amax)
                    quantized, last, refusal = joined[matrix]
                else:
                    quantized, last, refusal = _calibrate(weight, choice, amax, moments, held_out)
            except ValueError as error:
                raise QuantizeError(f"{matrix.name}: {error}.") from error
            self._sink.weight(matrix, choice, quantized)
            results[matrix] = quantized
            is_rescaled = (
                self.smoother.factors(matrix) is not None if choice.chain.folds else choice.chain.awq and not refusal
            )
            unscaled = self.smoother.reason(matrix) if choice.chain.folds and not is_rescaled else None
            self.record.modules[matrix.name] = ModuleRecord(
                calibrator=Chain(is_rescaled, last).label,
                weight_amax=amax,
                error=_relative_error(quantized.dequantize(), weight),
                fallback="; ".join(filter(None, (unscaled, refusal))) or None,
            )
            self._unannounced.append(matrix.name)
            self._advance(weight.numel() * self.team.size)
        return results

    def _as_stored(self, matrix: Matrix, weight: Tensor) -> Tensor:
        """Integer scales take the weight's dtype, which for an FP8 source is that of the rest of the output."""
        is_integer = self.plan.choices[matrix.name].scheme.name == "int"
        dtype = self.plan.source.tensors[matrix.tensor].dtype if is_integer else weight.dtype
        return weight.to(self._device, torch.float32 if dtype == torch.float64 else dtype)


def _usable(seen: Seen | None, factors: Tensor | None) -> tuple[Moments | None, Moments | None]:
    """The moments to fit on and those to check on, for the input as AWQ leaves it."""
    if not (seen and seen.moments and seen.held_out) or seen.moments.tokens < FEWEST_TOKENS:
        return None, None
    if not seen.held_out.tokens:
        return None, None
    if not (seen.moments.is_finite and seen.held_out.is_finite):
        return None, None
    if factors is None:
        return seen.moments, seen.held_out
    return seen.moments.divided(factors), seen.held_out.divided(factors)


def _calibrate(
    weight: Tensor, choice: Choice, amax: float, moments: Moments | None, held_out: Moments | None
) -> tuple[Quantized, Calibrator, str | None]:
    """The result, the calibrator that made it, and why that is not quite what the rule asked for."""
    last, scheme = choice.chain.last, choice.scheme
    if not last.needs_data:
        wanted = choice.chain.reads_moments
        return (
            pick(weight, scheme, last, amax, moments if wanted else None),
            last,
            _NO_MOMENTS if wanted and not moments else None,
        )
    plain = pick(weight, scheme, Mse(), amax, None)
    if moments is None or held_out is None:
        return plain, Mse(), _NO_MOMENTS
    try:
        fitted = pick(weight, scheme, last, amax, moments)
    except ValueError as error:
        return plain, Mse(), str(error)
    if held_out.prefers(fitted.dequantize(), plain.dequantize(), weight.float()):
        return fitted, last, None
    return plain, Mse(), _NO_BETTER


def _calibrate_as_one(
    weights: Mapping[Matrix, Tensor], choices: Mapping[Matrix, Choice], amax: float
) -> dict[Matrix, tuple[Quantized, Calibrator, str | None]]:
    """The parts of a fused matrix under one scale, which is searched for if any part's rule asks for that."""
    asked = {matrix: choices[matrix].chain.last for matrix in weights}
    last = next((one for one in asked.values() if isinstance(one, Mse)), next(iter(asked.values())))
    whole = pick(torch.cat(list(weights.values())), choices[next(iter(weights))].scheme, last, amax, None)
    parts = whole.codes.split([len(weight) for weight in weights.values()])
    return {
        matrix: (replace(whole, shape=codes.shape, codes=codes), last, None if asked[matrix] == last else _ONE_SCALE)
        for matrix, codes in zip(weights, parts, strict=True)
    }


def _relative_error(decoded: Tensor, weight: Tensor) -> float:
    """Uses up `decoded`."""
    size = miss = 0.0
    for ours, theirs in zip(decoded.split(_ROWS_MEASURED), weight.split(_ROWS_MEASURED), strict=True):
        exact = theirs.float()
        size += torch.linalg.vector_norm(exact).item() ** 2
        miss += torch.linalg.vector_norm(ours.sub_(exact)).item() ** 2
    return round(math.sqrt(miss / size), 6) if size else 0.0


def no_data(names: list[str], why: str) -> QuantizeError:
    return QuantizeError(
        f"{some(condense(names))} need calibrated input scales, but {why}. "
        "Add data that reaches them, or a rule that gives them scheme none, or one that needs no data, such as mxfp8."
    )
