"""One row for each scheme: how each kind of GPU runs it, and what each engine does with it.

The kernels are vLLM 0.35.0's defaults, as read in its source. No engine vouches for a scheme that has no row.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from quantize.jsonfile import Json

Support = Literal["native", "fallback", "emulated", "no", "unknown"]
AMD = ("cdna3", "cdna4")
_BLACKWELL = ("blackwell", "blackwell_rtx")


@dataclass(frozen=True)
class Kernels:
    """How each family of GPUs in `config.hardware` runs a scheme. A `fallback` leaves the inputs exact."""

    ampere: Support = "native"
    ada: Support = "native"
    hopper: Support = "native"
    blackwell: Support = "native"
    blackwell_rtx: Support = "native"
    cdna3: Support = "native"
    cdna4: Support = "native"


@dataclass(frozen=True)
class Caveat:
    """What one engine finds if a checkpoint has layers in the scheme. Their names fill a `{}` in the text."""

    engine: Literal["vllm", "sglang", "tensorrt_llm"]
    kind: Literal["no", "unknown", "note", "argument"]
    text: str
    layers: Literal["all", "dense", "experts"] = "all"
    export: str | None = None  # the only export that it holds for
    only_in_float16: bool = False


@dataclass(frozen=True)
class SchemeSupport:
    kernels: Kernels
    caveats: tuple[Caveat, ...] = ()
    is_fp8: bool = False  # its weights are 8-bit floats
    no_experts_on: tuple[str, ...] = ()  # families of GPUs
    # Where vLLM rounds the inputs of a weight-only scheme with no option against it, and the scheme that scores that.
    rounds_dense_inputs_on: tuple[str, ...] = ()
    rounds_expert_inputs_on: tuple[str, ...] = ()
    with_rounded_inputs: str | None = None
    # What vLLM's kernel needs beyond whole blocks, on every rank.
    dense_multiple: int = 0  # of a layer's outputs
    expert_multiple: int = 0  # of both sides of an expert
    triton_expert_multiple: int = 0  # Triton's kernel takes experts that split a block, down to multiples of this
    cutlass_expert_multiple: int = 0  # of an expert's inputs. Other kernels take the rest


_COMPRESSED = "compressed_tensors"


def _not_in_tensorrt(words: str) -> Caveat:
    text = f"it does not take {words} in the compressed-tensors format"
    return Caveat("tensorrt_llm", "no", text, export=_COMPRESSED)


_DENSE_MXFP4 = Caveat(
    "tensorrt_llm", "unknown", "it was not confirmed to take mxfp4 outside experts", "dense", _COMPRESSED
)

SUPPORT = {
    "nvfp4": SchemeSupport(
        Kernels(ampere="fallback", ada="fallback", hopper="fallback", cdna3="emulated", cdna4="emulated"),
        cutlass_expert_multiple=64,
    ),
    "nvfp4_w4a16": SchemeSupport(
        Kernels(cdna3="no", cdna4="no"),
        caveats=(
            Caveat("vllm", "note", "on AMD GPUs it has no kernel for dense nvfp4_w4a16", "dense"),
            _not_in_tensorrt("weight-only NVFP4"),
        ),
    ),
    "fp8": SchemeSupport(
        Kernels(ampere="fallback"), caveats=(_not_in_tensorrt("FP8 with one scale a tensor"),), is_fp8=True
    ),
    "fp8_dynamic": SchemeSupport(Kernels(ampere="fallback"), is_fp8=True),
    "fp8_block": SchemeSupport(Kernels(ampere="fallback", ada="fallback"), is_fp8=True, triton_expert_multiple=32),
    "mxfp8": SchemeSupport(
        Kernels(ampere="fallback", ada="fallback", hopper="fallback", cdna3="emulated"), is_fp8=True
    ),
    "int": SchemeSupport(Kernels(), caveats=(_not_in_tensorrt("integers"),)),
    "w4a8": SchemeSupport(
        Kernels(ampere="no", ada="no", blackwell="no", blackwell_rtx="no", cdna3="no", cdna4="no"),
        caveats=(
            Caveat("vllm", "note", "only Hopper GPUs, such as the H100, have a kernel for w4a8"),
            Caveat("vllm", "no", "it runs w4a8 only in bfloat16, and this model is float16", only_in_float16=True),
            Caveat("sglang", "no", "it takes w4a8 only in experts, unlike {}", "dense", _COMPRESSED),
            _not_in_tensorrt("w4a8"),
        ),
        dense_multiple=128,
        expert_multiple=256,
    ),
    "int8": SchemeSupport(
        Kernels(blackwell="no", blackwell_rtx="no"),
        caveats=(
            Caveat("vllm", "note", "its default int8 kernel fails on Blackwell GPUs"),
            Caveat("sglang", "no", "it takes int8 only outside experts, unlike {}", "experts", _COMPRESSED),
            _not_in_tensorrt("int8, which it mistakes for FP8,"),
        ),
    ),
    "mxfp4_w4a4": SchemeSupport(
        Kernels(ampere="fallback", ada="fallback", hopper="fallback", cdna3="emulated"),
        caveats=(
            Caveat(
                "vllm",
                "note",
                "it rounds the inputs of mxfp4_w4a4 only on Blackwell and MI355X; elsewhere they are left exact",
            ),
            Caveat(
                "sglang", "note", "it serves the weights of mxfp4_w4a4, and leaves the inputs exact", "all", _COMPRESSED
            ),
            _DENSE_MXFP4,
        ),
        no_experts_on=AMD,  # they take Marlin, which AMD lacks
    ),
    "mxfp4": SchemeSupport(
        Kernels(cdna3="emulated"),
        caveats=(
            Caveat("vllm", "argument", "--linear-backend marlin", "dense"),
            Caveat(
                "vllm",
                "note",
                "on Blackwell and MI355X it also rounds the inputs of dense mxfp4 layers, which the scores do not; "
                "on NVIDIA GPUs --linear-backend marlin prevents that",
                "dense",
            ),
            Caveat(
                "vllm",
                "note",
                "on Blackwell it also rounds the inputs of mxfp4 experts, so the scores do not hold there",
                "experts",
            ),
            _DENSE_MXFP4,
        ),
        no_experts_on=AMD,
        rounds_dense_inputs_on=("cdna4",),
        rounds_expert_inputs_on=_BLACKWELL,
        with_rounded_inputs="mxfp4_w4a4",
    ),
}
_UNKNOWN = SchemeSupport(Kernels("unknown", "unknown", "unknown", "unknown", "unknown", "unknown", "unknown"))


def row_of(scheme: str) -> SchemeSupport:
    return SUPPORT.get(scheme, _UNKNOWN)


@dataclass(frozen=True)
class ExportSupport:
    """Where an export runs, and its schemes in order of preference where one has to be chosen for the user."""

    # `engines` are vLLM, SGLang and TensorRT-LLM, whose kernels `SUPPORT` lists.
    runs_on: Literal["engines", "mac", "anything", "unknown"] = "unknown"
    four_bits: tuple[str, ...] = ()  # a budget's floor, where the hardware lacks the recipe's own
    eight_bits: tuple[str, ...] = ()  # what a budget raises matrices to
    remedies: tuple[Json, ...] = ()  # the settings of a rule that raises the matrices that lose most


EXPORTS: Mapping[str, ExportSupport] = {
    "modelopt": ExportSupport("engines", ("nvfp4_w4a16",), ("fp8",), ({"scheme": "fp8"}, {"scheme": "mxfp8"})),
    _COMPRESSED: ExportSupport("engines", ("int",), ("fp8_dynamic", "int8"), ({"scheme": "fp8_dynamic"},)),
    "fp8": ExportSupport("engines"),
    "gguf": ExportSupport("anything", remedies=({"scheme": "q8_0"},)),
    "mlx": ExportSupport("mac", remedies=({"scheme": "int", "bits": 8, "group_size": 64},)),
}


def export_row(export: str) -> ExportSupport:
    return EXPORTS.get(export, ExportSupport())
