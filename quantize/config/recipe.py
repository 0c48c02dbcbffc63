"""What a recipe may say.

`calibrators` is imported only where it is used. It imports torch, which a mistyped key should not have to wait for.
"""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    StrictBool,
    StrictInt,
    ValidationInfo,
    model_validator,
)

from quantize.config.base import QUICK, Schema
from quantize.errors import brief, suggest

Role = Literal[
    "attention",
    "linear_attention",
    "indexer",
    "mlp",
    "routed_expert",
    "shared_expert",
    "router",
    "conv",
    "projector",
    "embedding",
    "lm_head",
]
Part = Literal["text", "vision", "mtp"]
Engine = Literal["vllm", "sglang", "tensorrt_llm"]

_LOWEST_FLOAT16_EXPONENT = -14
_MIX = re.compile(r"i?q\d(_[a-z0-9]{1,3}){1,2}", re.IGNORECASE)
_RANGE = re.compile(r"\s*(-?\d+)\s*(?:\.\.\s*(-?\d+)\s*)?")


def layer_bounds(entry: int | str) -> tuple[int, int]:
    """Return the first and last layer of an entry such as `3`, `-1` or `"4..7"`."""
    match = _RANGE.fullmatch(str(entry))
    if not match:
        raise ValueError(f'{entry!r} is not a layer or a range; write 3, -1 or "4..7"')
    return int(match[1]), int(match[2] or match[1])


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _layer(entry: int | str) -> int | str:
    layer_bounds(entry)
    return entry


def _mix(value: Any) -> bool | str:
    if isinstance(value, str) and _MIX.fullmatch(value):
        return value.lower()
    if value not in (True, False):
        raise ValueError(f"give true, false or the name of one of llama.cpp's mixes, such as q4_k_s; got {value!r}")
    return bool(value)


def _one_of(kind: str, choices: Callable[[], list[str]]) -> AfterValidator:
    def check(name: str, info: ValidationInfo) -> str:
        if info.context != QUICK and name not in (known := choices()):
            raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(known)}.{suggest(name, known)}")
        return name

    return AfterValidator(check)


def _calibrators() -> list[str]:
    from calibrators.registry import names

    return names()


def _schemes() -> list[str]:
    from calibrators.formats import SCHEMES

    return [*SCHEMES]


CalibratorName = Annotated[str, _one_of("calibrator", _calibrators)]
Chain = Annotated[tuple[CalibratorName, ...], BeforeValidator(_listed), Field(min_length=1)]
SchemeName = Annotated[str, _one_of("scheme", _schemes)]
Layers = tuple[Annotated[StrictInt | str, AfterValidator(_layer)], ...]


class Rule(Schema):
    """Selects the matrices that meet all of its conditions, and says how to store them."""

    roles: Annotated[tuple[Role, ...], BeforeValidator(_listed), Field(min_length=1)] | None = None
    names: Annotated[tuple[str, ...], BeforeValidator(_listed), Field(min_length=1)] | None = None
    layers: Annotated[Layers, BeforeValidator(_listed), Field(min_length=1)] | None = None
    part: Part = "text"
    scheme: Annotated[str, _one_of("scheme", lambda: [*_schemes(), "none"])]
    bits: int | None = None
    group_size: int | None = None
    symmetric: StrictBool | None = None
    # Some tensors get other types, as in llama.cpp's mix of this name. True: in the scheme's usual mix.
    mix: Annotated[StrictBool | str, BeforeValidator(_mix)] = False
    calibrator: Chain | None = None
    scale_encoding: Literal["csf_32x2_v1"] | None = None
    required: bool = False
    optional: bool = False  # its names need not match

    @model_validator(mode="after")
    def _options_fit_the_scheme(self) -> "Rule":
        if self.scheme != "int" and (self.bits is not None or self.group_size is not None):
            raise ValueError(f"bits and group_size belong to scheme int, not {self.scheme}")
        if self.scheme != "int" and self.symmetric is not None:
            raise ValueError(f"symmetric belongs to scheme int, not {self.scheme}")
        if self.scale_encoding and not self.scheme.startswith("nvfp4"):
            raise ValueError(f"scale_encoding packs NVFP4 block scales, which scheme {self.scheme} does not have")
        return self


# The settings under which a run writes what other tools write. Engines then serve other values than those stored.
UNCORRECTED = {
    "share_fp8_scales": False,
    "power_of_two_scales": False,
    "keep_kv_b_proj": False,
    "kv_headroom": None,
    "keep_codes": False,
    "roleless": "copy",
}


class AwqOptions(Schema):
    folds: Literal["all", "norms"] = "all"  # what may absorb a rescaling: norms and linear layers, or norms alone


