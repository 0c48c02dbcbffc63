"""The mechanisms that need code of their own in a GGUF file. A family's record lists those that it has."""

from quantize.families.family import LlamaCpp, TraitName
from quantize.formats.gguf.traits import deepseek4, gemma4, latent, positions, qwen4, recurrent
from quantize.formats.gguf.traits.base import Trait

_TRAITS: dict[TraitName, type[Trait]] = {
    "deepseek4": deepseek4.Deepseek4,
    "delta_net": recurrent.DeltaNet,
    "gemma4": gemma4.Gemma4,
    "granite_hybrid": recurrent.GraniteHybrid,
    "indexer": latent.Indexer,
    "latent_attention": latent.LatentAttention,
    "llama4": positions.Llama4,
    "long_rope": positions.LongRope,
    "mamba2": recurrent.Mamba2,
    "nemotron_h": recurrent.NemotronH,
    "query_temperature": positions.QueryTemperature,
    "qwen3_vl": positions.Qwen3Vl,
    "qwen4": qwen4.Qwen4,
    "rope_runs": positions.RopeRuns,
    "rope_sections": positions.RopeSections,
    "shared_indexer": latent.SharedIndexer,
    "short_conv": recurrent.ShortConv,
}


def traits_of(graph: LlamaCpp) -> list[Trait]:
    return [_TRAITS[name](graph) for name in graph.traits]
