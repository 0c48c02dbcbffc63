"""Reads ModelOpt's summary of its quantizers, with or without its line breaks."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from quantize.errors import QuantizeError, some
from quantize.formats.description import KV_CACHES, NONE, Description, Storage
from quantize.module_names import condense

KIND = "ModelOpt quantizer dump"
MARK = "Quantizer("

_ENTRY = re.compile(r"(?<!\S)(\S++) \w*Quantizer\(((?:[^()]++|\([^()]*+\))*+)\)")
_COUNT = re.compile(r"(\d{1,12}) TensorQuantizers found")
_SIDE = re.compile(r"(.+)\.(?:(\w+)_)?(weight|input)_quantizer(s?)(?:\.(\d+))?")
_AMAX = re.compile(r"amax=(?:\[[^,\]]*, )?([^\s\](]+)")
_MEASURED = re.compile(r",? amax=(\[.*?\])?\S*| calibrator=\S+| fake| (quant|calib)\b")
_INT = re.compile(r"(\d) bit block_sizes=\{-1: (\d{1,9})(?:, 'type': 'static')?\}")
_FORMATS = {
    "(4, 3) bit per-tensor": "fp8",
    "(4, 3) bit block_sizes={-1: 128, -2: 128}": "fp8_block",
    "(4, 3) bit block_sizes={-1: 32, 'scale_bits': (8, 0), 'type': 'dynamic'}": "mxfp8",
    "(2, 1) bit block_sizes={-1: 32, 'scale_bits': (8, 0), 'type': 'dynamic'}": "mxfp4",
    "(2, 1) bit block_sizes={-1: 16, 'scale_bits': (4, 3), 'type': 'dynamic'}": "nvfp4",
    "(2, 1) bit block_sizes={-1: 16, 'scale_bits': (4, 3), 'type': 'static'}": "nvfp4",
}
# The scheme for each pair of formats: the weight's and the input's.
_SCHEMES = {
    ("nvfp4", "nvfp4"): "nvfp4",
    ("nvfp4", NONE): "nvfp4_w4a16",
    ("fp8", "fp8"): "fp8",
    ("fp8_block", NONE): "fp8_block",
    ("mxfp8", "mxfp8"): "mxfp8",
    ("mxfp8", NONE): "mxfp8",  # ModelOpt's export declares dynamic activations either way
    ("mxfp4", NONE): "mxfp4",
    ("mxfp4", "mxfp4"): "mxfp4_w4a4",
}
_OFF = "disabled"

CalibratorOf = Callable[[str], tuple[str, ...]]  # from the text of a weight's quantizer


def _printed_calibrator(text: str) -> tuple[str, ...]:
    return ("mse",) if re.search(r"calibrator=\w*MSE", text, re.IGNORECASE) else ("max",)


def read_dump(text: str, origin: str, calibrator_of: CalibratorOf = _printed_calibrator) -> Description:
    text = " ".join(text.replace("|", " ").split())
    quantizers = _quantizers(text, origin)
    modules, plain, experts = _modules(quantizers, calibrator_of)
    enabled = {name: entry for name, entry in quantizers.items() if not entry.startswith(_OFF)}
    ranges = {name: amax for name, entry in enabled.items() if (amax := _amax(entry)) is not None}
    kv_cache, unsupported = _kv_cache(quantizers)
    if others := [name for name in enabled if not _SIDE.fullmatch(name) and not _is_kv(name)]:
        unsupported.append(f"the quantizers {some(condense(others), 3)}")
    counts = {"quantizers": len(quantizers), "enabled quantizers": len(enabled)}
    # ModelOpt's own layout for integers and MXFP4 is not among our exports.
    is_modelopt = not any(storage.scheme in ("int", "mxfp4", "mxfp4_w4a4") for storage in modules.values())
    incomplete = tuple(_incomplete(text, len(quantizers)))
    return Description(
        origin,
        KIND,
        "modelopt" if is_modelopt else "compressed_tensors",
        modules,
        plain,
        kv_cache=kv_cache,
        counts=counts | ({"experts in a layer": experts} if experts else {}),
        ranges=ranges,
        suspects=(*incomplete, *_suspects(enabled, ranges)),
        unsupported=tuple(unsupported),
        is_partial=bool(incomplete),
    )


def _quantizers(text: str, origin: str) -> dict[str, str]:
    entries = _ENTRY.findall(text)
    if not entries or len(entries) != text.count(MARK):
        rest = _ENTRY.sub("", text)
        near = rest[max(rest.find(MARK) - 80, 0) :][:120].strip()
        raise QuantizeError(f"{origin} has a quantizer that cannot be read, near {near!r}. Copy the whole dump again.")
    quantizers: dict[str, str] = {}
    for name, entry in entries:
        if quantizers.setdefault(name, entry) != entry:
            raise QuantizeError(f"{origin} lists {name} twice, with different values. Keep one dump to a file.")
    return quantizers


def _modules(
    quantizers: Mapping[str, str], calibrator_of: CalibratorOf
) -> tuple[dict[str, Storage], tuple[str, ...], int]:
    """Return the quantized modules, the others, and how many experts of a layer are listed."""
    weights: dict[tuple[str, str], dict[str | None, str]] = defaultdict(dict)
    inputs: dict[tuple[str, str], str] = {}
    for name, entry in quantizers.items():
        if match := _SIDE.fullmatch(name):
            parent, stack, side, plural, index = match.groups()
            if index and not plural:
                entry, index = "several formats in turn", None
            if side == "weight":
                weights[parent, stack][index] = entry
            else:
                inputs[parent, stack] = entry
    modules: dict[str, Storage | None] = {}
    for parent, stack in dict.fromkeys([*weights, *inputs]):
        entries = weights.get((parent, stack)) or {None: _OFF}
        stored = {i: _storage(entry, inputs.get((parent, stack), _OFF), calibrator_of) for i, entry in entries.items()}
        # Under expert parallelism a dump lists one rank's experts, so where they agree they stand for all.
        stored = {None: next(iter(stored.values()))} if len(set(stored.values())) == 1 else stored
        for leaf in ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,):
            modules |= {".".join(filter(None, (parent, index, leaf))): storage for index, storage in stored.items()}
    experts = max((len(entries) for entries in weights.values() if None not in entries), default=0)
    plain = tuple(name for name, storage in modules.items() if not storage and not re.search(r"norm|\.ln_", name))
    return {name: storage for name, storage in modules.items() if storage}, plain, experts


def _storage(weight: str, inputs: str, calibrator_of: CalibratorOf) -> Storage | None:
    formats = _format(weight), _format(inputs)
    if formats == (NONE, NONE):
        return None
    if formats in _SCHEMES:
        storage = Storage(_SCHEMES[formats])
    elif formats[1] == NONE and (match := _INT.fullmatch(formats[0])):
        storage = Storage("int", int(match[1]), int(match[2]))
    else:
        return Storage(f"weights {formats[0]}, inputs {formats[1]}")
    return replace(storage, calibrator=calibrator_of(weight))


def _format(entry: str) -> str:
    """Return our name for a quantizer's number format, or else its own words without what was measured."""
    if entry == _OFF:
        return NONE
    words = _MEASURED.sub("", re.sub(r"(pre_quant_scale)=(\[.*?\])?\S*", r"\1", entry))
    ordered = re.sub(r"(?<=\{)[^{}]*", lambda match: _axes_first(match[0]), words)
    return _FORMATS.get(ordered, ordered)


