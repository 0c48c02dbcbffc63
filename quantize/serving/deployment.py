"""A checkpoint on given hardware: its kernels, whether it fits with its cache, and how to start the engine."""

from dataclasses import dataclass

from quantize.config.hardware import Hardware
from quantize.config.settings import Settings
from quantize.errors import QuantizeError
from quantize.jsonfile import Json
from quantize.serving import Assignment
from quantize.serving.backends import cache_gaps, model_gaps
from quantize.serving.kernels import ENGINE_EXPORTS, rounds_exact_inputs, support
from quantize.serving.kv_cache import Cache
from quantize.serving.schemes import Support, row_of
from quantize.serving.tensor_parallel import Sharding
from quantize.source.matrices import context_length, decoder_family, text_config
from quantize.source.weights import Weights

_CONTEXT = 32_768
# The share of memory for weights and cache. On a GPU it is what vLLM takes where it cannot measure what is free.
_USABLE_ON_GPU, _USABLE_ELSEWHERE = 0.92, 0.7
_ATTENTION = "this attention"


@dataclass(frozen=True)
class Deployment:
    """How a checkpoint would be served on given hardware."""

    hardware: Hardware
    context: int
    kernels: dict[str, Support]  # by scheme, and for a quantized cache
    weight_bytes: int
    cache_bytes: int  # of one sequence of `context` tokens
    tp: int
    prompt_bytes: int = 0  # what the cache needs beyond its sequences while a prompt is read
    obstacles: tuple[str, ...] = ()  # why a part is not served
    arguments: tuple[str, ...] = ()  # for vLLM's command on this hardware, so that it serves what is scored

    @property
    def usable_bytes(self) -> int:
        return usable_bytes(self.hardware)

    @property
    def free_bytes(self) -> int:
        """Return the bytes left for the sequences' caches."""
        return self.usable_bytes - self.weight_bytes - self.prompt_bytes

    @property
    def fits(self) -> bool:
        return self.free_bytes >= self.cache_bytes

    @property
    def support(self) -> Support:
        """Return the support of the worst served part."""
        order: tuple[Support, ...] = ("no", "unknown", "emulated", "fallback", "native")
        return next(how for how in order if how in self.kernels.values())

    @property
    def _lacking(self) -> list[str]:
        return [name for name, how in self.kernels.items() if how == "no"]

    @property
    def refusal(self) -> str | None:
        why = f": {'; '.join(self.obstacles)}" if self.obstacles else ""
        return f"{self.hardware.name} does not serve {', '.join(self._lacking)}{why}." if self._lacking else None

    @property
    def remedy(self) -> str:
        """Return what to change so that the hardware serves the result."""
        if _ATTENTION in self._lacking:
            return "Choose other hardware"
        if all(name.endswith("KV cache") for name in self._lacking):
            return "Set recipe.kv_cache=none"
        return "Take a recipe that `quantize advise` lists"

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
            "prompt_bytes": self.prompt_bytes,
            "room_bytes": self.free_bytes,
            "sequences": max(self.free_bytes, 0) // self.cache_bytes if self.cache_bytes else None,
            "fits": self.fits,
            "tp": self.tp,
            "arguments": list(self.arguments),
        }


def usable_bytes(hardware: Hardware) -> int:
    return int(hardware.count * hardware.memory * (_USABLE_ON_GPU if hardware.is_gpu else _USABLE_ELSEWHERE))


def context_of(settings: Settings, weights: Weights) -> int:
    """Return the number of tokens in a sequence that the cache is sized for."""
    longest = context_length(weights.config)
    config = text_config(weights.config)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    is_yarn = "yarn" in (rope.get("rope_type"), rope.get("type"))
    stretched = is_yarn and int(rope.get("factor", 1) * (rope.get("original_max_position_embeddings") or longest or 0))
    if settings.context and longest and settings.context > (most := max(longest, stretched)):
        raise QuantizeError(f"context={settings.context} is more than the {most:,} tokens that the model takes.")
    return settings.context or min(longest or _CONTEXT, _CONTEXT)


def deploy(assignment: Assignment, weight_bytes: int, settings: Settings) -> Deployment | None:
    """Place the checkpoint on `hardware`, if that is set. GPUs that tensor parallelism cannot use form a pipeline."""
    if (hardware := settings.served_on) is None:
        return None
    weights, context = assignment.weights, context_of(settings, assignment.weights)
    is_divided = hardware.count > 1 and assignment.export in ENGINE_EXPORTS and not settings.tp
    sizes = Sharding(assignment).sizes() if is_divided else ()
    tp = settings.tp or max((size for size in sizes if hardware.count % size == 0), default=1)
    kernels, obstacles = _kernels(assignment, hardware)
    kv_format = assignment.kv_format if assignment.kv_cache else "none"
    is_vllm_on_gpu = hardware.is_gpu and assignment.export in ENGINE_EXPORTS
    cache = Cache(weights, kv_format, tp, hardware.family if is_vllm_on_gpu else None)
    prompt_bytes = cache.prompt_bytes(context, tokens_in_flight(hardware, tp)) if is_vllm_on_gpu else 0
    would_round_cache = hardware.family == "blackwell" and decoder_family(weights.config).vllm.fp8_cache_on_b200
    arguments = ("--kv-cache-dtype bfloat16",) if is_vllm_on_gpu and would_round_cache and kv_format == "none" else ()
    cache_bytes = cache.sequence_bytes(context)
    return Deployment(hardware, context, kernels, weight_bytes, cache_bytes, tp, prompt_bytes, obstacles, arguments)


def tokens_in_flight(hardware: Hardware, tp: int) -> int:
    """Return how many tokens `vllm serve` works on at once: a batch for each stage, and one more that is queued."""
    gib = hardware.memory / 2**30
    is_large = gib >= 70 and not hardware.name.startswith(("a100", "spark"))
    batch = 16_384 if gib >= 160 else 8_192 if is_large else 2_048
    return batch * (hardware.count // tp + 1)


def _kernels(assignment: Assignment, hardware: Hardware) -> tuple[dict[str, Support], tuple[str, ...]]:
    """Return how the hardware runs each scheme and the cache, and why it does not where the name alone will not say."""
    kernels, obstacles = dict[str, Support](), []
    for layer in assignment.layers:
        label, in_experts = layer.scheme.label, bool(layer.first.expert)
        if kernels.get(label) != "no":
            kernels[label] = support(layer.scheme, assignment.export, hardware, in_experts)
        if assignment.export in ENGINE_EXPORTS and rounds_exact_inputs(layer.scheme, hardware, in_experts):
            other = row_of(layer.scheme.name).with_rounded_inputs
            obstacles.append(f"it would round the inputs of {label}, unlike the scores; the scheme for that is {other}")
    cache_label = f"{assignment.kv_format} KV cache"
    gaps = {_ATTENTION: model_gaps(assignment.weights)} if assignment.export in ENGINE_EXPORTS else {}
    if assignment.kv_cache:
        kernels[cache_label] = "native" if hardware.is_gpu else "unknown"
        gaps[cache_label] = cache_gaps(assignment.weights, assignment.kv_format)
    for label, candidates in gaps.items():
        if reasons := [gap.reason for gap in candidates if hardware.family in gap.families]:
            kernels[label] = "no"
            obstacles += reasons
    return kernels, tuple(dict.fromkeys(obstacles))
