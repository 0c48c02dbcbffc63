"""Qwen4: several residual streams, attention to picked blocks of tokens, and a table of n-grams in one layer."""

from collections.abc import Iterator
from typing import Any

from quantize.formats.gguf.families import LOOKUP_TABLE
from quantize.formats.gguf.layers import Layer, Shapes, weights
from quantize.formats.gguf.traits.base import FULL, LINEAR, Contents, Trait, by_layer, every, leading, only
from quantize.jsonfile import Json

NGRAM_LAYERS = "ple.layers"
NGRAM_PARTS, USUAL_PARTS = "ple.source_parts", 512  # our own key: how many tensors transformers has for the table
# By the name of the tensor that transformers has for it: the key of each constant of the n-grams' hash.
HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_NGRAM_KEYS = {
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
}
_RATIOS, _ROW, _END = "attention.compress_ratios", "embedding_length_per_layer_input", "ple.eos_token_id"
_LONGEST_NGRAM, _MOST_HEADS, _MOST_ROWS = 8, 64, 2**31 - 1


def _heads(keys: Json) -> int:
    return int((keys["ple.ngram_size"] - 1) * keys["ple.heads_per_ngram"])


def _rows_looked_up(keys: Json) -> int:
    return int(max(map(sum, zip(keys["ple.head_offsets"], keys["ple.head_vocab_sizes"], strict=False))))


def _mixer(name: str, keys: Json) -> Shapes:
    streams, rank = keys["hyper_connection.count"] * keys["embedding_length"], keys["hyper_connection.low_rank"]
    return weights({f"{name}_norm": (streams,), f"{name}_down": (rank, streams), f"{name}_up": (streams, rank)})


class Qwen4(Trait):
    def write(self, config: Any, keys: Json) -> Json:
        """The hash's constants are tensors in the source, so here they are only stand-ins of the right lengths."""
        ratios = {_RATIOS: [0 if kind == LINEAR else config.indexer_compress_ratio or 0 for kind in config.layer_types]}
        if not config.ple_layer_ids:
            return ratios
        ngrams = {key: getattr(config, name) for key, name in _NGRAM_KEYS.items()}
        heads, ends = _heads(ngrams), config.eos_token_id
        return {
            **ratios,
            **ngrams,
            **dict.fromkeys(HASH_KEYS.values(), [1] * heads),
            "ple.layer_multipliers": [1] * config.ngram_size,
            NGRAM_LAYERS: [layer - 1 for layer in config.ple_layer_ids],
            _ROW: config.ple_embed_dim // heads,
            _END: ends[0] if isinstance(ends, list) else ends,
        }

    def write_outer(self, whole_config: Json) -> Json:
        token = whole_config.get("image_token_id")
        return {"ple.image_token_id": token} if isinstance(token, int) else {}

    def unhonoured(self, config: Any) -> Iterator[str]:
        kinds = [LINEAR if kind == LINEAR else FULL for kind in config.layer_types]
        if kinds != every(interval := leading(kinds, LINEAR) + 1, len(kinds), LINEAR):
            yield f"it takes one layer in {interval} to have full attention, and the model has other layer_types"

    def settle(self, keys: Json) -> Json:
        return {_RATIOS: keys.get(_RATIOS, 0), NGRAM_LAYERS: keys.get(NGRAM_LAYERS, [])}

    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        ratios = set(by_layer(keys, _RATIOS)) - {0}
        if len(ratios) > 1 or any(ratio == 1 or keys["attention.indexer.top_k"] % ratio for ratio in ratios):
            yield "its layers must have one indexer_compress_ratio, which is over 1 and divides the indexer_budget"
        if keys["hyper_connection.count"] < 2:
            yield "it must have two residual streams or more"
        if keys[NGRAM_LAYERS]:
            yield from self._ngram_faults(keys)

    def _ngram_faults(self, keys: Json) -> Iterator[str]:
        if absent := [key for key in (*_NGRAM_KEYS, *HASH_KEYS.values(), _ROW, _END) if key not in keys]:
            yield f"it lacks the key {absent[0]}"
            return
        (layer, *others), size, heads = keys[NGRAM_LAYERS], keys["ple.ngram_size"], _heads(keys)
        if others or not 0 <= layer < keys["block_count"] or (layer + 1) % keys["full_attention_interval"] == 0:
            yield "it must look up n-grams in just one layer (ple_layer_ids), which has linear attention"
        if not (2 <= size <= _LONGEST_NGRAM and heads <= _MOST_HEADS):
            yield f"its ngram_size must be from 2 to {_LONGEST_NGRAM}, with up to {_MOST_HEADS} heads in all"
        if heads * keys[_ROW] != keys["embedding_length"]:
            yield "its n-grams' embeddings (ple_embed_dim) must be as wide as the model"
        if [len(keys[key]) for key in HASH_KEYS.values()] != [size, heads, heads] or _rows_looked_up(keys) > _MOST_ROWS:
            yield "the constants of its n-grams' hash do not fit its heads"

    def ends(self, keys: Json, required: Shapes, optional: Shapes, found: Shapes) -> None:
        del required["output_norm.weight"]
        required |= _mixer("output_hc", keys)
        if keys[NGRAM_LAYERS]:  # the table may be padded
            required[LOOKUP_TABLE] = max(_rows_looked_up(keys), found.get(LOOKUP_TABLE, (0,))[0]), keys[_ROW]

    def layer(self, layer: Layer) -> None:
        keys, width, count = layer.keys, layer.width, layer.keys["hyper_connection.count"]
        streams = count * width
        for name in ("hc_attn", "hc_ffn"):
            layer.other |= _mixer(name, keys) | weights({f"{name}_inject": (count, streams)})
        if "attn_q.weight" in layer.mixer:
            heads, size = keys["attention.indexer.head_count"], keys["attention.indexer.key_length"]
            layer.mixer |= weights({"indexer.q_proj": (heads * size, width), "indexer.k_proj": (size, width)})
            layer.mixer |= weights({"indexer.q_norm": (size,), "indexer.k_norm": (size,)})
        if layer.index in keys[NGRAM_LAYERS]:
            layer.other |= weights({f"ple_norm_{name}": (streams,) for name in ("key", "query", "conv")})
            layer.other |= weights({"ple_key": (streams, width), "ple_value": (width, width)})
            layer.other["ple_conv1d.weight"] = streams, keys["ple.conv_kernel"]
        if layer.is_mtp:
            layer.other |= _mixer("nextn.hc_head", keys) | {"nextn.hnorm.weight": (streams,)}

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        kinds = zip(by_layer(keys, _RATIOS), config["layer_types"], strict=True)
        if not (ratio := only((ratio for ratio, kind in kinds if kind != LINEAR), _RATIOS)):
            raise ValueError("it is a Qwen4 that attends to every token, which transformers' cannot")
        indexer = {"indexer_compress_ratio": ratio, "indexer_kv_heads": 1}
        if not keys[NGRAM_LAYERS]:
            return indexer
        return {
            **indexer,
            **{name: keys[key] for key, name in _NGRAM_KEYS.items()},
            "ple_layer_ids": [layer + 1 for layer in keys[NGRAM_LAYERS]],
            "eos_token_id": keys[_END],
            # transformers sizes the table by the primes from this one on, and pads it to a multiple of the next.
            "ngram_vocab_size_base": min(keys["ple.head_vocab_sizes"]),
            "make_ngram_vocab_size_divisible_by": contents.shapes.get(LOOKUP_TABLE, (1,))[0],
            "split_ngram_parts": keys.get(NGRAM_PARTS) or USUAL_PARTS,
        }
