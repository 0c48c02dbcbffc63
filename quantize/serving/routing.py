"""The keys of config.json without which vLLM would route to other experts than transformers does."""

from quantize.jsonfile import Json
from quantize.source.matrices import decoder_family, text_config
from quantize.source.weights import Weights


def routing_keys(weights: Weights) -> Json:
    """Return the keys with the values that the scores assume. Most families need none."""
    return dict(decoder_family(weights.config).vllm.routing_keys) if weights.expert_blocks else {}


def missing_routing_keys(weights: Weights) -> Json:
    """Return the routing keys that the config leaves out. An export adds them."""
    return {key: value for key, value in routing_keys(weights).items() if key not in text_config(weights.config)}
