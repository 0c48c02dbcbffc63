"""The keys of config.json without which vLLM would route to other experts than transformers does."""

from quantize.families import table
from quantize.jsonfile import Json
from quantize.serving.attention import decoder_family
from quantize.source.matrices import text_config
from quantize.source.weights import Weights


def routing_keys(weights: Weights) -> Json:
    """Return the keys with the values that the scores assume. Empty for a family that needs none."""
    is_sigmoid = decoder_family(weights) in table.SIGMOID_ROUTING and weights.expert_blocks
    return {"topk_method": "noaux_tc", "scoring_func": "sigmoid"} if is_sigmoid else {}


def missing_routing_keys(weights: Weights) -> Json:
    """Return those that the config leaves out. An export adds them."""
    return {key: value for key, value in routing_keys(weights).items() if key not in text_config(weights.config)}
