"""How much a tuning trains, and how much it holds out. The plan counts with the same figures."""

import math

from quantize.config.settings import Settings

STEP_TOKENS = 1024  # at least, over all ranks
MOST_PASSES = 4  # over a text that is shorter than what was asked for
CHECKS = 4  # on the held-out text, besides that of the start
TOP_TOKENS = 128  # of the source's distribution that are kept at each position

_DEFAULT_TOKENS = {"cpu": 2**16, "cuda": 2**20}
_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 1 / 32, 2048, 32768


def tokens_asked(settings: Settings) -> int:
    """Return how many tokens to train on, or 0 without tuning. The settings must name their device."""
    options = settings.recipe.tune
    return (options.tokens or _DEFAULT_TOKENS[settings.device.partition(":")[0]]) if options else 0


def held_out_samples(tokens: int, length: int) -> int:
    """Return how many samples of this length judge a tuning on so many tokens."""
    return math.ceil(min(max(_HELD_OUT_SHARE * tokens, _FEWEST_HELD_OUT), _MOST_HELD_OUT, tokens / 4) / length)


def batch_samples(length: int, batch_size: int | None, ranks: int) -> int:
    """Return how many samples each rank has in a step."""
    wanted = math.ceil(STEP_TOKENS / length / ranks)
    return min(wanted, batch_size or wanted)
