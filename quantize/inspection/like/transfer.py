"""Lays a pattern over a model: each matrix gets the scheme of its role and projection at the same relative depth."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeVar

from quantize.formats.description import Storage
from quantize.inspection.assignment import Assignment
from quantize.inspection.like.pattern import Block, Blocks, Pattern, commonest, layers_of, projection_of
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights

T = TypeVar("T")

# The roles that a role follows if the pattern lacks it, in order. Beside experts, what every token uses is kept apart.
_MIXERS = {"attention": ("linear_attention",), "linear_attention": ("attention",)}
_OF_DENSE = _MIXERS | {"routed_expert": ("mlp",), "shared_expert": ("mlp",)}
_OF_SPARSE = _MIXERS | {"shared_expert": ("mlp", "attention"), "mlp": ("shared_expert", "attention")}


def transfer(pattern: Pattern, source: Weights) -> tuple[Assignment, list[str]]:
    """Return how the source's matrices are stored, and notes on the roles that the two models do not share."""
    by_role = defaultdict(list)
    for matrix in source.matrices.values():
        if matrix.part and matrix.role:
            by_role[matrix.part, matrix.role].append(matrix)
    layers, wanted, notes, used = layers_of(source.matrices.values()), Assignment(), [], set[tuple[str, str]]()
    for (part, role), matrices in by_role.items():
        donors = _donors(pattern, part, role, has_experts=(part, "routed_expert") in by_role)
        blocks = {layer: block for donor in donors for layer, block in pattern.roles[part, donor].items()}
        used |= {(part, donor) for donor in donors}
        taken = _following(blocks, pattern.layers.get(part, range(1)), matrices, layers.get(part, range(1)))
        if taken and donors != [role]:
            notes.append(f"The role {_title(part, role)} follows the published {' and '.join(donors)}.")
        wanted |= taken
    quantized = (key for key, blocks in pattern.roles.items() if any(any(one.values()) for one in blocks.values()))
    if unused := [_title(*key) for key in quantized if key not in used]:
        notes.append(f"This model lacks roles that the published one quantizes: {', '.join(unused)}.")
    return wanted, notes


def resampled(values: Sequence[T], length: int) -> list[T]:
    """Stretch or shrink a sequence. Its ends stay, and each value keeps its place and its share, even if it recurs."""
    count, owed, result = len(values), Counter[T](), []
    for at in range(length):
        start, stop = at * count, (at + 1) * count  # in parts, of which each old value has `length`
        covered = range(start // length, -(-stop // length))
        for old in covered:
            owed[values[old]] += min((old + 1) * length, stop) - max(old * length, start)
        most_owed = max((values[old] for old in covered), key=owed.__getitem__)
        result.append(values[0] if at == 0 else values[-1] if at == length - 1 else most_owed)
        owed[result[-1]] -= count
    return result


def _title(part: str, role: str) -> str:
    return role if part == "text" else f"{role} ({part})"


def _donors(pattern: Pattern, part: str, role: str, has_experts: bool) -> list[str]:
    """Return the pattern's roles that this one follows. Where two are in one layer, the later counts."""

    def published(*roles: str) -> list[str]:
        return [one for one in roles if (part, one) in pattern.roles]

    if role == "mlp" and not has_experts:  # it is the bulk of the model, as experts are
        return published("mlp", "routed_expert")
    if role == "lm_head" and not published(role) and not pattern.lists_only_quantized:  # the published head is tied
        return published("embedding")
    stand_ins = _OF_SPARSE if published("routed_expert") else _OF_DENSE
    return published(role, *stand_ins.get(role, ()))[:1]


def _following(blocks: Blocks, theirs: range, matrices: list[Matrix], ours: range) -> Assignment:
    """Return how the matrices of one role are stored, given the published blocks that they follow."""
    if not blocks:
        return {}
    numbered = [layer for layer in blocks if layer is not None]
    # A layer that has no such block stands for the nearest that has.
    column = [blocks[min(numbered, key=lambda other: abs(other - layer), default=None)] for layer in theirs]
    projections, listed = set(map(projection_of, matrices)), {name for block in blocks.values() for name in block}
    # If the names are the same in both models, what the pattern does not list is not quantized.
    known = projections if listed <= projections else listed
    by_depth = {name: resampled([_pick(block, name, known) for block in column], len(ours)) for name in projections}

    def storage_of(matrix: Matrix) -> Storage | None:
        if matrix.layer is None:
            return _pick(blocks.get(None, column[0]), projection_of(matrix), known)
        return by_depth[projection_of(matrix)][matrix.layer - ours.start]

    return {matrix.name: storage for matrix in matrices if (storage := storage_of(matrix))}


def _pick(block: Block, projection: str, known: set[str]) -> Storage | None:
    """A projection that the pattern does not know follows those on its side of the block: its inputs, or its output."""
    if projection in known:
        return block.get(projection)
    alike = [storage for name, storage in block.items() if (name == "down") == (projection == "down")]
    return commonest(alike) if alike else None
