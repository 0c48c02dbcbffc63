"""A run's tensors and its source's settings, as a GGUF file has them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from gguf import GGML_QUANT_VERSION, GGUFValue, GGUFValueType, GGUFWriter, LlamaFileType, size_label
from torch import Tensor

from quantize.formats.gguf import rotary, settings
from quantize.formats.gguf.container import Blocks, listing
from quantize.formats.gguf.description import describe
from quantize.formats.gguf.graphs import HEAD
from quantize.formats.gguf.mixes import MIXES
from quantize.formats.gguf.transforms import Transforms, halves
from quantize.formats.gguf.vocabulary import Vocabulary
from quantize.planning.plan import Draft
from quantize.source.matrices import Matrix, natural
from quantize.source.tensors import Computed, Lazy, Stack

TENSOR_SCALE = "scale"
_VALUE_TYPES = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING", list: "ARRAY"}
_FP4_TYPES = ("nvfp4", "mxfp4")


def stored_dtype(name: str, tensor: Lazy) -> torch.dtype:
    """Return the dtype for a tensor that is not quantized. llama.cpp takes all but large matrices in float32."""
    is_matrix = len(tensor.shape) > 1 and name.endswith(".weight")
    is_large = is_matrix and "gate_inp" not in name and "conv1d" not in name
    return tensor.dtype if is_large and tensor.dtype in (torch.float16, torch.bfloat16) else torch.float32


@dataclass(frozen=True)
class _Cast:
    """A tensor that is converted to `dtype` as it is written."""

    tensor: Lazy
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def is_read_whole(self) -> bool:
        return getattr(self.tensor, "is_read_whole", False)

    def read(self, rows: slice | None = None) -> Tensor:
        return self.tensor.read(rows)


def head_to_copy(transforms: Transforms, plan: Draft) -> Matrix | None:
    """Return a tied head that no rule takes, in an architecture that cannot do without a head."""
    tied = (matrix for matrix in plan.source.matrices.values() if matrix.tied and matrix.name not in plan.choices)
    return next(tied, None) if transforms.family.graph.needs_head else None


def arrange(transforms: Transforms, plan: Draft, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Return the tensors as the file holds them: renamed, reordered, and with each layer's experts stacked."""
    source, family, arranged = plan.source, transforms.family, dict[str, Lazy]()
    stacks: dict[str, list[Matrix]] = defaultdict(list)
    for matrix in (matrix for block in source.expert_blocks.values() for matrix in block if matrix.part == "text"):
        stacks[str(family.to_gguf(f"{matrix.name}.weight"))].append(matrix)
    for name, matrices in stacks.items():
        members = [
            tensors.get(f"{m.name}.weight")
            or Computed(source.tensors[m.tensor].dtype, m.shape, partial(source.read, m))
            for m in matrices
        ]
        choice = plan.choices.get(matrices[0].name)
        arranged[name] = Blocks(choice.scheme.name, Stack(members)) if choice else Stack(members)
    for ours, tensor in tensors.items():
        module, _, leaf = ours.rpartition(".")
        if leaf == TENSOR_SCALE:
            arranged[str(family.to_gguf(f"{module}.weight")).replace(".weight", ".scale")] = tensor
        elif (theirs := family.to_gguf(ours)) is None or theirs in stacks:
            continue  # a stack of experts
        elif leaf == "weight" and module in plan.choices:
            order = transforms.row_order(theirs, tensor.shape[0])
            rows = tensor if order is None else Computed(torch.uint8, tensor.shape, partial(_rows, tensor, order))
            arranged[theirs] = Blocks(plan.choices[module].scheme.name, rows)
        else:
            arranged |= _unquantized(transforms, theirs, tensor)
    if head := head_to_copy(transforms, plan):
        arranged.update(_unquantized(transforms, HEAD, source.tensors[head.tensor]))
    if (divisors := settings.rotary_of(family, transforms.config).divisors()) is not None:
        arranged[rotary.FACTORS] = Computed(torch.float32, divisors.shape, divisors.clone)
    return {
        name: arranged[name] for name in sorted(arranged, key=lambda name: (name.startswith("blk."), natural(name)))
    }


def _rows(tensor: Lazy, order: Tensor) -> Tensor:
    return tensor.read()[order]


def _unquantized(transforms: Transforms, name: str, tensor: Lazy) -> Iterator[tuple[str, Lazy]]:
    dtype = stored_dtype(name, tensor)
    if both := halves(name):
        shapes = (part.shape for part in transforms.split(name, torch.empty(tensor.shape, device="meta")))
        for index, (half, shape) in enumerate(zip(both, shapes, strict=True)):
            yield half, Computed(dtype, tuple(shape), lambda i=index: transforms.split(name, tensor.read())[i])  # type: ignore[misc]
    elif transforms.is_plain(name, tensor.shape[0]):
        yield name, _Cast(tensor, dtype)
    else:
        stored_shape = transforms.stored_shape(name, tensor.shape)
        yield name, Computed(dtype, stored_shape, lambda: transforms.to_gguf(name, tensor.read()))


def metadata(
    transforms: Transforms, plan: Draft, tensors: Mapping[str, Lazy], vocabulary: Vocabulary
) -> dict[str, GGUFValue]:
    """Return the file's keys. `tensors` are as `arrange` gives them."""
    family = transforms.family
    writer = GGUFWriter(None, family.architecture)
    writer.add_type("model")
    size = size_label(*listing(tensors).get_total_parameter_count())
    describe(plan.source.files, family.model_type, size).set_gguf_meta_model(writer)
    writer.add_file_type(_file_type(plan))
    writer.add_quantization_version(GGML_QUANT_VERSION)
    # On Blackwell, llama.cpp rounds the inputs of FP4 weights to 4 bits unless it is told not to. We fit weights alone.
    fp4 = [name for name, tensor in tensors.items() if isinstance(tensor, Blocks) and tensor.kind in _FP4_TYPES]
    writer.add_array("general.tensor_extra.name", fp4)
    writer.add_array("general.tensor_extra.prec_a4", [False] * len(fp4))
    for key, value in settings.write(family, transforms.config).items():
        writer.add_key_value(f"{family.architecture}.{key}", value, value_type(value))
    vocabulary.add_to(writer, transforms.config.vocab_size)
    return writer.kv_data[0]


def value_type(value: object) -> GGUFValueType:
    """Return the type in which a setting is stored."""
    return GGUFValueType[_VALUE_TYPES[type(value)]]


def _file_type(plan: Draft) -> LlamaFileType:
    """Return the file's label for people: the mix that was asked for, or else the type that most weights have."""
    weights = Counter[str]()
    for name, choice in plan.choices.items():
        rule, (rows, columns) = plan.recipe.rules[choice.rule], plan.source.matrices[name].shape
        weights[rule.scheme if rule.mix else choice.scheme.name] += rows * columns
    ((kind, _),) = weights.most_common(1)
    return LlamaFileType[f"MOSTLY_{(MIXES | {'mxfp4': 'MXFP4_MOE'}).get(kind, kind.upper())}"]
