"""DeepSeek's latent attention, and the indexer that picks the tokens which it attends to."""

from collections.abc import Iterator
from typing import Any

from quantize.formats.gguf.layers import Layer, Shapes, weights
from quantize.formats.gguf.traits.base import Contents, Trait, by_layer, fixed_epsilon_faults, leading
from quantize.jsonfile import Json

_QUERY_RANK, _KEY_SIZE, _VALUE_SIZE = "attention.q_lora_rank", "attention.key_length_mla", "attention.value_length_mla"
# llama.cpp takes a DeepSeek of this many layers for V2-Lite, whose queries have no low rank.
_LITE_LAYERS, _LITE_KANANA = (26, 27), (48, 128_256)
_HAS_INDEXER = "attention.indexer.types"
_GLM_5_2_CONTEXT = 2**20
_SMALLEST_HADAMARD = 64


class LatentAttention(Trait):
    def write(self, config: Any, keys: Json) -> Json:
        kinds = config.mlp_layer_types if hasattr(type(config), "mlp_layer_types") else None
        return ({"leading_dense_block_count": leading(kinds, "dense")} if kinds else {}) | {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            _KEY_SIZE: config.qk_nope_head_dim + config.qk_rope_head_dim,
            _QUERY_RANK: config.q_lora_rank or 0,
        }

    def unhonoured(self, config: Any) -> Iterator[str]:
        yield from fixed_epsilon_faults(config, "the latent norms")
        if (heads := config.num_attention_heads) != (shared := config.num_key_value_heads):
            yield f"it expands keys for all {heads} heads, and the model has a num_key_value_heads of {shared}"

    def settle(self, keys: Json) -> Json:
        return {_QUERY_RANK: 0} if self._is_lite(keys) else {}

    def _is_lite(self, keys: Json) -> bool:
        layers = keys["block_count"]
        has_its_size = layers in _LITE_LAYERS or (layers, keys.get("vocab_size")) == _LITE_KANANA
        return self.graph.architecture == "deepseek2" and has_its_size

    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        if _QUERY_RANK not in given and not self._is_lite(keys):
            yield f"it lacks the key {_QUERY_RANK}"
        if len(absent := [key for key in (_KEY_SIZE, _VALUE_SIZE) if key not in keys]) == 1:
            yield f"it lacks the key {absent[0]}"
        size = keys["attention.kv_lora_rank"] + keys["rope.dimension_count"]
        if not absent and (keys["attention.head_count_kv"], keys["attention.key_length"]) != (1, size):
            yield f"its latent attention must be one key head of size {size}"

    def layer(self, layer: Layer) -> None:
        keys, width = layer.keys, layer.width
        heads, rotated, rank = (
            keys["attention.head_count"],
            keys["rope.dimension_count"],
            keys["attention.kv_lora_rank"],
        )
        key_size, value_size, query_rank = keys[_KEY_SIZE], keys[_VALUE_SIZE], keys[_QUERY_RANK]
        shapes: Shapes = {
            "attn_kv_a_mqa": (rank + rotated, width),
            "attn_kv_a_norm": (rank,),
            "attn_k_b": (heads, rank, key_size - rotated),
            "attn_v_b": (heads, value_size, rank),
            "attn_output": (width, heads * value_size),
        }
        if query_rank:
            shapes |= {"attn_q_a": (query_rank, width), "attn_q_a_norm": (query_rank,)}
        layer.mixer = weights(
            shapes | {"attn_q_b" if query_rank else "attn_q": (heads * key_size, query_rank or width)}
        )

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        rotated, dense = keys["rope.dimension_count"], keys["leading_dense_block_count"]
        return {
            "qk_nope_head_dim": keys[_KEY_SIZE] - rotated,
            "num_key_value_heads": keys["attention.head_count"],
            "head_dim": rotated,
            "q_lora_rank": keys[_QUERY_RANK] or None,
            "mlp_layer_types": ["dense" if layer < dense else "sparse" for layer in range(keys["block_count"])],
        }


def indexer_faults(keys: Json) -> Iterator[str]:
    """llama.cpp rotates the first or last dimensions of an indexer's head, and applies a Hadamard matrix to all."""
    size, least = keys["attention.indexer.key_length"], max(_SMALLEST_HADAMARD, keys["rope.dimension_count"])
    if size.bit_count() != 1 or size < least:
        yield f"its index_head_dim of {size} must be a power of two, and {least} or more"


class Indexer(Trait):
    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        return indexer_faults(keys)

    def layer(self, layer: Layer) -> None:
        layer.mixer |= self._tensors(layer)

    def _tensors(self, layer: Layer) -> Shapes:
        heads, size = (layer.keys[f"attention.indexer.{key}"] for key in ("head_count", "key_length"))
        shapes: Shapes = {
            "indexer.attn_q_b": (heads * size, layer.keys[_QUERY_RANK]),
            "indexer.attn_k": (size, layer.width),
            "indexer.k_norm": (size,),
            "indexer.proj": (heads, layer.width),
        }
        return weights(shapes) | {"indexer.k_norm.bias": (size,)}


class SharedIndexer(Indexer):
    """From GLM 5.2 on, most layers attend to the tokens that an earlier layer has picked."""

    def write(self, config: Any, keys: Json) -> Json:
        return {_HAS_INDEXER: [kind == "full" for kind in config.indexer_types]}

    def settle(self, keys: Json) -> Json:
        is_shared = keys["context_length"] >= _GLM_5_2_CONTEXT
        usual = [not is_shared or layer < 2 or layer % 4 == 2 for layer in range(keys["block_count"])]
        return {_HAS_INDEXER: by_layer(keys, _HAS_INDEXER) if _HAS_INDEXER in keys else usual}

    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        yield from indexer_faults(keys)
        if not keys[_HAS_INDEXER][0]:
            yield "its first layer has no indexer"

    def layer(self, layer: Layer) -> None:
        super().layer(layer)
        if layer.is_mtp or not layer.keys[_HAS_INDEXER]:
            layer.optional.update(self._tensors(layer))

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        return {"indexer_types": ["full" if has_own else "shared" for has_own in keys[_HAS_INDEXER]]}
