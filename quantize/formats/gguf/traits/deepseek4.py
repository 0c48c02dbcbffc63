"""DeepSeek V4: four residual streams, a window beside compressed keys, and first layers that route by token."""

from collections.abc import Iterator
from typing import Any

from quantize.families import parts
from quantize.formats.gguf import rotary
from quantize.formats.gguf.layers import Layer, Shapes, weights
from quantize.formats.gguf.traits.base import SLIDING, Contents, Trait, by_layer, leading, only
from quantize.formats.gguf.traits.latent import indexer_faults
from quantize.jsonfile import Json

_RATIOS, _BASE = "attention.compress_ratios", "attention.compress_rope_freq_base"
_CLAMPS = ("swiglu_clamp_exp", "swiglu_clamp_shexp")
_INDEXED_RATIO, _STREAMS = 4, 4
_KINDS = {0: SLIDING, _INDEXED_RATIO: "compressed_sparse_attention", 128: "heavily_compressed_attention"}


def _hyper_connection(name: str, rows: int, scales: int, width: int) -> Shapes:
    return weights({f"{name}_fn": (rows, _STREAMS * width), f"{name}_base": (rows,), f"{name}_scale": (scales,)})


def _compressor(name: str, size: int, ratio: int, width: int) -> Shapes:
    rows = 2 * size if ratio == _INDEXED_RATIO else size  # at that ratio the windows overlap
    shapes: Shapes = {"kv": (rows, width), "gate": (rows, width), "ape": (ratio, rows), "norm": (size,)}
    return weights({f"{name}_compressor_{end}": shape for end, shape in shapes.items()})


class Deepseek4(Trait):
    """The keys of rotary scaling are for the layers that compress, and `rope.freq_base` for the others."""

    def write(self, config: Any, keys: Json) -> Json:
        ratios = {kind: ratio for ratio, kind in _KINDS.items()}
        rotation = rotary.Rotary(
            config.rope_parameters["compress"], config.head_dim, keys["context_length"], self.graph
        )
        return {
            **rotation.keys(),
            **dict.fromkeys(_CLAMPS, [float(config.swiglu_limit)] * config.num_hidden_layers),
            "rope.freq_base": float(config.rope_parameters["main"]["rope_theta"]),
            _BASE: float(rotation.parameters["rope_theta"]),
            _RATIOS: [ratios[kind] for kind in config.layer_types],
            "hash_layer_count": leading(config.mlp_layer_types, "hash_moe"),
            "embedding_length_out": config.hc_mult * config.hidden_size,
        }

    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        yield from indexer_faults(keys)
        if keys["attention.key_length"] == keys["attention.indexer.key_length"]:  # it would divide by zero
            yield "its index_head_dim must differ from its head_dim"
        if not isinstance(keys[_RATIOS], list) or not set(keys[_RATIOS]) <= _KINDS.keys():
            yield f"its {_RATIOS} must be 0, 4 or 128 for each layer"
        if keys["hyper_connection.count"] != _STREAMS:
            yield f"it must have {_STREAMS} residual streams (hc_mult)"
        if keys[parts.KEY_HEADS] != 1 or keys["attention.head_count"] % keys["attention.output_group_count"]:
            yield "it must have one key head, and as many heads in each of its o_groups"

    def ends(self, keys: Json, required: Shapes, optional: Shapes, found: Shapes) -> None:
        required |= _hyper_connection("output_hc", _STREAMS, 1, keys["embedding_length"])

    def layer(self, layer: Layer) -> None:
        keys, width = layer.keys, layer.width
        heads, size, rank = (keys[f"attention.{key}"] for key in ("head_count", "key_length", "q_lora_rank"))
        groups = keys["attention.output_group_count"]
        grouped = groups * keys["attention.output_lora_rank"]
        shapes: Shapes = {"attn_q_a": (rank, width), "attn_q_a_norm": (rank,), "attn_q_b": (heads * size, rank)}
        shapes |= {"attn_kv": (size, width), "attn_kv_a_norm": (size,), "attn_sinks": (heads,)}
        shapes |= {"attn_output_a": (grouped, heads * size // groups), "attn_output_b": (width, grouped)}
        layer.mixer = weights(shapes)
        if ratio := keys[_RATIOS]:
            layer.mixer |= _compressor("attn", size, ratio, width)
        if ratio == _INDEXED_RATIO:
            heads, size = keys["attention.indexer.head_count"], keys["attention.indexer.key_length"]
            layer.mixer |= weights({"indexer.attn_q_b": (heads * size, rank), "indexer.proj": (heads, width)})
            layer.mixer |= _compressor("indexer", size, ratio, width)
        for name in ("hc_attn", "hc_ffn"):
            layer.other |= _hyper_connection(name, (2 + _STREAMS) * _STREAMS, 3, width)
        if layer.is_mtp:
            layer.other |= _hyper_connection("nextn.hc_head", _STREAMS, 1, width)
        if layer.index < keys["hash_layer_count"]:
            del layer.mlp[parts.ROUTER_BIAS]
            layer.mlp["ffn_gate_tid2eid.weight"] = keys["vocab_size"], keys["expert_used_count"]

    def rotation(self, keys: Json, contents: Contents) -> Json:
        compress = rotary.read(keys | {"rope.freq_base": keys[_BASE]}, None, self.graph)
        main = {"rope_type": "default", "rope_theta": keys["rope.freq_base"]}
        share = {"partial_rotary_factor": rotary.share(keys)}
        return {"main": main | share, "compress": compress | share}

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        clamps = (limit for key in _CLAMPS if key in keys for limit in by_layer(keys, key))
        hashed = keys["hash_layer_count"]
        return {
            "layer_types": [_KINDS[ratio] for ratio in keys[_RATIOS]],
            "mlp_layer_types": ["hash_moe" if layer < hashed else "moe" for layer in range(keys["block_count"])],
            "swiglu_limit": only(clamps, _CLAMPS[0]),
            "partial_rotary_factor": rotary.share(keys),
            "rope_theta": keys["rope.freq_base"],
            "compress_rope_theta": keys[_BASE],
        }
