"""A run's tensors and its source's settings, as a GGUF file has them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
from quantize.source.tensors import Computed, Lazy

TENSOR_SCALE = "scale"
_VALUE_TYPES = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING", list: "ARRAY"}
_FP4_TYPES = ("nvfp4", "mxfp4")


def stored_dtype(name: str, tensor: Lazy) -> torch.dtype:
    """Of what is not quantized. llama.cpp computes with all but large matrices in float32."""
    is_large = (
        len(tensor.shape) > 1 and name.endswith(".weight") and not any(word in name for word in ("gate_inp", "conv1d"))
    )
    return tensor.dtype if is_large and tensor.dtype in (torch.float16, torch.bfloat16) else torch.float32


@dataclass(frozen=True)
class _Stack:
    """Read an expert at a time."""

    members: Sequence[Lazy]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.members), *self.members[0].shape

    @property
    def dtype(self) -> torch.dtype:
        dtype = self.members[0].dtype
        return torch.float32 if dtype == torch.float64 else dtype

    def read(self, rows: slice | None = None) -> Tensor:
        return torch.stack([member.read() for member in self.members[rows or slice(None)]])


@dataclass(frozen=True)
class _Cast:
    tensor: Lazy
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def read(self, rows: slice | None = None) -> Tensor:
        return self.tensor.read(rows)


def head_to_copy(transforms: Transforms, plan: Draft) -> Matrix | None:
    """A tied head that no rule takes, in an architecture that cannot do without a head."""
    tied = (matrix for matrix in plan.source.matrices.values() if matrix.tied and matrix.name not in plan.choices)
    return next(tied, None) if transforms.family.graph.needs_head else None


def arrange(transforms: Transforms, plan: Draft, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    source, family, found = plan.source, transforms.family, dict[str, Lazy]()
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
        found[name] = Blocks(choice.scheme.name, _Stack(members)) if choice else _Stack(members)
    for ours, tensor in tensors.items():
        module, _, leaf = ours.rpartition(".")
        if leaf == TENSOR_SCALE:
            found[str(family.to_gguf(f"{module}.weight")).replace(".weight", ".scale")] = tensor
        elif (theirs := family.to_gguf(ours)) is None or theirs in stacks:
            continue  # a stack of experts
        elif leaf == "weight" and module in plan.choices:
            order = transforms.row_order(theirs, tensor.shape[0])
            rows = tensor if order is None else Computed(torch.uint8, tensor.shape, partial(_rows, tensor, order))
            found[theirs] = Blocks(plan.choices[module].scheme.name, rows)
        else:
            found |= _unquantized(transforms, theirs, tensor)
    if head := head_to_copy(transforms, plan):
        found.update(_unquantized(transforms, HEAD, source.tensors[head.tensor]))
    if (divisors := settings.rotary_of(family, transforms.config).divisors()) is not None:
        found[rotary.FACTORS] = Computed(torch.float32, divisors.shape, divisors.clone)
    return {name: found[name] for name in sorted(found, key=lambda name: (name.startswith("blk."), natural(name)))}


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
        yield (
            name,
            Computed(
                dtype, transforms.stored_shape(name, tensor.shape), lambda: transforms.to_gguf(name, tensor.read())
            ),
        )


def metadata(
    transforms: Transforms, plan: Draft, tensors: Mapping[str, Lazy], vocabulary: Vocabulary
) -> dict[str, GGUFValue]:
    """The file's keys. `tensors` are as `arrange` gives them."""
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
    """The type in which a setting is stored."""
    return GGUFValueType[_VALUE_TYPES[type(value)]]


def _file_type(plan: Draft) -> LlamaFileType:
    """A label for people: the mix that was asked for, or else the type that most weights have."""
    weights = Counter[str]()
    for name, choice in plan.choices.items():
        rule, (rows, columns) = plan.recipe.rules[choice.rule], plan.source.matrices[name].shape
        weights[rule.scheme if rule.mix else choice.scheme.name] += rows * columns
    ((kind, _),) = weights.most_common(1)
    return LlamaFileType[f"MOSTLY_{(MIXES | {'mxfp4': 'MXFP4_MOE'}).get(kind, kind.upper())}"]
