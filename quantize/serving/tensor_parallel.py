"""Tensor parallelism: whether each rank's share of every matrix is whole heads and whole blocks of its scheme.

The rules are vLLM's. The other engines divide the same matrices in the same way.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from calibrators.formats import Scheme
from calibrators.formats.integer import AsymmetricInt
from quantize.serving.assignment import Assignment, Findings, no, note, unknown
from quantize.serving.attention import count_in
from quantize.serving.common import ZERO_POINT_ROWS
from quantize.serving.schemes import row_of
from quantize.source.matrices import Matrix, is_latent, text_config

_LARGEST_LISTED = 64
_VOCABULARY_PADDING = 64
# By the last part of a name. Each rank holds the whole of any other matrix.
_BY_INPUT = {"o_proj", "out_proj", "down_proj", "w2", "fc2", "linear_fc2", "c_proj", "proj", "dense", "dense_4h_to_h"}
_BY_KV_HEAD = {"k_proj", "v_proj"}
_BY_OUTPUT = {
    *("q_proj", "q_b_proj", "kv_b_proj", "qkv", "c_attn", "query_key_value"),
    *("gate_proj", "up_proj", "w1", "w3", "fc1", "linear_fc1", "c_fc", "dense_h_to_4h"),
    *("in_proj_z", "in_proj_b", "in_proj_a", "b_proj"),
}
_DIVIDED_ROLES = ("attention", "linear_attention", "mlp", "routed_expert", "shared_expert", "projector")
_HEADS = ("num_attention_heads", "n_head", "linear_num_key_heads", "linear_num_value_heads", "linear_num_heads")
_VISION_ADVICE = "unless --mm-encoder-tp-mode data keeps the vision tower whole"


class _Axis(NamedTuple):
    """One side of some matrices, which the ranks divide."""

    what: str  # inputs or outputs
    size: int
    most_shares: int | None  # beyond as many ranks as there are KV heads, a head is copied
    scheme: Scheme | None
    is_expert: bool
    is_vision: bool

    @property
    def multiple(self) -> int:
        if self.scheme is None:
            return 1
        row = row_of(self.scheme.name)
        if for_kernel := row.expert_multiple if self.is_expert else row.dense_multiple:
            return for_kernel
        if self.what == "outputs" and isinstance(self.scheme.weights, AsymmetricInt):
            return ZERO_POINT_ROWS
        return self.scheme.block if self.what == "inputs" else self.scheme.weights.tile_rows


class Sharding:
    """Judges how the ranks would divide an assignment's matrices."""

    def __init__(self, assignment: Assignment) -> None:
        weights = assignment.weights
        self._assignment, self._count = assignment, partial(count_in, text_config(weights.config))
        has_kv_heads = not any(map(is_latent, weights.attention_blocks.values()))
        self._kv_heads = self._count("num_key_value_heads") if has_kv_heads else None
        self._axes: dict[_Axis, dict[str, None]] = defaultdict(dict)
        seen = set()  # a block has hundreds of experts that are alike
        for matrix in weights.matrices.values():
            name, scheme = matrix.expert.block if matrix.expert else matrix.name, assignment.schemes.get(matrix.name)
            is_divided = matrix.role in _DIVIDED_ROLES and matrix.part in ("text", "vision") and len(matrix.shape) == 2
            if is_divided and (key := (name, matrix.leaf, matrix.shape, id(scheme))) not in seen:
                seen.add(key)
                for axis in self._sides(matrix):
                    self._axes[_Axis(*axis, scheme, bool(matrix.expert), matrix.part == "vision")][name] = None

    def sizes(self) -> tuple[int, ...]:
        """Return the numbers of ranks that surely work."""
        tried = range(1, _LARGEST_LISTED + 1)
        return tuple(tp for tp in tried if all(finding.kind == "note" for finding in self.findings(tp)))

    def findings(self, tp: int) -> Findings:
        if tp == 1:
            return
        if counts := list(self._counts(tp)):
            yield from counts
            return
        for axis, names in self._axes.items():
            yield from _share(axis, tp, list(names))

    def _counts(self, tp: int) -> Findings:
        """Yield the counts of heads, tokens and experts that `tp` does not suit, whatever the schemes."""
        weights, kv_heads = self._assignment.weights, self._kv_heads
        for key in _HEADS:
            if (heads := self._count(key)) and heads % tp:
                yield from no(f"{tp} ranks cannot divide the {heads} heads of {key}")
        if kv_heads and kv_heads % tp and tp % kv_heads:
            yield from no(f"{tp} ranks can neither divide nor copy the {kv_heads} KV heads")
        if (vocabulary := self._count("vocab_size")) and (vocabulary + -vocabulary % _VOCABULARY_PADDING) % tp:
            yield from no(f"{tp} ranks cannot divide the vocabulary, padded to a multiple of {_VOCABULARY_PADDING}")
        experts = self._count("num_experts") or self._count("num_local_experts") or tp
        if self._assignment.family.vllm.needs_an_expert_a_rank and weights.expert_blocks and experts < tp:
            yield from no(f"{tp} ranks are more than the {experts} experts")
        tower = weights.config.get("vision_config")
        heads = tower.get("num_heads") or tower.get("num_attention_heads") if isinstance(tower, dict) else None
        if isinstance(heads, int) and heads % tp:
            yield from unknown(f"{tp} ranks cannot divide the vision tower's {heads} heads, {_VISION_ADVICE}")

    def _sides(self, matrix: Matrix) -> Iterator[tuple[str, int, int | None]]:
        """Yield each divided side's name, size and most shares. A matrix that is stored fused has one for each part."""
        rows, columns = matrix.shape
        kv_heads = self._kv_heads if (matrix.part, matrix.role) == ("text", "attention") else None
        if matrix.role == "projector" and not matrix.leaf.startswith("linear_fc"):
            return
        if matrix.leaf in _BY_INPUT:
            yield "inputs", columns, None
        elif matrix.leaf == "qkv_proj" and kv_heads and (heads := self._count("num_attention_heads")):
            head = rows // (heads + 2 * kv_heads)
            yield from (("outputs", head * heads, None), ("outputs", head * kv_heads, kv_heads))
        elif matrix.leaf == "in_proj_qkv":
            keys = (self._count("linear_num_key_heads") or 0) * (self._count("linear_key_head_dim") or 0)
            yield from (("outputs", keys, None), ("outputs", rows - 2 * keys, None))
        elif matrix.leaf == "gate_up_proj":
            yield "outputs", rows // 2, None
        elif matrix.leaf in _BY_KV_HEAD | _BY_OUTPUT:
            yield "outputs", rows, kv_heads if matrix.leaf in _BY_KV_HEAD else None


def _share(axis: _Axis, tp: int, names: list[str]) -> Findings:
    share, rest = divmod(axis.size, min(tp, axis.most_shares or tp))
    label = axis.scheme.label if axis.scheme else ""
    row = row_of(label)
    triton, cutlass = (row.triton_expert_multiple, row.cutlass_expert_multiple) if axis.is_expert else (0, 0)
    each = f"each of {tp} ranks gets {share} of the {axis.size} {axis.what} of {{}}"
    refuse, advice = (unknown, f", {_VISION_ADVICE}") if axis.is_vision else (no, "")
    if rest:
        yield from refuse(f"{tp} ranks cannot divide the {axis.size} {axis.what} of {{}}{advice}", names)
    elif share % axis.multiple and triton and not share % triton:
        yield from unknown(f"{each}, which only Triton's kernel takes, in smaller groups than are scored", names)
    elif share % axis.multiple:
        yield from refuse(f"{each}, and {label} needs a multiple of {axis.multiple}{advice}", names)
    elif axis.what == "inputs" and cutlass and share % cutlass:
        yield from note(f"{each}, and CUTLASS's kernels need a multiple of {cutlass}", names)
