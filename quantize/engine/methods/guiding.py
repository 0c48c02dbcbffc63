"""Measures the moments and the guides of one dense group, for a calibrator that is guided."""

import math

import torch
from torch import Tensor

from calibrators.products import roughly
from calibrators.solvers.moments import Guide
from calibrators.solvers.smooth import levels, token_lengths
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Group, LayerProbes
from quantize.engine.store.input_stats import InputStats, runs_kept_out
from quantize.serving.attention import head_size
from quantize.source.matrices import Matrix, text_config

GRADIENT_TOKENS = 4096  # on which the rows of attention are measured
_HEAD = 64  # rows that are taken for a head, where the model's own heads do not divide a matrix


def measure(layer: Layer, group: Group, probes: LayerProbes) -> tuple[InputStats, dict[Matrix, Guide]]:
    """Return the group's statistics, and its pooled guides as any rescaling leaves them. All ranks must call it."""
    stats = InputStats(holds_out=True)
    residual = _add_batches(layer, group[0], probes, stats)
    if residual is not None and (factors := layer.rescaling.columns.get(group[0].name)) is not None:
        residual /= factors
    # They are measured in the source, so all targets that leave the rows as they are have the same.
    known = {} if any(matrix.name in layer.rescaling.rows for matrix in group) else probes.sensitivities
    if (key := tuple(group)) not in known:
        known[key] = _sensitivities(layer, group, probes)
    return stats, {matrix: Guide(_finite(residual), _finite(known[key].get(matrix))) for matrix in group}


class Leveller:
    """Shortens the tokens of one input's batches, so that none counts for much more than the usual one."""

    def __init__(self) -> None:
        self._usual: Tensor | None = None

    def factors(self, x: Tensor) -> Tensor:
        """Return a factor for each token. First tokens may all be massive, so those go by the batch before them."""
        if self._usual is None or x.ndim != 3 or x.shape[1] > 1:
            self._usual = token_lengths(x.flatten(0, -2)).median()
        return levels(x.flatten(0, -2), self._usual)


def _add_batches(layer: Layer, matrix: Matrix, probes: LayerProbes, stats: InputStats) -> Tensor | None:
    """Fill `stats`, and return `Guide.residual`."""
    ranks, device = layer.run.ranks, layer.run.compute.device
    sums, counts = None, torch.zeros(2, 1, 1, device=device)
    inputs, errors = Leveller(), Leveller()
    for batch, error in probes.batches_with_errors():
        # A token is as long as it is in the source, where that is known.
        level = inputs.factors(batch.served if batch.source is None else batch.source).to(batch.served.dtype)
        served = batch.served.flatten(0, -2) * level
        stats.add(served, *(x if x is None else x.flatten(0, -2) * level for x in (batch.source, batch.output)))
        if error is None:
            continue
        error = error * level.view(*error.shape[:-1], 1)
        error = error.flatten(0, -2) * errors.factors(error)
        sums = torch.zeros(2, *matrix.shape, device=device) if sums is None else sums
        kept_out = runs_kept_out(len(served))
        for total, count, mask in zip(sums, counts, (~kept_out, kept_out), strict=True):
            picks = mask.nonzero()[:, 0].to(device, non_blocking=True)
            total += roughly(error[picks]).T @ roughly(served[picks])
            count += len(picks)
    if not any(ranks.gather(sums is not None)):
        return None
    sums = torch.zeros(2, *matrix.shape, device=device) if sums is None else sums
    ranks.reduce(sums)
    ranks.reduce(counts)
    return sums.div_(counts.clamp_(min=1))


def _sensitivities(layer: Layer, group: Group, probes: LayerProbes) -> dict[Matrix, Tensor]:
    """Return `Guide.sensitivity` for the inputs of attention. Elsewhere one row's error says little of another's."""
    run, ranks, config = layer.run, layer.run.ranks, text_config(layer.run.source.config)
    is_output = len(group) == 1 and group[0].shape[0] in (config.get("hidden_size"), config.get("n_embd"))
    if group[0].role != "attention" or is_output:
        return {}
    head, sums, tokens = head_size(run.source) or _HEAD, dict[str, Tensor](), 0
    for batch in probes.gradients():
        for matrix, gradient in batch.items():
            g = gradient.flatten(0, -2).float()
            if (factors := layer.rescaling.rows.get(matrix.name)) is not None:
                g = g * factors
            g = g * torch.linalg.vector_norm(g, dim=1, keepdim=True).clamp_(min=1e-20).rsqrt_()
            by_head = g.unflatten(1, (-1, math.gcd(g.shape[1], _HEAD) if g.shape[1] % head else head)).transpose(0, 1)
            sums[matrix.name] = sums.get(matrix.name, 0) + by_head.mT @ by_head
        tokens += max((gradient.shape[:-1].numel() for gradient in batch.values()), default=0)
        if tokens * ranks.size >= GRADIENT_TOKENS:
            break
    parts = ranks.gather({name: total.cpu() for name, total in sums.items()})
    by_matrix = {matrix: [part[matrix.name] for part in parts if matrix.name in part] for matrix in group}
    return {matrix: torch.stack(totals).sum(0).to(run.compute.device) for matrix, totals in by_matrix.items() if totals}


def _finite(values: Tensor | None) -> Tensor | None:
    return values if values is not None and values.isfinite().all() else None
