"""The modules that a checkpoint leaves unquantized. Engines must be told of each, or they cast it to the format."""

from quantize.planning.plan import Draft


def unquantized(draft: Draft) -> list[str]:
    """Full names. A block whose experts are all unquantized is named once."""
    blocks = draft.source.expert_blocks
    untouched = {block for block, members in blocks.items() if not any(m.name in draft.choices for m in members)}
    names = (
        matrix.expert.block if matrix.expert and matrix.expert.block in untouched else name
        for name, matrix in draft.source.matrices.items()
        if name not in draft.choices and matrix.tensor != name
    )
    return list(dict.fromkeys(names))


def exclusions(draft: Draft) -> list[str]:
    """`unquantized`, spelled for engines that read ModelOpt's format.

    vLLM also excludes any module whose name merely contains an entry, so `mlp.gate` would cover `mlp.gate_up_proj`.
    Such an entry is written `mlp.gat[e]`: no substring of anything, yet an exact match as a glob and as a regex.
    """
    matrices = draft.source.matrices
    packed = "\n".join({spelling for name in draft.choices for spelling in (name, matrices[name].group)})
    return [f"{name[:-1]}[{name[-1]}]" if name in packed else name for name in unquantized(draft)]
