"""A checkpoint seen as plain weights, whether it is a source or one that an export wrote."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.errors import QuantizeError, some
from quantize.families.table import NO_KV_CACHE
from quantize.jsonfile import Json, read_json
from quantize.source.derived import CPU, Derived, Encoded, Fetched, ReadPart, moved_whole
from quantize.source.files import Files
from quantize.source.matrices import Matrix, find_matrices, kv_owners, layer_count
from quantize.source.tensors import Computed, Lazy, Stored, moved, nbytes

# transformers builds a module or an entry of a table for each, whatever the shards hold.
_MOST = {
    re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|\w+_layers|depth"): 4_096,
    re.compile(r"(\w+_)?(n|num)_(\w+_)?experts|(\w+_)?head_dim"): 65_536,
    re.compile(r"num_labels"): 1_000_000,
}


@dataclass(frozen=True, slots=True)
class Packed:
    """A quantized module's weight, [out, in]. Its stored tensors are read afresh each time."""

    scheme: Scheme
    shape: tuple[int, ...]
    load: Callable[[], Quantized]
    input_scale: float | None = None  # a multiplier, whatever the format stores
    scale_encoding: str | None = None
    load_rows: Callable[[slice], Quantized] | None = None  # if the format can read some rows without the rest

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def is_read_whole(self) -> bool:
        return self.load_rows is None

    def fetch(self, rows: slice | None = None) -> Fetched:
        """Read the disk now, and return a function that decodes on a device."""
        quantized, rest = (self.load_rows(rows), None) if rows and self.load_rows else (self.load(), rows)
        return lambda device: moved_whole(quantized, device).dequantize()[rest or slice(None)]

    def read(self, rows: slice | None = None) -> torch.Tensor:
        return self.fetch(rows)(CPU)


@dataclass(frozen=True, slots=True)
class Wrapped(Derived):
    """A tensor that is made from one other. Unless a subclass changes them, it has that one's values."""

    base: Lazy

    @property
    def is_read_whole(self) -> bool:
        return getattr(self.base, "is_read_whole", False)

    def fetch(self, rows: slice | None = None) -> Fetched:
        return fetch(self.base, rows)

    def fault(self, read: ReadPart, peaks: Mapping[str, float]) -> str | None:
        return self.base.fault(read, peaks) if isinstance(self.base, Derived) else None