def _axes_first(items: str) -> str:
    """Sort the items of `block_sizes`, which ModelOpt prints in the order in which they were written."""
    return ", ".join(sorted(re.split(r", (?=['-])", items), key=lambda item: item.lstrip("'")))


def _amax(entry: str) -> float | None:
    try:
        return float(match[1]) if (match := _AMAX.search(entry)) else None
    except ValueError:  # dynamic, None or meta
        return None


def _is_kv(name: str) -> bool:
    return name.endswith(("k_bmm_quantizer", "v_bmm_quantizer"))


def _kv_cache(quantizers: Mapping[str, str]) -> tuple[str, list[str]]:
    # A vision tower's attention has these quantizers too, and no cache.
    entries = (entry for name, entry in quantizers.items() if _is_kv(name) and not re.search(r"visual|vision", name))
    kinds = sorted({_format(entry) + ("_cast" if "(const)" in entry else "") for entry in entries}) or [NONE]
    label = " and ".join(kinds)
    return label, [] if label in KV_CACHES else [f"a KV cache of {label}"]


def _incomplete(text: str, listed: int) -> Iterator[str]:
    count = _COUNT.search(text)
    if not count:
        yield "Its last line, which counts the quantizers, is missing: the dump may be cut off."
    elif int(count[1]) != listed:
        yield f"It counts {int(count[1]):,} quantizers and lists {listed:,}: some were lost in copying."


def _suspects(enabled: Mapping[str, str], ranges: Mapping[str, float]) -> Iterator[str]:
    faults = {
        "have ranges that all print as zero": [name for name, amax in ranges.items() if amax == 0],
        "have a NaN or infinite range": [name for name, amax in ranges.items() if not math.isfinite(amax)],
        "are enabled, but never got a range": [name for name, entry in enabled.items() if "amax=dynamic" in entry],
    }
    yield from (f"{len(names):,} quantizers {what}: {some(condense(names))}" for what, names in faults.items() if names)
