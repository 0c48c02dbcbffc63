"""Checks that a run fits in memory, and finds the settings with which it would."""

from collections.abc import Iterator
from typing import Any

from quantize.config.settings import Settings
from quantize.engine.cost.footprint import estimate, libraries
from quantize.errors import QuantizeError
from quantize.planning.plan import Plan

_MARGIN = 1.3  # an estimate may be this many times the peak, so only what is beyond that surely does not fit
_SHORTEST = 256  # tokens


def peak_bytes(plan: Plan, settings: Settings, limit: int, ranks: int) -> int:
    """Estimate the run's peak memory, beyond what imported code takes."""
    footprint = estimate(plan, settings, limit, ranks, with_fixtures=False)  # they give way by themselves
    return max(footprint.memory, footprint.scoring_memory) - libraries(plan, settings)


def check_memory(plan: Plan, settings: Settings, limit: int, ranks: int, free: int) -> list[str]:
    """Refuse a run that cannot fit in `free` bytes, and warn of one that may not."""
    needed = peak_bytes(plan, settings, limit, ranks)
    if needed <= free:
        return []
    figures = f"about {needed / 1e9:,.2f} GB of memory on {settings.device}, and {free / 1e9:,.2f} GB are free"
    advice = _advice(plan, settings, limit, ranks, free)
    if needed > _MARGIN * free:
        raise QuantizeError(f"The run needs {figures}. {advice}")
    return [f"The run may not fit: it needs {figures}. {advice}"]


def _advice(plan: Plan, settings: Settings, limit: int, ranks: int, free: int) -> str:
    """Name the fewest changes of settings that make the run fit, trying the cheapest first."""
    changes: dict[str, Any] = {}

    def needed(changes: dict[str, Any]) -> int:
        return peak_bytes(plan, _changed(settings, changes), 0 if "memory_limit" in changes else limit, ranks)

    for key, value in _changes(settings):
        changes[key] = value
        if needed(changes) <= free:
            for tried in list(changes):
                rest = {key: value for key, value in changes.items() if key != tried}
                changes = rest if needed(rest) <= free else changes
            if "memory_limit" in changes:
                changes["memory_limit"] = f"{(free - needed(changes)) // 10**6}MB"
            return f"It would fit with {' '.join(f'{key}={value}' for key, value in changes.items())}."
    is_fitted = any(choice.chain.needs_data for choice in plan.distinct_choices)
    other = "use recipe.calibrator=mse, which holds no moments, or " if is_fitted else ""
    return f"A layer's weights are too large for any setting to help: {other}find more memory."


def _changes(settings: Settings) -> Iterator[tuple[str, Any]]:
    yield "memory_limit", 0
    yield "calib.batch_size", 1
    for key, length in (("eval.seq_len", settings.eval.seq_len), ("calib.seq_len", settings.calib.seq_len or 0)):
        while (length := length // 2) >= _SHORTEST:
            yield key, length
    yield "compute_dtype", "bfloat16"
    yield "eval.enabled", "false"


def _changed(settings: Settings, changes: dict[str, Any]) -> Settings:
    for key, given in changes.items():
        group, _, name = key.rpartition(".")
        value = given if given != "false" else False
        update = {group: getattr(settings, group).model_copy(update={name: value})} if group else {name: value}
        settings = settings.model_copy(update=update)
    return settings