@dataclass(frozen=True)
class Weights:
    """A model's files, config and tensors. Nothing is read until it is asked for."""

    files: Files
    config: Json
    stored: Mapping[str, Stored]  # as in the files
    tensors: Mapping[str, Lazy]  # as a model sees them
    dropped: Mapping[str, str] = field(default_factory=dict)  # stored names that are not in `tensors`, and why
    # The scales of keys and values for each attention block, if the cache is quantized.
    kv_scales: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # for the plan's warnings
    kv_format: str = "fp8"
    former_names: Mapping[str, str] = field(default_factory=dict)  # by the name of each tensor that has been renamed

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        return find_matrices(self.tensors, self.config)

    @cached_property
    def packed(self) -> dict[str, Packed]:
        """The quantized modules of a checkpoint, by name."""
        tensors = self.tensors.items()
        return {name.removesuffix(".weight"): tensor for name, tensor in tensors if isinstance(tensor, Packed)}

    @cached_property
    def layers(self) -> int:
        numbered = (m.layer for m in self.matrices.values() if m.part == "text" and m.layer is not None)
        return layer_count(self.config) or max(numbered, default=-1) + 1

    @cached_property
    def attention_blocks(self) -> dict[str, list[Matrix]]:
        """The decoder's modules that keep a KV cache."""
        blocks = defaultdict(list)
        for matrix in self.matrices.values():
            if matrix.role == "attention" and matrix.part == "text" and not matrix.parent.endswith(NO_KV_CACHE):
                blocks[matrix.parent].append(matrix)
        return dict(blocks)

    @cached_property
    def kv_owners(self) -> dict[str, str]:
        """For each attention block, the one whose cache it reads: itself, as a rule."""
        owners, blocks = kv_owners(self.config), self.attention_blocks
        by_layer = {matrices[0].layer: block for block, matrices in blocks.items()}
        shared = {by_layer[user]: by_layer[owner] for user, owner in owners.items() if {user, owner} <= by_layer.keys()}
        return {block: shared.get(block, block) for block in blocks}

    @cached_property
    def expert_blocks(self) -> dict[str, list[Matrix]]:
        blocks = defaultdict(list)
        for matrix in self.matrices.values():
            if matrix.expert:
                blocks[matrix.expert.block].append(matrix)
        return dict(blocks)

    @property
    def originals(self) -> Mapping[str, Lazy]:
        """The tensors before any decoding. A module in memory has no files, and nothing to decode."""
        return self.stored or self.tensors

    def parts(self, name: str) -> tuple[str, ...]:
        """Return the names of the stored tensors that this one is read from."""
        tensor = self.tensors.get(name)
        return tensor.parts if isinstance(tensor, Derived) else (self.former_names.get(name, name),)

    def renaming(self, new_names: Mapping[str, str]) -> "Weights":
        """Return the same weights, with each tensor in `new_names` under the name that this gives it."""
        if not new_names:
            return self
        tensors = {new_names.get(name, name): tensor for name, tensor in self.tensors.items()}
        former = {new_names.get(name, name): self.former_names.get(name, name) for name in self.tensors}
        former = {name: old for name, old in former.items() if name != old}
        moved = {old: f"it goes on as {name}, its usual name" for name, old in former.items() if old in self.stored}
        return replace(self, tensors=tensors, former_names=former, dropped={**self.dropped, **moved})

    def without(self, names: Iterable[str], reason: str) -> "Weights":
        """Return the same weights with these tensors dropped."""
        dropped = dict.fromkeys(names, reason)
        tensors = {name: tensor for name, tensor in self.tensors.items() if name not in dropped}
        return replace(self, tensors=tensors, dropped={**self.dropped, **dropped})

    def encoded(self, matrix: Matrix) -> Encoded | None:
        """Return the tensor that holds the matrix, if the source has it quantized."""
        tensor = self.tensors[matrix.tensor]
        return tensor if isinstance(tensor, Encoded) else None

    @cached_property
    def loaded_bytes(self) -> int:
        """The size of the model in memory, where decoded tensors are held in float32."""
        return sum(4 * math.prod(t.shape) if isinstance(t, Encoded) else nbytes(t) for t in self.tensors.values())

    @property
    def is_rolling(self) -> bool:
        """Tell whether its shards are fetched as they are needed, and deleted afterwards."""
        return getattr(self.files.origins[-1], "window", None) is not None

    @property
    def shards(self) -> list[str]:
        return sorted({tensor.file for tensor in self.stored.values()})

    def lazy(self, matrix: Matrix) -> Lazy:
        """Return the matrix as a tensor of its own, though it may lie in a stack."""
        return Computed(self.tensors[matrix.tensor].dtype, matrix.shape, lambda: self.read(matrix))

    def read(self, matrix: Matrix, device: torch.device = CPU) -> torch.Tensor:
        """Return the matrix as `[out, in]`, in its tensor's own precision."""
        return self.fetch(matrix)(device)

    def fetch(self, matrix: Matrix) -> Fetched:
        """Do `read` in two steps, of which this first one can run ahead in a thread."""
        tensor, index = self.tensors[matrix.tensor], matrix.expert.index if matrix.expert else 0
        if isinstance(tensor, Stored) and matrix.stacked and matrix.stacked[2] == 1 and not matrix.transposed:
            experts, rows, columns = tensor.shape  # gate and up each read their own half
            start, stop = (index * rows + row for row in matrix.stacked[:2])
            return fetch(replace(tensor, shape=(experts * rows, columns)), slice(start, stop))
        fetched = fetch(tensor, slice(index, index + 1) if matrix.stacked else None)

        def finish(device: torch.device) -> torch.Tensor:
            values = fetched(device)[0] if matrix.stacked else fetched(device)
            values = values.T if matrix.transposed and not isinstance(tensor, Packed) else values
            return values[slice(*matrix.stacked)] if matrix.stacked else values

        return finish


def fetch(tensor: Lazy, rows: slice | None = None) -> Fetched:
    """Read the disk now, and leave decoding to the function that is returned: its kernels have their own threads."""
    if isinstance(tensor, Derived | Packed):
        return tensor.fetch(rows)
    if isinstance(tensor, Stored):
        return partial(moved, tensor.read(rows))
    return lambda device: tensor.read(rows).to(device)


def read_config(files: Files) -> Json:
    """Return the content of config.json, or raise an error that says what the folder holds in its place."""
    if "config.json" in files.sizes:
        check_counts(config := read_json(files.path("config.json")), f"config.json in {files.name}")
        return config
    if "params.json" in files.sizes:
        raise QuantizeError(
            f"{files.name} is in Mistral's native format (params.json and consolidated shards), which is not read. "
            "Give the model's release in the Hugging Face format, with config.json."
        )
    saved = [file.rpartition("/")[0] for file in files.sizes if file.endswith(("/config.json", "/adapter_config.json"))]
    if saved:
        raise QuantizeError(
            f"{files.name} has no config.json of its own. Give the folder of one of the models that it holds: "
            f"{some(list(dict.fromkeys(saved)))}."
        )
    raise QuantizeError(f"{files.name} has no config.json. Give the folder or hub id of a Hugging Face checkpoint.")


def check_counts(config: Json, origin: str) -> None:
    """Refuse a config that counts more layers, experts or labels than a model can have."""
    sections = [config]
    for section in sections:
        sections += [value for value in section.values() if isinstance(value, dict)]
        for key, count in ((key, value) for key, value in section.items() if isinstance(value, int)):
            for keys, most in _MOST.items():
                if count > most and keys.fullmatch(key[-100:]):
                    raise QuantizeError(f"{origin} gives {key} over the limit of {most:,}. Correct it.")
