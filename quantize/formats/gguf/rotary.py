"""Rotary embeddings as GGUF's keys, and back again as llama.cpp reads them.

YaRN multiplies the rotated values by an attention factor. DeepSeek also multiplies queries and keys as a whole, by
what is called the score factor here. llama.cpp works both out from other keys than transformers does.
With g(m) = 1 + 0.1 m ln(factor), and a log multiplier m in the file, its attention factor is by the record's `yarn`:

- plain: g(1), and m is not read.
- mistral3: g(1) / g(m).
- deepseek32: the same, where the key holds a tenth of m. The score factor is g(m) times the attention factor.
- deepseek2: likewise, but the attention factor is 1 unless m is 0.
- deepseek4: always 1.
"""

import math
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from quantize.families.family import LlamaCpp
from quantize.jsonfile import Json

FACTORS = "rope_freqs.weight"
LONG_ROPE_FACTORS = {"rope_factors_long.weight": "long_factor", "rope_factors_short.weight": "short_factor"}
TENSORS = (FACTORS, *LONG_ROPE_FACTORS)
_TYPE, _FACTOR, ORIGINAL = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"
ATTENTION, _LOG_MULTIPLIER = "rope.scaling.attn_factor", "rope.scaling.yarn_log_multiplier"
_BETAS = {"beta_fast": 32, "beta_slow": 1}  # llama.cpp takes others only from its command line
_KEY_UNITS = {"deepseek2": 10, "deepseek32": 10, "mistral3": 1}  # of the log multiplier, where it is read
_SLOW_PAIR = 1e-5  # radians a token
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Rotary:
    """One entry of transformers' `rope_parameters`, with what else decides its effect."""

    parameters: Json
    head_size: int
    context: int
    graph: LlamaCpp

    @property
    def kind(self) -> str:
        return str(self.parameters.get("rope_type", "default"))

    @property
    def dimensions(self) -> int:
        is_read = self.graph.rotates_part or self.kind != "default"
        return int(self.head_size * self.parameters.get("partial_rotary_factor", 1)) if is_read else self.head_size

    @property
    def factor(self) -> float:
        return float(self.parameters["factor"] or self.context / self.parameters["original_max_position_embeddings"])

    @property
    def attention_factor(self) -> float:
        given, mscale, all_dim = map(self.parameters.get, ("attention_factor", "mscale", "mscale_all_dim"))
        if given is not None:
            return float(given)
        return _gain(self.factor, mscale) / _gain(self.factor, all_dim) if mscale and all_dim else _gain(self.factor)

    @property
    def score_factor(self) -> float:
        return _gain(self.factor, self.parameters.get("mscale_all_dim") or 0) if _scales_scores(self.graph) else 1.0

    @property
    def ramp(self) -> tuple[float, float]:
        """Return the pairs of dimensions between which YaRN goes from no scaling to all of it."""
        turns = self.parameters["original_max_position_embeddings"] / (2 * math.pi)
        betas = (self.parameters.get(name) or default for name, default in _BETAS.items())
        start, end = (self.dimensions / 2 * math.log(turns / beta, self.parameters["rope_theta"]) for beta in betas)
        if self.parameters.get("truncate", True):
            start, end = math.floor(start), math.ceil(end)
        return max(start, 0), min(end, self.dimensions - 1)

    def effect(self) -> Json:
        """Return all that transformers computes from the parameters. A key that it ignores has no part in this."""
        effect = {"rope_type": self.kind, "rope_theta": self.parameters["rope_theta"], "dimensions": self.dimensions}
        if self.kind == "llama3":
            effect |= {name: self.parameters[name] for name in _LLAMA3}
        if self.kind == "proportional":
            effect["factor"] = self.parameters.get("factor") or 1.0
        if self.kind in ("linear", "yarn"):
            effect |= {"factor": self.factor, "score factor (from mscale_all_dim)": self.score_factor}
        if self.kind == "yarn":
            effect["attention_factor"] = self.attention_factor
            effect["ramp (from beta_fast, beta_slow and truncate)"] = self.ramp
        return effect

    def keys(self) -> Json:
        keys: Json = {"rope.freq_base": float(self.parameters["rope_theta"]), "rope.dimension_count": self.dimensions}
        if self.kind in ("linear", "yarn"):
            keys |= {_TYPE: self.kind, _FACTOR: self.factor}
        if self.kind == "yarn":
            keys[ORIGINAL] = int(self.parameters["original_max_position_embeddings"])
            yarn, multiplier = self.graph.yarn, 0.0
            gain = (_gain(self.factor) if yarn == "mistral3" else self.score_factor) / self.attention_factor
            if yarn in _KEY_UNITS and self.factor > 1 and not math.isclose(gain, 1):
                multiplier = 10 * (gain - 1) / math.log(self.factor)
                keys[_LOG_MULTIPLIER] = multiplier / _KEY_UNITS[yarn]
            implied = _implied_attention(self.graph, self.factor, multiplier)
            if not math.isclose(self.attention_factor, implied):
                keys[ATTENTION] = self.attention_factor / implied
        return keys

    def divisors(self) -> Tensor | None:
        """Return what each frequency is divided by, if the file has to hold that as a tensor."""
        return _llama3_divisors(self.parameters, self.head_size) if self.kind == "llama3" else None


