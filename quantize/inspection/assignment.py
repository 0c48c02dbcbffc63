"""Applies a description to a source: says how each of its matrices would be stored."""

from collections.abc import Mapping
from dataclasses import replace

from quantize.engine.model.architecture import UnknownArchitectureError
from quantize.engine.model.meta_model import MetaModel
from quantize.errors import QuantizeError, some
from quantize.formats.description import Description, Storage
from quantize.inspection import dump
from quantize.inspection.differences import is_linear
from quantize.module_names import condense
from quantize.planning.plan import Plan
from quantize.source.weights import Weights

Assignment = dict[str, Storage]  # by the source's matrix name; what is absent is not quantized


def refuse_unsupported(description: Description) -> None:
    """Refuse a description that no recipe can follow, and name all the reasons."""
    lacking: dict[str, list[str]] = {}
    for name, storage in {**description.modules, "its linear layers": description.default}.items():
        if storage and not storage.is_ours:
            lacking.setdefault(storage.format, []).append(name)
    reasons = [f"{scheme} in {some(condense(names), 3)}" for scheme, names in lacking.items()]
    if reasons := [*reasons, *description.unsupported]:
        raise QuantizeError(
            f"{description.origin} has what cannot be made here: {'; '.join(reasons)}. "
            "docs/schemes.md lists the schemes that can."
        )


def assign(description: Description, source: Weights, trust_remote_code: bool = False) -> Assignment:
    """Return how the description stores each of the source's matrices."""
    if description.default:
        linear = (m for m in source.matrices.values() if is_linear(m.role) and m.part)
        return {m.name: description.default for m in linear if not description.excludes(m.name)}
    entries = _entries(description, source, trust_remote_code)
    if unplaced := _unplaced(description, entries):
        raise QuantizeError(
            f"{source.files.name} has no {some(condense(unplaced))}, which {description.origin} quantizes. "
            "Give the model that it was made from."
        )
    assignment = {name: description.modules[entry] for name, entry in entries.items()}
    if description.dump:  # it alone tells the calibrators
        for name, entry in _entries(description.dump, source, trust_remote_code).items():
            if name in assignment:
                assignment[name] = replace(assignment[name], calibrator=description.dump.modules[entry].calibrator)
    return assignment


def planned(plan: Plan) -> Assignment:
    """Return how a plan stores each matrix, in the same words."""
    return {
        name: replace(
            Storage.of(choice.scheme),
            scale_encoding=choice.scale_encoding,
            calibrator=(*choice.chain.methods, choice.chain.last.name),
        )
        for name, choice in {**plan.choices, **plan.convolutions}.items()
    }


def _entries(description: Description, source: Weights, trust_remote_code: bool) -> dict[str, str]:
    """Return the description's entry for each matrix that has one."""
    entries = {name: entry for name in source.matrices if (entry := description.entry_of(name))}
    if description.kind == dump.KIND and _unplaced(description, entries):
        renamed = _names_in_memory(source, trust_remote_code).items()
        entries |= {name: entry for name, other in renamed if (entry := description.entry_of(other))}
    return entries


def _unplaced(description: Description, entries: Mapping[str, str]) -> list[str]:
    placed = set(entries.values())
    return [name for name in description.modules if name not in placed]


def _names_in_memory(source: Weights, trust_remote_code: bool) -> dict[str, str]:
    """Return each matrix's name once transformers has loaded it, which is the name in a dump."""
    try:
        meta_model = MetaModel(source, trust_remote_code=trust_remote_code)
    except UnknownArchitectureError:
        return {}
    names = {name: meta_model.names[modules[0]] for name, modules in meta_model.modules.items()}
    for module, block in meta_model.blocks.items():
        for index, expert in enumerate(block.experts):
            names |= {matrix.name: f"{meta_model.names[module]}.{index}.{leaf}_proj" for leaf, matrix in expert.items()}
    return names
