"""`quantization_config` in config.json: writing beside reading."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from calibrators.formats import Scheme, get_scheme
from quantize.errors import QuantizeError
from quantize.export.compressed_tensors import spelling
from quantize.export.exclusions import filled_from, names_in_transformers, unquantized
from quantize.jsonfile import Json
from quantize.planning.plan import Plan

METHOD = "compressed-tensors"
_VERSION = "0.20.1"  # of the library whose layout this is
_COMPARED = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic")


def write(plan: Plan) -> Json:
    matrices = plan.source.matrices
    targets: dict[Scheme, list[str]] = defaultdict(list)
    aliases = names_in_transformers(plan)
    for name, choice in plan.choices.items():
        # In a multimodal model vLLM nests the head, and translates only the targets that hold a dot.
        targets[choice.scheme].append(r"re:(.*\.)?lm_head$" if name == "lm_head" else name)
        targets[choice.scheme] += aliases.get(name, []) + filled_from(plan, name)
    # vLLM matches a head by its name alone, and asks about an untouched block of experts by the names of its first.
    is_uniform = len(targets) == 1 and not any(matrices[name].role == "lm_head" for name in plan.choices)
    plain = unquantized(plan)
    ignored = [f"re:{re.escape(n)}(\\..*)?$" if n in plan.source.expert_blocks else n for n in plain]
    ignored += [alias for name in aliases if name not in plan.choices for alias in aliases[name]]
    ignored += [other for name in plain for other in filled_from(plan, name)]
    groups = [
        spelling.group(scheme) | {"targets": ["Linear"] if is_uniform else names} for scheme, names in targets.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignored,
        "kv_cache_scheme": None if plan.recipe.kv_cache == "none" else spelling.FP8,
        "version": _VERSION,
    }


class Targets:
    """Module names and `re:` patterns."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = set(entries)
        self._patterns = [re.compile(entry[3:]) for entry in self._names if entry.startswith("re:")]

    def __contains__(self, module: str) -> bool:
        return module in self._names or any(pattern.match(module) for pattern in self._patterns)


@dataclass(frozen=True)
class Declared:
    groups: tuple[tuple[Targets, Scheme], ...]
    ignored: Targets
    kv_cache: bool

    def scheme_of(self, module: str) -> Scheme | None:
        """Of a linear layer. Its name counts before its class."""
        found = (scheme for key in (module, "Linear") for targets, scheme in self.groups if key in targets)
        return None if module in self.ignored else next(found, None)


def read(section: Json, origin: str) -> Declared:
    try:
        groups = section["config_groups"].items()
        known = tuple((Targets(group["targets"]), _scheme(name, group, origin)) for name, group in groups)
        return Declared(known, Targets(section.get("ignore") or ()), bool(section.get("kv_cache_scheme")))
    except (KeyError, TypeError, AttributeError, ValueError, re.error) as error:
        raise QuantizeError(f"The quantization config of {origin} is malformed ({error!r}).") from error


def _scheme(name: str, group: Json, origin: str) -> Scheme:
    def essence(one: Json) -> list[list[object] | None]:
        sides = (one.get(side) for side in ("weights", "input_activations"))
        return [[side.get(key) for key in _COMPARED] if side else None for side in sides]

    weights = group["weights"]
    candidates = spelling.schemes()
    if weights["type"] == "int" and weights.get("group_size") and weights["num_bits"] in (4, 8):
        options = {"bits": weights["num_bits"], "group_size": weights["group_size"]}
        candidates = [one.with_options(**options) if one.weights.name == "int" else one for one in candidates]
        candidates.append(get_scheme("int", symmetric=False, **options))
    for scheme in candidates:
        if essence(spelling.group(scheme)) == essence(group):
            return scheme
    raise QuantizeError(
        f"{name} in {origin} is a kind of quantization that cannot be read here. Those that can: NVFP4, MXFP4, "
        "FP8 by tensor, row or block, W8A8 and W4A8 by token, and 4- and 8-bit groups for weights only."
    )