def read(keys: Json, divisors: Tensor | None, graph: LlamaCpp) -> Json:
    """Return the `rope_parameters` under which transformers computes as llama.cpp does, or raise ValueError."""
    plain = {"rope_type": "default", "rope_theta": keys["rope.freq_base"]}
    factor, attention = keys.get(_FACTOR) or keys.get("rope.scale_linear") or 1.0, keys.get(ATTENTION, 1.0)
    kind = keys.get(_TYPE, "linear")
    if kind == "none" or (kind == "linear" and factor == 1):
        kind = "default"
    if kind not in ("default", "linear", "yarn") or (kind != "yarn" and attention != 1):
        raise ValueError(f"its rotary scaling, {kind} with an attention factor of {attention:g}, is not read")
    if divisors is not None and kind != "default":
        raise ValueError(f"it has both {kind} scaling and {FACTORS}")
    if kind == "default":
        return plain if divisors is None else _llama3_with(divisors, plain, keys["rope.dimension_count"])
    scaled = plain | {"rope_type": kind, "factor": factor}
    multiplier = _KEY_UNITS.get(graph.yarn, 0) * keys.get(_LOG_MULTIPLIER, 0)
    score_factor = _gain(factor, multiplier) * _gain(factor)
    if kind == "yarn":
        scaled["original_max_position_embeddings"] = keys.get(ORIGINAL, keys["context_length"])
        scaled["attention_factor"] = 1.0 if graph.yarn == "deepseek4" else attention
        scaled["attention_factor"] *= _implied_attention(graph, factor, multiplier)
        score_factor = scaled["attention_factor"] * _gain(factor, multiplier)
    if _scales_scores(graph) and factor > 1:
        scaled["mscale_all_dim"] = 10 * (score_factor - 1) / math.log(factor)
    return scaled


def share(keys: Json) -> float:
    """Return the `partial_rotary_factor` for the keys. transformers rounds its product with the head size down."""
    return min((keys["rope.dimension_count"] + 1e-9) / keys["attention.key_length"], 1.0)


def ignored_keys(keys: Json) -> list[str]:
    """Say which of a file's keys llama.cpp passes over, although they would change the rotation."""
    if keys.get(_TYPE) != "yarn":
        return []
    return [
        f"llama.cpp ignores its {name} of {value:g}, unless it is run with --yarn-{name.replace('_', '-')} {value:g}"
        for name, default in _BETAS.items()
        if (value := keys.get(f"rope.scaling.yarn_{name}", default)) != default
    ]


def unturned_pairs(sections: list[int], dimensions: int) -> list[int]:
    """List the pairs that llama.cpp leaves unrotated in a text. It deals them in turn to three axes that have room."""
    total, pairs = sum(sections), range(dimensions // 2)
    return [pair for pair in pairs if total <= 0 or pair % total // 3 >= sections[pair % total % 3]]


def loses_rotation(sections: list[int], dimensions: int, base: float) -> bool:
    """Say whether one of the `unturned_pairs` matters. In Qwen3-VL's released sections two hardly turn anyway."""
    return any(base ** (-2 * pair / dimensions) > _SLOW_PAIR for pair in unturned_pairs(sections, dimensions))


def _scales_scores(graph: LlamaCpp) -> bool:
    return "latent_attention" in graph.traits


def _implied_attention(graph: LlamaCpp, factor: float, multiplier: float) -> float:
    """Return YaRN's attention factor in llama.cpp, before the key for it applies."""
    is_one = graph.yarn == "deepseek4" or (graph.yarn == "deepseek2" and multiplier)
    return 1.0 if is_one else _gain(factor) / _gain(factor, multiplier)


def _gain(factor: float, multiplier: float = 1) -> float:
    return 1 + 0.1 * multiplier * math.log(factor) if factor > 1 else 1.0


def _llama3_divisors(parameters: Json, size: int) -> Tensor:
    wavelengths = 2 * math.pi * parameters["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float64) / size)
    factor, low, high, original = (parameters[name] for name in _LLAMA3)
    kept = ((original / wavelengths - low) / (high - low)).clamp(0, 1)
    return (1 / ((1 - kept) / factor + kept)).float()


def _llama3_with(divisors: Tensor, plain: Json, size: int) -> Json:
    """Find the parameters of Llama 3's scaling that give these divisors."""
    for high, original in product((4.0, 1.0), (2**power for power in (13, *range(4, 21)))):  # Llama 4 has 1
        values = divisors.max().item(), 1.0, high, original
        tried = plain | {"rope_type": "llama3"} | dict(zip(_LLAMA3, values, strict=True))
        if divisors.shape == (size // 2,) and torch.allclose(divisors, _llama3_divisors(tried, size), rtol=1e-4):
            return tried
    raise ValueError("its rotary frequencies are not scaled as Llama 3's are")
