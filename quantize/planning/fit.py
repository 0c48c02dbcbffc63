"""A checkpoint on given hardware: its kernels, whether it fits with its cache, and how to start the engine."""

from dataclasses import dataclass

from quantize.config.hardware import Hardware
from quantize.config.settings import Settings
from quantize.errors import QuantizeError
from quantize.jsonfile import Json
from quantize.planning.cache import cache_bytes, needs_b200
from quantize.planning.serving import Assignment
from quantize.planning.serving.kernels import ENGINE_EXPORTS, Support, cache_support, support
from quantize.planning.serving.shares import Shares
from quantize.source.matrices import context_length, text_config
from quantize.source.weights import Weights

_CONTEXT = 32_768
# Of the memory, what is left for weights and cache: beside an engine's activations, or a computer's other programs.
_USABLE_ON_GPU, _USABLE_ELSEWHERE = 0.9, 0.7


@dataclass(frozen=True)
class Fit:
    hardware: Hardware
    context: int
    kernels: dict[str, Support]  # by scheme, and for a quantized cache
    weight_bytes: int
    cache_bytes: int  # of one sequence of `context` tokens
    tp: int

    @property
    def usable_bytes(self) -> int:
        return usable_bytes(self.hardware)

    @property
    def room(self) -> int:
        """Bytes left for the cache."""
        return self.usable_bytes - self.weight_bytes

    @property
    def fits(self) -> bool:
        return self.room >= self.cache_bytes

    @property
    def support(self) -> Support:
        """That of its worst part."""
        order: tuple[Support, ...] = ("no", "unknown", "emulated", "fallback", "native")
        return next(one for one in order if one in self.kernels.values())

    @property
    def refusal(self) -> str | None:
        lacking = [name for name, one in self.kernels.items() if one == "no"]
        return f"{self.hardware.name} does not serve {', '.join(lacking)}." if lacking else None

    def as_json(self) -> Json:
        return {
            "name": self.hardware.name,
            "count": self.hardware.count,
            "memory_bytes": self.hardware.memory,
            "usable_bytes": self.usable_bytes,
            "context": self.context,
            "kernels": self.kernels,
            "support": self.support,
            "weight_bytes": self.weight_bytes,
            "cache_bytes": self.cache_bytes,
            "room_bytes": self.room,
            "sequences": max(self.room, 0) // self.cache_bytes if self.cache_bytes else None,
            "fits": self.fits,
            "tp": self.tp,
        }


def usable_bytes(hardware: Hardware) -> int:
    return int(hardware.count * hardware.memory * (_USABLE_ON_GPU if hardware.is_gpu else _USABLE_ELSEWHERE))


def context_of(settings: Settings, weights: Weights) -> int:
    longest = context_length(weights.config)
    config = text_config(weights.config)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    is_yarn = "yarn" in (rope.get("rope_type"), rope.get("type"))
    stretched = is_yarn and int(rope.get("factor", 1) * (rope.get("original_max_position_embeddings") or longest or 0))
    if settings.context and longest and settings.context > (most := max(longest, stretched)):
        raise QuantizeError(f"context={settings.context} is more than the {most:,} tokens that the model takes.")
    return settings.context or min(longest or _CONTEXT, _CONTEXT)


def fit(assignment: Assignment, weight_bytes: int, settings: Settings) -> Fit | None:
    """None without `hardware`. GPUs that tensor parallelism cannot use become stages of a pipeline."""
    if (hardware := settings.served_on) is None:
        return None
    weights, context, kernels = assignment.weights, context_of(settings, assignment.weights), dict[str, Support]()
    for layer in assignment.layers:
        found = support(layer.scheme, assignment.export, hardware, bool(layer.first.expert))
        kernels[layer.scheme.label] = "no" if kernels.get(layer.scheme.label) == "no" else found
    kv_format = assignment.kv_format if assignment.kv_cache else "none"
    if assignment.kv_cache:
        kernels[f"{kv_format} KV cache"] = cache_support(kv_format, hardware, needs_b200(weights))
    is_divided = hardware.count > 1 and assignment.export in ENGINE_EXPORTS and not settings.tp
    sizes = Shares(assignment).sizes() if is_divided else ()
    tp = settings.tp or max((size for size in sizes if hardware.count % size == 0), default=1)
    return Fit(hardware, context, kernels, weight_bytes, cache_bytes(weights, kv_format, context, tp), tp)
