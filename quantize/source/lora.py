"""Merges a PEFT LoRA adapter into its base's tensors as they are read."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Annotated, Any

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

from quantize.config.base import Schema, validate
from quantize.errors import QuantizeError, brief, some
from quantize.jsonfile import Json, read_json
from quantize.source import lora_experts
from quantize.source.adapter_files import CONFIG, WEIGHTS, AdapterFiles
from quantize.source.derived import Derived, Fetched
from quantize.source.files import Files
from quantize.source.headers import read_header
from quantize.source.matrices import Matrix, family, text_config
from quantize.source.naming import name_in_files
from quantize.source.patterns import first_matches
from quantize.source.tensors import Lazy, Stored, same_bytes
from quantize.source.weights import Weights, Wrapped, fetch

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# transformers adds and moves these between a checkpoint's names and a loaded model's, which are the adapter's.
_WRAPPERS = {"model", "language_model", "transformer"}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # other initialisations change the base too
_UNMERGED = ("trainable_token_indices", "layer_replication", "alora_invocation_tokens")
MERGE_IT = "Merge it with PEFT's merge_and_unload, and quantize the result."
_MERGED = "merged with the adapter"
_PICKLE = "adapter_model.bin"
_INNER = ".base_layer"
_HELD_FACTORS = 4  # each expert needs a few columns of lora_B, so the latest ones read are kept

Alpha = Annotated[float, Field(allow_inf_nan=False)]


class AdapterConfig(Schema):
    """The keys of adapter_config.json that a merge needs. Each module's rank is read from its tensors."""

    model_config = ConfigDict(extra="allow")

    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: Alpha = 8
    alpha_pattern: dict[str, Alpha] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    target_parameters: list[str] | None = None

    def alphas(self, targets: Collection[str]) -> dict[str, float]:
        """Return the alpha of each module or parameter."""
        by_key = self.alpha_pattern or {}
        keys = first_matches({key: rf"(.*\.)?({key})$" for key in by_key}, targets, f"alpha_pattern in {CONFIG}")
        return {target: by_key[keys[target]] if target in keys else self.lora_alpha for target in targets}

    def scale(self, alpha: float, rank: int) -> float:
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters or ())


@dataclass(frozen=True, slots=True)
class Merged(Wrapped):
    """The tensor base + scale * B A, rounded once to the base's dtype, as in PEFT's own merge."""

    b: Stored | None = None  # [out, rank], or a bias
    a: Stored | None = None  # [rank, in]
    scale: float = 1.0
    transposed: bool = False  # the base is [in, out]
    magnitudes: Stored | None = None  # DoRA's, [out]
    rounds_update: bool = False  # to the base's dtype before it is added, as PEFT does for `target_parameters`

    def fetch(self, rows: slice | None = None) -> Fetched:
        factors = [factor.read() if factor else None for factor in (self.b, self.a, self.magnitudes)]
        if self.magnitudes and self.transposed and rows:  # the norms run down the columns
            whole = self.fetch()
            return lambda device: whole(device)[rows]
        return partial(self._merge, fetch(self.base, rows), factors, rows or slice(None))

    def _merge(self, base: Fetched, factors: list[Tensor | None], rows: slice, device: torch.device) -> Tensor:
        values = base(device)
        precision = torch.float32 if isinstance(self.base, Derived) else self.dtype
        b, a, magnitudes = (None if factor is None else factor.to(device, torch.float32) for factor in factors)
        if b is None:
            return values.to(precision)
        update = b[rows] if a is None else (b @ a[:, rows]).T if self.transposed else b[rows] @ a
        update = update * self.scale
        merged = values.float() + (update.to(precision) if self.rounds_update else update)
        if magnitudes is not None:
            norms = torch.linalg.vector_norm(merged, dim=int(not self.transposed), keepdim=True)
            merged *= (magnitudes if self.transposed else magnitudes[rows]).view_as(norms) / norms
        return merged.to(precision)


def read_adapter_config(files: Files) -> AdapterConfig:
    origin = f"{CONFIG} in {files.name}"
    config = validate(AdapterConfig, read_json(files.path(CONFIG)), origin)
    if config.peft_type != "LORA":
        raise QuantizeError(f"{origin} has peft_type {brief(config.peft_type)}, and only LORA is read. {MERGE_IT}")
    variants = [
        key
        for key, value in (config.model_extra or {}).items()
        if value and key != "runtime_config" and (key in _UNMERGED or key.startswith("use_") or key.endswith("_config"))
    ]
    if config.init_lora_weights not in _PLAIN_STARTS:
        variants.append(f"init_lora_weights={config.init_lora_weights}")
    if variants:
        raise QuantizeError(f"{origin} has {some(variants)}, which is not merged here. {MERGE_IT}")
    if WEIGHTS not in files.sizes:
        pickled = f" Its {_PICKLE} is a pickle, which is never loaded." if _PICKLE in files.sizes else ""
        raise QuantizeError(f"{files.name} has no {WEIGHTS}.{pickled} Save the adapter with safe_serialization.")
    return config


