"""`data=auto`: the built-in text if it is enough, and otherwise the hub's `production` mix if that can be read."""

import math
from dataclasses import replace

from quantize.config.data import DataSettings
from quantize.config.files import read_yaml
from quantize.config.locations import CONF
from quantize.config.settings import Settings
from quantize.data import Samples
from quantize.data.sampling.mixing import BUILTIN_RAN_OUT
from quantize.engine.tuning.amounts import tokens_asked
from quantize.runs.preparing.demand import Demand
from quantize.runs.preparing.supply import tokens_supplied
from quantize.runs.preparing.tuning_text import tokens_allowed
from quantize.source.files import Files

WITHOUT_NETWORK = (
    "The run will stream its calibration text from the hub. With no network it goes on with the built-in text, for a "
    "higher KL. data=FILE takes your own text, and data=builtin keeps it off the network."
)


def with_enough_data(settings: Settings, model: Files) -> Settings:
    """Return the settings with the data that `auto` stands for. The network is not asked."""
    if not settings.data.auto:
        return settings
    is_enough_to_fit = tokens_supplied(settings, model) >= settings.calib.tokens
    if is_enough_to_fit and tokens_allowed(settings, model) >= tokens_asked(settings):
        return settings
    production = DataSettings.model_validate(read_yaml(CONF / "data" / "production.yaml"))
    return settings.model_copy(update={"data": production.model_copy(update={"auto": True})})


def with_builtin_text(settings: Settings) -> Settings:
    return settings.model_copy(update={"data": DataSettings()})


def describe(settings: Settings, demand: Demand) -> str:
    """Say how much calibration asks for, and from where."""
    calib = settings.calib
    amount = f"{calib.tokens:,} tokens ({calib.samples:,} samples of {calib.seq_len:,})"
    if tuned_on := tokens_asked(settings):
        amount += f", and {tuned_on:,} to tune on,"
    if not settings.data.may_fall_back:
        return f"{amount} of {'the built-in text' if settings.data.is_default else 'the data that you named'}"
    why = f"for {demand.reason}" if 0 <= calib.tokens - demand.tokens < (calib.seq_len or 0) else "for that many"
    return f"{amount} of the hub's `production` mix: the built-in text is too small {why}"


def as_fallback(samples: Samples, cause: str) -> Samples:
    """Mark built-in samples that stand in for the hub's mix, and say what that costs."""
    got, wanted = samples.record["tokens"], math.prod(samples.record["requested"].values())
    note = (
        f"The hub's `production` mix could not be read ({cause}), so calibration has only the built-in text: "
        f"{got:,} tokens, {got / wanted:.0%} of the {wanted:,} that it asks for. Expect a higher KL, since wide "
        "matrices and rarely used experts see too little text. For the better result, give your own text with "
        "data=FILE, or run again with the network and overwrite=true."
    )
    others = (warning for warning in samples.warnings if not warning.startswith(BUILTIN_RAN_OUT))
    return replace(samples, record=samples.record | {"fell_back": True}, warnings=(note, *others))
