"""Reads a published assignment as a pattern: a scheme for each role, layer and projection, whatever the names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from quantize.errors import QuantizeError, some
from quantize.families.table import PROJECTIONS
from quantize.formats.description import Description, Storage, key_of
from quantize.inspection.differences import is_linear
from quantize.inspection.overview import places_of
from quantize.module_names import condense
from quantize.source.matrices import Matrix, is_latent
from quantize.source.weights import Weights

T = TypeVar("T")
Block = dict[str, Storage | None]  # one role's matrices in one layer, by projection
Blocks = dict[int | None, Block]  # by layer

_DEEPEST = 4_096
_FEWEST_LAYERS_EXCLUDED = 8  # exclusions that name fewer may be those of a model's first layers alone
_LAYER_NUMBER = re.compile(r"(?<=layers\.)\d{1,9}")
_ALL_PROJECTIONS = "all"  # `places_of` gives a whole block of experts this name
_SYNONYMS = {"fc1": "up", "c_fc": "up", "linear_fc1": "up", "dense_h_to_4h": "up", **PROJECTIONS}
_SYNONYMS |= dict.fromkeys(("o_proj", "out_proj", "proj", "wo", "dense", "c_proj"), "down")
_SYNONYMS |= dict.fromkeys(("fc2", "linear_fc2", "dense_4h_to_h"), "down")
# A layer that has one of these roles has no place for the role that they are listed under.
_RIVALS = {
    "attention": ("linear_attention",),
    "indexer": ("linear_attention",),
    "linear_attention": ("attention",),
    "conv": ("attention",),
    "mlp": ("routed_expert", "shared_expert", "router"),
    "routed_expert": ("mlp",),
    "shared_expert": ("mlp",),
    "router": ("mlp",),
}


@dataclass(frozen=True)
class Pattern:
    roles: Mapping[tuple[str, str], Blocks]  # by part and role. A layer that lacks the role has no block
    layers: Mapping[str, range]  # by part
    lists_only_quantized: bool
    notes: tuple[str, ...]  # what had to be assumed


def projection_of(matrix: Matrix) -> str:
    """Name a matrix within its block. `down` is the one that gives the block's output."""
    return _SYNONYMS.get(matrix.leaf, matrix.leaf)


def commonest(values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]


def layers_of(matrices: Iterable[Matrix]) -> dict[str, range]:
    """Return the layers of each part. Only an MTP part may begin past 0."""
    numbers = defaultdict(set)
    for matrix in matrices:
        if matrix.part and matrix.layer is not None:
            numbers[matrix.part].add(matrix.layer)
    return {part: range(min(seen) if part == "mtp" else 0, max(seen) + 1) for part, seen in numbers.items()}


def read_pattern(description: Description, source: Weights) -> Pattern:
    """`source` lends its names to a file that lists only what it excludes."""
    notes = ["The file looks cut off, so layers may be missing. See `quantize inspect`."] * description.is_partial
    if description.default:
        placed = list(_by_exclusions(description, source))
        notes.append("The file lists only what it leaves out, so those names were matched with this model's.")
    else:
        formats = {name: replace(storage, calibrator=None) for name, storage in description.modules.items()}
        placed = [(place, formats.get(name)) for name, place in places_of(description).items()]
        if not description.stored:
            placed = _with_mtp(_with_linear_attention(placed), notes)
    if unknown := [place.name for place, storage in placed if storage and not (place.part and place.role)]:
        notes.append(f"No role is known for the published {some(condense(unknown), 3)}, so nothing follows them.")
    layers = layers_of(place for place, _ in placed)
    if any(len(numbers) > _DEEPEST for numbers in layers.values()):
        raise QuantizeError(f"{description.origin} numbers a layer past {_DEEPEST:,}, which no model has. Correct it.")
    if not description.stored and not description.default and "text" in layers:
        notes.append(f"Roles were read from the file's names, which show {len(layers['text']):,} layers.")
    roles = _blocks(placed, notes)
    if lists_only_quantized := not description.stored and not description.plain and not description.default:
        _add_unlisted(roles, layers)
    return Pattern(roles, layers, lists_only_quantized, tuple(notes))