class GptqOptions(Schema):
    # Relative to the Hessian's mean diagonal. None: what suits the chain.
    damping: Annotated[float, Field(ge=1e-4, le=100)] | None = None
    follows_source: bool = True  # make up for earlier matrices' errors, which takes a second stream of activations
    shifts_rows: bool = True  # in fp8_dynamic, search each row's scale


class SinqOptions(Schema):
    tiling: Literal["1D", "2D"] = "1D"
    aux: bool = True  # scales and zeros are themselves stored in 8 bits


class TuneOptions(Schema):
    tokens: Annotated[StrictInt, Field(ge=1, le=10**9)] | None = None  # to train on; None: what suits the device
    rate: Annotated[float, Field(gt=0, le=100)] = 1.0  # multiplies the rates that suit the matrices' bits
    auto: bool = False  # tune only where that clearly gains, and can be done


def _tune(value: Any) -> Any:
    """Expand `tune: true`, `tune: false`, `tune: auto` and `tune: TOKENS`."""
    if value == "auto":
        return {"auto": True}
    if isinstance(value, bool):
        return {} if value else None
    if isinstance(value, int):
        return {"tokens": value} if value else None
    if isinstance(value, str | float | list):
        raise ValueError(
            f"give true, false, auto, a whole number of tokens, or the keys tokens and rate; got {brief(repr(value))}"
        )
    return value


class Recipe(Schema):
    description: str = ""
    demo_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    export: str = "modelopt"
    calibrator: Chain = ("max",)
    # A budget, in bits a weight of what the rules take. It goes on FP8, or on no quantization, where that helps most.
    bits: Annotated[float, Field(gt=0, le=32)] | None = None
    size: Annotated[ByteSize, Field(gt=0)] | None = None  # a budget for the whole checkpoint, in place of `bits`
    # What a budget may raise matrices to, short of leaving them as they are.
    ladder: Annotated[tuple[SchemeName, ...], BeforeValidator(_listed)] = ("fp8",)
    # What every static input scale covers, in place of calibrating them.
    input_amax: Annotated[float, Field(gt=0, le=1e30)] | None = None
    kv_cache: Literal["none", "fp8", "fp8_cast", "nvfp4", "nvfp4_cast"] = "none"
    serve: Annotated[tuple[Engine, ...], BeforeValidator(_listed)] | None = None
    misfit: Literal["error", "copy"] = "error"
    roleless: Literal["error", "copy"] = "error"  # if over a tenth of the decoder's matrices have no role and no rule
    keep_codes: bool = True  # of matrices that the source has in their scheme, or as MXFP4 that is to be NVFP4
    openings: bool = False  # a fit also sees single tokens as the first of a text
    scale_floor: bool = True
    share_fp8_scales: bool = True  # one weight scale for each fused group, which engines would otherwise requantize
    # In block FP8, which DeepGEMM would otherwise requantize. None: unless `hardware` has no DeepGEMM.
    power_of_two_scales: bool | None = None
    keep_kv_b_proj: bool = True  # only a rule that names it may round its input
    # Calibrated KV scales cover this many times the largest value seen. None: exactly that value.
    kv_headroom: Annotated[float, Field(ge=1, le=1024)] | None = 4.0
    # After the fit, train scales, norms and routers against the source's distribution.
    tune: Annotated[TuneOptions | None, BeforeValidator(_tune)] = None
    awq: AwqOptions = AwqOptions()
    gptq: GptqOptions = GptqOptions()
    sinq: SinqOptions = SinqOptions()
    rules: Annotated[dict[str, Rule], Field(min_length=1)]

    def calibrator_options(self) -> dict[str, dict[str, Any]]:
        """Return each calibrator's options by its name."""
        return self.model_dump(include=set(_calibrators()), exclude_none=True)

    def scheme_options(self) -> dict[str, bool]:
        """Return the options that reach each weight format which has a field of that name."""
        return {"scale_floor": self.scale_floor, "power_of_two_scales": self.power_of_two_scales is not False}

    @property
    def has_budget(self) -> bool:
        return self.bits is not None or self.size is not None

    @property
    def kv_format(self) -> str:
        return self.kv_cache.removesuffix("_cast")

    @property
    def calibrates_kv(self) -> bool:
        from calibrators.formats import KV_CACHES

        return self.kv_cache in KV_CACHES

    def kv_range(self, amax: float) -> float:
        """Return what the KV scale covers. With headroom the scale is a power of two, which no dtype rounds."""
        from calibrators.formats.elements import E4M3_MAX

        if self.kv_headroom is None or not amax:
            return amax
        return E4M3_MAX * 2.0 ** max(math.ceil(math.log2(amax * self.kv_headroom / E4M3_MAX)), _LOWEST_FLOAT16_EXPONENT)
