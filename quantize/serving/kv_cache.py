"""How many bytes a model caches for a sequence, laid out as in vLLM 0.35.0. Pages' rounding is left out."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantize.serving.attention import count_in, has_sinks, head_size, head_size_in, kind_of, reuses_an_index, window_of
from quantize.serving.schemes import AMD
from quantize.source.matrices import Matrix, is_latent, text_config
from quantize.source.weights import Weights

_VALUE_BYTES = {"none": 2.0, "fp8": 1.0, "nvfp4": 0.5625}
_SCALED_TOGETHER = 128  # FP8 values that share a float32 scale, in a packed latent or an indexer's key
_COMPRESSED_LATENT_BYTES = 584  # always in FP8, with its scales and a 16-bit rotary part
_OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj", "attn_out", "wo")
_STORED_FUSED = ("qkv_proj", "query_key_value", "c_attn", "att_proj", "wqkv")
_STATE_DEPTH_KEYS = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")


@dataclass(frozen=True)
class _Store:
    """One of a layer's caches, on all ranks together."""

    token_bytes: float
    window: int | None = None  # the most tokens that it keeps

    def bytes_for(self, tokens: int, in_flight: int) -> float:
        return self.token_bytes * (min(tokens, self.window + in_flight) if self.window else tokens)


@dataclass(frozen=True)
class Cache:
    """The cache of a model on `tp` ranks. `gpu_family` decides the layout of a sparse latent."""

    weights: Weights
    kv_format: str = "none"
    tp: int = 1
    gpu_family: str | None = None

    def sequence_bytes(self, tokens: int) -> int:
        """Return what one sequence of this length holds."""
        return int(sum(store.bytes_for(tokens, 0) for store in self._stores())) + self._state_bytes()

    def prompt_bytes(self, tokens: int, in_flight: int) -> int:
        """Return what vLLM needs beyond that, to read a prompt `in_flight` tokens at a time.

        A window drops nothing until a step has ended, and a recurrent state is copied for the prefix cache.
        """
        beyond = (store.bytes_for(tokens, in_flight) - store.bytes_for(tokens, 0) for store in self._stores())
        return int(sum(beyond)) + self._state_bytes()

    def _stores(self) -> Iterator[_Store]:
        for block, matrices in self.weights.attention_blocks.items():
            if self.weights.kv_owners[block] != block:
                continue
            kind, layer = kind_of(self.weights, matrices), matrices[0].layer or 0
            window = window_of(self.weights, layer)
            if kind == "compressed":
                yield from self._compressed(block)
                continue
            if kind == "heads":
                yield _Store(self._head_values(matrices, layer) * _VALUE_BYTES[self.kv_format], window)
            else:
                yield _Store(self.tp * self._latent_bytes(matrices, kind == "sparse latent"), window)
            if kind != "latent":
                yield _Store(self.tp * self._indexer_bytes(block, layer))

    def _head_values(self, matrices: Sequence[Matrix], layer: int) -> int:
        """Count the keys and values of one token. Every rank holds at least one head."""
        config, rows = text_config(self.weights.config), {matrix.leaf: matrix.shape[0] for matrix in matrices}
        if is_latent(matrices):  # it is expanded, and the values are padded to the size of the keys
            return 2 * (rows.get("q_b_proj") or rows.get("q_proj", 0))
        size = head_size_in(self.weights, layer) or 1
        fused = next((rows[leaf] for leaf in _STORED_FUSED if leaf in rows), 0)
        if "k_proj" in rows:
            keys = rows["k_proj"]
        elif fused > (queries := _output_width(matrices)) > 0:
            keys = (fused - queries) // 2
        else:
            keys = size * (count_in(config, "num_key_value_heads", "num_attention_heads", "n_head") or 1)
        return (keys + rows.get("v_proj", keys)) * max(self.tp // max(keys // size, 1), 1)

    def _latent_bytes(self, matrices: Sequence[Matrix], is_sparse: bool) -> float:
        """Return the bytes of one token's latent on one rank."""
        width = sum(matrix.shape[0] for matrix in matrices if matrix.leaf.startswith("kv_a_proj"))
        rotary = count_in(text_config(self.weights.config), "qk_rope_head_dim") or 0
        if is_sparse and self._packs_latent(has_rotary_part=rotary > 0):
            return _scaled_fp8_bytes(width - rotary) + 2 * rotary
        return width * _VALUE_BYTES[self.kv_format]

    def _packs_latent(self, has_rotary_part: bool) -> bool:
        """Say whether a sparse latent is in DeepSeek's own FP8 layout, as FlashMLA needs. It is 656 bytes for 576."""
        if self.gpu_family == "blackwell_rtx":
            return True
        if self.kv_format != "fp8" or self.gpu_family in AMD:
            return False
        return has_sinks(self.weights) or (has_rotary_part and self.gpu_family != "blackwell")

    def _indexer_bytes(self, block: str, layer: int) -> float:
        """Return the bytes of one token's key for the indexer that picks what sparse attention reads, on one rank."""
        config, matrices = text_config(self.weights.config), self.weights.matrices
        if keys := matrices.get(f"{block}.indexer.wk"):
            is_reused = reuses_an_index(self.weights, layer)
            return 0 if is_reused else _scaled_fp8_bytes(keys.shape[0]) / (count_in(config, "index_kpool") or 1)
        if keys := matrices.get(f"{block}.index_k_proj"):
            return 2 * keys.shape[0]
        if f"{block}.indexer.index_qk_proj" in matrices:
            return 2 * (count_in(config, "indexer_head_dim") or 0) / (count_in(config, "indexer_compress_ratio") or 1)
        return 0

    def _compressed(self, block: str) -> Iterator[_Store]:
        """Yield a block's window, then for each compressor its pooled entries and the tokens that wait to be pooled."""
        tensors = self.weights.tensors
        yield _Store(self.tp * _COMPRESSED_LATENT_BYTES, count_in(text_config(self.weights.config), "sliding_window"))
        for compressor in (f"{block}.compressor", f"{block}.indexer.compressor"):
            if f"{compressor}.ape" not in tensors or f"{compressor}.norm.weight" not in tensors:
                continue
            (ratio, width), (size,) = tensors[f"{compressor}.ape"].shape, tensors[f"{compressor}.norm.weight"].shape
            entry_bytes = _scaled_fp8_bytes(size) if ".indexer." in compressor else _COMPRESSED_LATENT_BYTES
            yield _Store(self.tp * entry_bytes / ratio)
            yield _Store(self.tp * 2 * 4 * width, ratio * width // size)  # a value and a score, in float32

    def _state_bytes(self) -> int:
        """Return the bytes of the state of linear attention and Mamba layers, which does not grow with a sequence."""
        blocks = defaultdict(list)
        for matrix in self.weights.matrices.values():
            if matrix.part == "text" and matrix.role in ("linear_attention", "conv"):
                blocks[matrix.parent].append(matrix)
        return sum(_state_of(self.weights, block, matrices) for block, matrices in blocks.items())


def nvfp4_fault(weights: Weights) -> str | None:
    """Complete "An NVFP4 KV cache ..." with why this model cannot have one, or return None."""
    if any(map(is_latent, weights.attention_blocks.values())):
        return "is not known for latent attention"
    size = head_size(weights)
    return f"needs heads in multiples of 16, and these are {size} wide" if size and size % 16 else None


def _state_of(weights: Weights, block: str, matrices: Sequence[Matrix]) -> int:
    """Count the latest inputs of each convolution, and a row of the recurrent state for each output of the block."""
    config, width = text_config(weights.config), _output_width(matrices)
    convolved = sum(matrix.shape[0] * (matrix.shape[-1] - 1) for matrix in matrices if matrix.role == "conv")
    depth = count_in(config, *_STATE_DEPTH_KEYS) or 0
    is_float32 = "float32" in (config.get("mamba_ssm_dtype"), config.get("mamba_ssm_cache_dtype"))
    if not depth and (decay := weights.tensors.get(f"{block}.A_log") or weights.tensors.get(f"{block}.slope_rate")):
        # Each head has a rate of decay and a square state. Kimi's delta attention keeps that in float32.
        depth, is_float32 = width // max(math.prod(decay.shape), 1), f"{block}.A_log" in weights.tensors
    return 2 * convolved + width * depth * (4 if is_float32 else 2)


def _output_width(matrices: Sequence[Matrix]) -> int:
    """Return how many inputs the block's last projection has."""
    return next((matrix.shape[1] for matrix in matrices if matrix.leaf in _OUTPUTS), 0)


def _scaled_fp8_bytes(values: int) -> int:
    return values + 4 * (values // _SCALED_TOGETHER)
