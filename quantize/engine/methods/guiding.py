"""Measures the moments and the guides of one dense group, for a calibrator that is guided."""

import math

import torch
from torch import Tensor

from calibrators.solvers.guided import Guide
from calibrators.solvers.smooth import levels
from quantize.engine.replay.input_stats import InputStats, runs_kept_out
from quantize.engine.replay.stages import PairedStage
from quantize.planning.attention import head_size
from quantize.planning.work import GRADIENT_TOKENS
from quantize.source.matrices import Matrix, text_config

_HEAD = 64  # rows that are taken for a head, where the model's own heads do not divide a matrix


def measure(stage: PairedStage) -> tuple[InputStats, dict[Matrix, Guide]]:
    """With all ranks. The guides are pooled, and for the matrices as any rescaling leaves them."""
    (group,), stats = stage.groups, InputStats(holds_out=True)
    residual = _add_pairs(stage, stats)
    if residual is not None and (factors := stage.layer.rescaling.columns.get(group[0].name)) is not None:
        residual /= factors
    sensitivities = _sensitivities(stage)
    return stats, {matrix: Guide(_finite(residual), _finite(sensitivities.get(matrix))) for matrix in group}


def _add_pairs(stage: PairedStage, stats: InputStats) -> Tensor | None:
    """Gives `Guide.residual`. No token counts for much more than the usual one."""
    matrix, device = stage.groups[0][0], stage.layer.run.compute.device
    sums, counts = None, torch.zeros(2, 1, 1, device=device)
    for pair, error in stage.pairs_and_errors():
        served, source = (x.flatten(0, -2) for x in pair)
        level = levels(source).to(source.dtype)
        stats.add(served := served * level, source * level)
        if error is None:
            continue
        error = error.flatten(0, -2) * level
        error *= levels(error)
        sums = torch.zeros(2, *matrix.shape, device=device) if sums is None else sums
        kept_out = runs_kept_out(len(served))
        for total, count, mask in zip(sums, counts, (~kept_out, kept_out), strict=True):
            picks = mask.nonzero()[:, 0].to(device, non_blocking=True)
            total.addmm_(error[picks].T, served[picks].float())
            count += len(picks)
    if not any(stage.ranks.gather(sums is not None)):
        return None
    sums = torch.zeros(2, *matrix.shape, device=device) if sums is None else sums
    stage.ranks.reduce(sums)
    stage.ranks.reduce(counts)
    return sums.div_(counts.clamp_(min=1))


def _sensitivities(stage: PairedStage) -> dict[Matrix, Tensor]:
    """Only the inputs of attention gain: elsewhere, what a layer does with one row's error says little of another's."""
    (group,), run = stage.groups, stage.layer.run
    config = text_config(run.plan.source.config)
    is_output = len(group) == 1 and group[0].shape[0] in (config.get("hidden_size"), config.get("n_embd"))
    if group[0].role != "attention" or is_output:
        return {}
    head, own, tokens = head_size(run.plan.source) or _HEAD, dict[str, Tensor](), 0
    for batch in stage.gradients():
        for matrix, gradient in batch.items():
            g = gradient.flatten(0, -2).float()
            if (factors := stage.layer.rescaling.rows.get(matrix.name)) is not None:
                g = g * factors
            g = g * torch.linalg.vector_norm(g, dim=1, keepdim=True).clamp_(min=1e-20).rsqrt_()
            by_head = g.unflatten(1, (-1, math.gcd(g.shape[1], _HEAD) if g.shape[1] % head else head)).transpose(0, 1)
            own[matrix.name] = own.get(matrix.name, 0) + by_head.mT @ by_head
        tokens += max((gradient.shape[:-1].numel() for gradient in batch.values()), default=0)
        if tokens * stage.ranks.size >= GRADIENT_TOKENS:
            break
    parts = stage.ranks.gather({name: one.cpu() for name, one in own.items()})
    found = {matrix: [part[matrix.name] for part in parts if matrix.name in part] for matrix in group}
    return {matrix: torch.stack(some).sum(0).to(run.compute.device) for matrix, some in found.items() if some}


def _finite(values: Tensor | None) -> Tensor | None:
    return values if values is not None and values.isfinite().all() else None