def merge(adapter: Files, settings: AdapterConfig, base: Weights) -> Weights:
    """Return the merged weights, lazily. Only the adapter's header is read, unless it replaces two tied tables."""
    merger = _Merger(adapter.name, settings, base)
    factors: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in read_header(adapter, WEIGHTS).items():
        if match := _FACTOR.fullmatch(name := name.removeprefix(_PREFIX)):
            factors[match[1]][match[2]] = tensor
        elif ".original_module." not in name:  # what a saved module has replaced
            merger.replace(re.sub(r"\.(base_layer|modules_to_save)\.", ".", name), tensor)
    merger.add_all(factors)
    tensors, config = merger.finish()
    files = AdapterFiles.over(adapter, base.files, config if config != base.config else None)
    return replace(base, files=files, config=config, tensors=tensors)


class _Merger:
    def __init__(self, origin: str, settings: AdapterConfig, base: Weights) -> None:
        self._origin, self._settings, self._base = origin, settings, base
        self._tensors, self._changed = dict(base.tensors), dict[str, Merged]()
        self._tied = next((matrix for matrix in base.matrices.values() if matrix.tied), None)
        if self._tied:  # an adapter acts on the head and the embeddings apart
            self._tensors[f"{self._tied.name}.weight"] = self._plain(self._tied.tensor)
        self._by_stem = defaultdict(list)
        for name in self._tensors:
            self._by_stem[_stem(name)].append(name)
        matrices = base.matrices.values()
        self._tables = {f"{m.name}.weight" for m in matrices if m.role in ("embedding", "lm_head") and m.part == "text"}
        self._model_type, self._merged_experts = family(base.config), dict[str, Lazy]()
        self._in_out = {matrix.tensor for matrix in matrices if matrix.transposed}

    def _plain(self, name: str) -> Merged:
        tensor = self._tensors[name]
        if isinstance(tensor, Merged):
            return tensor
        return Merged(tensor.shape, self._base.parts(name), tensor.dtype, _MERGED, tensor)

    def _find(self, name: str) -> str:
        name = name_in_files(name, self._model_type)
        if name not in self._tensors and len(self._by_stem[_stem(name)]) != 1:
            raise self._mismatch(f"it has no tensor {name}")
        return name if name in self._tensors else self._by_stem[_stem(name)][0]

    def replace(self, name: str, tensor: Stored) -> None:
        target = self._find(name)
        old = self._tensors[target]
        free = int(target in self._tables)  # the vocabulary may have grown
        if tensor.shape[free:] != old.shape[free:] or not tensor.dtype.is_floating_point:
            raise self._mismatch(f"{target} is {list(old.shape)}, and the adapter's is {list(tensor.shape)}")
        self._changed[target] = replace(self._plain(target), shape=tensor.shape, base=tensor)

    def add_all(self, factors: Mapping[str, Mapping[str, Stored]]) -> None:
        """Add the updates of `factors`, which are keyed by module and then by the end of their names."""
        blocks = dict.fromkeys(filter(None, map(_expert_block, factors)))
        stacks = {name: stack for block in blocks for name, stack in self._stacks(block, factors).items()}
        modules = [module for module in factors if not _expert_block(module)]
        # PEFT matches alpha_pattern against the name of whatever was targeted.
        targets = {m: f"{m}.weight" if self._settings.targets_parameter(f"{m}.weight") else m for m in modules}
        alphas = self._settings.alphas([*targets.values(), *stacks])
        for module, target in targets.items():
            self._add(module, factors[module], alphas[target], is_parameter=target != module)
        self._add_to_experts(stacks, alphas)

    def _stacks(self, module: str, factors: Mapping[str, Mapping[str, Stored]]) -> dict[str, lora_experts.Stack]:
        """Pair each targeted parameter of a block of experts with its factors, whose names do not say which it is."""
        by_leaf = lora_experts.parameters_of(self._block(module))
        parameters = {f"{module}.{leaf}": matrices for leaf, matrices in by_leaf.items()}
        targeted = [name for name in parameters if self._settings.targets_parameter(name)]
        wrappers = [module + _INNER * depth for depth in reversed(range(len(targeted)))]
        is_complete = all(factors.get(wrapper, {}).keys() == {"A.weight", "B.weight"} for wrapper in wrappers)
        if not is_complete or module + _INNER * len(targeted) in factors:
            raise QuantizeError(
                f"{module} in {self._origin} does not have one lora_A and lora_B for each of its parameters in "
                f"target_parameters. {MERGE_IT}"
            )
        return {
            name: lora_experts.Stack(parameters[name], factors[wrapper]["A.weight"], factors[wrapper]["B.weight"])
            for name, wrapper in zip(targeted, wrappers, strict=True)
        }

    def _block(self, module: str) -> list[Matrix]:
        """Find a block of experts by its layer, since many families rename the modules around it as they load."""
        layer = next((int(word) for word in module.split(".") if word.isdecimal()), None)
        blocks = [b for b in self._base.expert_blocks.values() if b[0].part == "text" and b[0].layer == layer]
        if len(blocks) != 1:
            raise self._mismatch(f"it has no block of experts {module}")
        return blocks[0]

    def _add_to_experts(self, stacks: Mapping[str, lora_experts.Stack], alphas: Mapping[str, float]) -> None:
        is_swapped = lora_experts.are_swapped(list(stacks.values()), self._model_type)
        if is_swapped is None:
            raise self._mismatch(f"its experts do not have the shapes of the factors of {some(list(stacks), 1)}")
        read_b = lru_cache(_HELD_FACTORS)(lambda name: stacks[name].b.read())
        for name, stack in stacks.items():
            scale = self._settings.scale(alphas[name], stack.rank)
            update = lora_experts.Update(stack, partial(read_b, name), scale, is_swapped, self._model_type)
            by_tensor = defaultdict(list)
            for matrix in stack.matrices:
                by_tensor[matrix.tensor].append(matrix)
            for tensor, matrices in by_tensor.items():
                base, parts = self._changed.get(tensor) or self._tensors[tensor], self._base.parts(tensor)
                merged = lora_experts.MergedExperts(base.shape, parts, base.dtype, _MERGED, base, matrices, update)
                self._merged_experts[tensor] = merged

    def _add(self, module: str, factors: Mapping[str, Stored], alpha: float, is_parameter: bool) -> None:
        target, is_table = self._find(f"{module}.weight"), "embedding_A" in factors
        plain = replace(self._changed.get(target) or self._plain(target), rounds_update=is_parameter)
        transposed = is_table or (target in self._in_out and not is_parameter)
        a, b = (factors.get(f"embedding_{side}" if is_table else f"{side}.weight") for side in "AB")
        if not (a and b) or len(a.shape) != 2 or len(b.shape) != 2 or not a.shape[0]:
            raise QuantizeError(f"{module} in {self._origin} has no two matrices lora_A and lora_B. {MERGE_IT}")
        rank, (rows, columns) = a.shape[0], (plain.shape[::-1] if transposed else plain.shape)[:2]
        if len(plain.shape) != 2 or (b.shape, a.shape) != ((rows, rank), (rank, columns)):
            raise self._mismatch(
                f"{target} is {list(plain.shape)}, and its factors {list(b.shape)} and {list(a.shape)}"
            )
        magnitudes, scale = factors.get("magnitude_vector"), self._settings.scale(alpha, rank)
        if (magnitudes and magnitudes.shape) != ((rows,) if self._settings.use_dora else None):
            raise QuantizeError(f"{module} in {self._origin} does not have the magnitudes that use_dora says it has.")
        self._changed[target] = replace(plain, b=b, a=a, scale=scale, transposed=transposed, magnitudes=magnitudes)
        if bias := factors.get("B.bias"):
            target = self._find(f"{module}.bias")
            if bias.shape != self._tensors[target].shape:
                raise self._mismatch(f"{target} and its lora_B.bias differ in shape")
            self._changed[target] = replace(self._changed.get(target) or self._plain(target), b=bias, scale=scale)

    def finish(self) -> tuple[dict[str, Lazy], Json]:
        """Return the merged tensors, and the content of their config.json."""
        if not (self._changed or self._merged_experts):
            raise QuantizeError(f"{WEIGHTS} in {self._origin} holds no tensor. Save the adapter again.")
        tensors, changes = self._tensors | self._changed | self._merged_experts, dict[str, Any]()
        if len(sizes := {tensors[name].shape[0] for name in self._tables}) > 1 and self._tables & self._changed.keys():
            raise QuantizeError(f"{self._origin} leaves the embeddings and the head with {sorted(sizes)} tokens.")
        if sizes != {self._tensors[name].shape[0] for name in self._tables}:
            changes["vocab_size"] = sizes.pop()
        config = copy.deepcopy(self._base.config)
        if self._tied and self._stays_tied(self._tied.tensor, head := f"{self._tied.name}.weight"):
            del tensors[head]
            tensors |= {head: tensors[self._tied.tensor]} if head in self._base.tensors else {}
        elif self._tied:
            config["tie_word_embeddings"] = changes["tie_word_embeddings"] = False
        text_config(config).update(changes)
        return tensors, config

    def _stays_tied(self, *names: str) -> bool:
        table, head = map(self._changed.get, names)
        if table and head:
            return not (table.b or head.b) and same_bytes(table.base, head.base)
        return not (table or head)

    def _mismatch(self, what: str) -> QuantizeError:
        return QuantizeError(
            f"The adapter {self._origin} does not fit {self._base.files.name}: {what}. If it was trained on another "
            f"model, name that with base_model=. If not: {MERGE_IT}"
        )


def _expert_block(module: str) -> str | None:
    """Return the name of the block of fused experts that `module` is or wraps, if it does."""
    unwrapped = module.replace(_INNER, "")
    return unwrapped if unwrapped.endswith(".experts") else None


def _stem(name: str) -> tuple[str, ...]:
    return tuple(word for word in name.split(".") if word not in _WRAPPERS)
