"""`quantization_config` in config.json: how it is written and read."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from calibrators.formats import Scheme, get_scheme
from quantize.errors import QuantizeError
from quantize.formats.compressed_tensors import other_schemes, spelling
from quantize.formats.compressed_tensors.in_transformers import first_scheme
from quantize.formats.description import quantization_section
from quantize.formats.exclusions import filled_from, names_in_transformers, unquantized
from quantize.jsonfile import Json
from quantize.planning.plan import Plan
from quantize.source.heads import other_purpose
from quantize.source.patterns import first_matches

METHOD = "compressed-tensors"
_VERSION = "0.20.1"  # of the library whose layout this is
_WAY_OUT = "Score it in its serving engine instead."


def write(plan: Plan) -> Json:
    matrices = plan.source.matrices
    targets: dict[Scheme, list[str]] = defaultdict(list, {first_scheme(plan): []})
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
        # transformers otherwise decodes in a hook, which sentence-transformers skips by calling `forward` itself.
        **({"dequantize": True} if other_purpose(plan.source) else {}),
    }


@dataclass(frozen=True)
class Group:
    """One of `config_groups`."""

    names: frozenset[str]  # its targets, as they are written
    matched: frozenset[str]  # the modules that its patterns match
    scheme: Scheme
    is_ours: bool  # this export writes the scheme
    weights: Json  # its settings


@dataclass(frozen=True)
class Declared:
    """What the whole section says."""

    groups: tuple[Group, ...]
    ignored: frozenset[str]
    kv_cache: bool

    def group_of(self, module: str) -> Group | None:
        """Return a linear layer's group. As in the library, a name beats a pattern, and a pattern beats a class."""
        if module in self.ignored:
            return None
        by_name = [group for group in self.groups if module in group.names]
        by_pattern = [group for group in self.groups if module in group.matched]
        by_class = [group for group in self.groups if "Linear" in group.names]
        return next(iter(by_name + by_pattern + by_class), None)


def read(config: Json, origin: str, modules: Collection[str]) -> Declared:
    """Read the section of config.json. Its patterns are matched against `modules` alone."""
    with _checked_section(config, origin) as section:
        cache = spelling.essence(section.get("kv_cache_scheme"))
        if cache and cache != spelling.essence(spelling.FP8):
            raise QuantizeError(f"{origin} has a KV cache that is not FP8 with one calibrated scale. {_WAY_OUT}")
        groups = tuple(_group(name, group, origin, modules) for name, group in section["config_groups"].items())
        ignored = section.get("ignore") or ()
        return Declared(groups, frozenset(ignored) | _matched(ignored, origin, modules), bool(cache))


def weight_settings(config: Json, origin: str) -> list[Json]:
    """Return the settings of each group's weights, which are all that a source needs."""
    with _checked_section(config, origin) as section:
        groups = (section.get("config_groups") or {}).values()
        return [weights for group in groups if (weights := spelling.essence(group.get("weights")))]


@contextmanager
def _checked_section(config: Json, origin: str) -> Iterator[Json]:
    section = quantization_section(config)
    if section.get("transform_config"):
        raise QuantizeError(
            f"{origin} has a transform_config: its weights are rotated, and not read here. Give a release without one."
        )
    try:
        yield section
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise QuantizeError(f"The quantization config of {origin} is malformed ({error!r}).") from error


def _matched(entries: Iterable[str], origin: str, modules: Collection[str]) -> frozenset[str]:
    patterns = {entry: entry.removeprefix("re:") for entry in entries if entry.startswith("re:")}
    return frozenset(first_matches(patterns, modules, f"The quantization config of {origin}"))


def _group(name: str, group: Json, origin: str, modules: Collection[str]) -> Group:
    weights, inputs = spelling.essence(group["weights"]), spelling.essence(group.get("input_activations"))
    ours = _our_scheme(weights, inputs) if weights else None
    scheme = ours or (other_schemes.scheme_of(weights, inputs) if weights else None)
    if not (weights and scheme) or group.get("output_activations"):
        raise QuantizeError(
            f"{name} in {origin} is a kind of quantization that cannot be read here. Those that can have weights in "
            f"NVFP4, MXFP4, FP8 or integers of 2 to 8 bits, and do not round outputs. {_WAY_OUT}"
        )
    return Group(frozenset(group["targets"]), _matched(group["targets"], origin, modules), scheme, bool(ours), weights)


def _our_scheme(weights: Json, inputs: Json | None) -> Scheme | None:
    candidates = spelling.schemes()
    size = weights["group_size"]
    if weights["type"] == "int" and weights["num_bits"] in (4, 8) and size and size % 8 == 0:
        options = {"bits": weights["num_bits"], "group_size": size}
        candidates += [get_scheme("int", symmetric=symmetric, **options) for symmetric in (True, False)]
    for scheme in candidates:
        spelled = spelling.group(scheme)
        if (spelling.essence(spelled["weights"]), spelling.essence(spelled["input_activations"])) == (weights, inputs):
            return scheme
    return None
