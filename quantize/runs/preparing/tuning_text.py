"""Works out the text that `recipe.tune` gets: a larger draw from the calibration's data."""

import math

from quantize.config.settings import Settings
from quantize.engine.tuning.amounts import MOST_PASSES, held_out_samples, tokens_asked
from quantize.runs.preparing.supply import tokens_supplied
from quantize.source.files import Files


def drawing(settings: Settings) -> Settings:
    """Return the settings under which a calibration would draw the tuning's text, held-out samples included."""
    tokens, length = tokens_asked(settings), settings.calib.seq_len or 1
    samples = math.ceil(tokens / length) + held_out_samples(tokens, length)
    return settings.model_copy(update={"calib": settings.calib.model_copy(update={"samples": samples})})


def tokens_allowed(settings: Settings, model: Files) -> int:
    """Estimate the tokens that tuning will train on: those that it asks for, unless the data is far too short."""
    asked = tokens_asked(settings)
    return asked and max(1, min(asked, MOST_PASSES * tokens_supplied(drawing(settings), model)))


def shortfall_note(settings: Settings, tokens: int) -> tuple[str, ...]:
    """Return a warning if tuning gets only so many `tokens`, and asked for more."""
    if tokens >= (asked := tokens_asked(settings)):
        return ()
    return (
        f"Tuning goes over its text at most {MOST_PASSES} times, so it gets about {float(f'{tokens:.2g}'):,.0f} of "
        f"the {asked:,} tokens that it asks for. For more, use data=production, data=self, or more text of your own.",
    )