Placed = list[tuple[Matrix, Storage | None]]


def _blocks(placed: Placed, notes: list[str]) -> dict[tuple[str, str], Blocks]:
    found = defaultdict(list)
    for place, storage in placed:
        if place.part and place.role:
            name = projection_of(place)
            for projection in ("gate", "up", "down") if name == _ALL_PROJECTIONS else (name,):
                found[place.part, place.role, place.layer, projection].append(storage)
    if any(role == "routed_expert" and len(set(storages)) > 1 for (_, role, _, _), storages in found.items()):
        notes.append("Where the published experts of one layer differ, all follow the commonest scheme among them.")
    roles: dict[tuple[str, str], Blocks] = {}
    for (part, role, layer, projection), storages in found.items():
        roles.setdefault((part, role), {}).setdefault(layer, {})[projection] = commonest(storages)
    return roles


def _add_unlisted(roles: dict[tuple[str, str], Blocks], layers: Mapping[str, range]) -> None:
    """Add what a file that lists only quantized modules leaves out. A layer has each role unless it has a rival."""
    listed = {key: set(blocks) for key, blocks in roles.items()}
    for (part, role), blocks in roles.items():
        taken = {layer for rival in _RIVALS.get(role, ()) for layer in listed.get((part, rival), ())}
        if None not in blocks:
            blocks |= {layer: {} for layer in layers[part] if layer not in blocks and layer not in taken}


def _with_linear_attention(placed: Placed) -> Placed:
    """Tell linear attention that is called self_attn, as GLM's is, by the latent attention in the other layers."""
    blocks = defaultdict(list)
    for place, _ in placed:
        if (place.part, place.role) == ("text", "attention"):
            blocks[place.parent].append(place)
    if not any(map(is_latent, blocks.values())):
        return placed
    linear = {block for block, members in blocks.items() if any(place.leaf == "k_proj" for place in members)}
    return [(replace(place, role="linear_attention") if place.parent in linear else place, s) for place, s in placed]


def _with_mtp(placed: Placed, notes: list[str]) -> Placed:
    """Tell an MTP layer that is numbered after the decoder's last. A real last layer is quantized less, if anything."""
    layered = [(place, storage) for place, storage in placed if place.part == "text" and place.layer is not None]
    last = max((place.layer or 0 for place, _ in layered), default=0)
    earlier = {(place.role, place.leaf) for place, storage in layered if storage and place.layer != last}
    own = {(place.role, place.leaf) for place, storage in layered if storage and place.layer == last}
    # It repeats a decoder layer, so it also has roles that the others have.
    if not (own - earlier and len({role for role, _ in own & earlier}) > 1):
        return placed
    notes.append(f"The file's layer {last} quantizes modules that no other does, so it is taken for an MTP layer.")
    return [(replace(p, part="mtp") if (p.part, p.layer) == ("text", last) else p, storage) for p, storage in placed]


def _by_exclusions(description: Description, source: Weights) -> Iterator[tuple[Matrix, Storage | None]]:
    """Yield what the file would make of the source's kinds of matrices, in each of the layers that it shows."""
    globs = tuple(key_of(glob) for glob in description.excluded)
    named = {int(number) for glob in globs if "vis" not in glob for number in _LAYER_NUMBER.findall(glob)}
    depth = max(named, default=0) + 1
    if named and (len(named) < _FEWEST_LAYERS_EXCLUDED or len(named) <= max(named)):
        raise QuantizeError(
            f"{description.origin} leaves out parts of some layers, and does not say how many layers there are. "
            "Give the checkpoint's folder or hub id."
        )
    excludes = replace(description, excluded=globs).excludes
    linear = (matrix for matrix in source.matrices.values() if matrix.part == "text" and is_linear(matrix.role))
    kinds = {re.sub(r"\d+", "0", matrix.name): matrix for matrix in linear}
    for matrix in kinds.values():
        for layer in [None] if matrix.layer is None else range(depth):
            name = key_of(matrix.name).replace(f".{matrix.layer}.", f".{layer}.", 1)
            yield replace(matrix, layer=layer), None if excludes(name) else description.default
