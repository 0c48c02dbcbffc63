"""Matches a model without weights against a checkpoint's headers, as a strict load would but without the values."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from quantize.engine.compute import CPU, Compute
from quantize.engine.model.architecture import assign, build_on_meta, make_buffers
from quantize.engine.model.binding import Binding, bind, unjoined
from quantize.engine.model.experts import ExpertBlock
from quantize.engine.model.hooks import Hooks, hook_cache, hook_input, hook_queries
from quantize.engine.model.kinds import kind_of, layer_lists, reads_in_out
from quantize.engine.model.lookups import look_up_in_parts
from quantize.errors import QuantizeError, some
from quantize.families import family_named
from quantize.families.table import THINKER
from quantize.source.derived import Fetched
from quantize.source.heads import other_purpose
from quantize.source.matrices import Matrix, is_latent
from quantize.source.tensors import Stored, read_as
from quantize.source.weights import Packed, Weights

_NEVER_LOADED = r"(^|\.)mtp\.|inv_freq$|position_ids$|\.attn\.(masked_)?bias$"


class MetaModel:
    """A meta model has every module, but holds weights only between `fill` and `clear`."""

    def __init__(self, weights: Weights, compute: Compute = CPU, trust_remote_code: bool = False) -> None:
        self.weights, self.compute, self.device = weights, compute, compute.device
        self.model = build_on_meta(weights, trust_remote_code, compute.dtype)
        family = family_named(self.model.config.get_text_config().model_type)
        self.model.config.update(dict(family.run_settings))
        self.kind = kind_of(family)
        make_buffers(self.model, self.device)
        lists, self.layers = layer_lists(self.model), self.kind.layers(self.model, weights.layers)
        if not self.layers:
            raise self._mismatch(f"the model has no list of {weights.layers} layers")
        self.table, self.head = self.kind.ends(self.model)
        self.towers: list[nn.Module] = [part for each in lists.values() for part in each if part not in self.layers]
        self.blocks = self._take_experts()
        self._taken = {matrix.tensor for matrix in self.expert_matrices()} | self._take_sharded_table()
        joined = bind(self.model, (name for name in weights.tensors if name not in self._taken))
        self.bindings = [part for binding in joined for part in unjoined(self.model, binding, weights)]
        self.names: dict[nn.Module, str] = {module: name for name, module in self.model.named_modules()}
        self._bind_tied()
        self._slots = {name: (slot.shape, slot.dtype) for name, slot in self.model.state_dict().items()}
        for pattern in getattr(self.model, "_keep_in_fp32_modules_strict", None) or ():  # such as a router's bias
            kept = (name for name, (_, dtype) in self._slots.items() if pattern in name and dtype.is_floating_point)
            self._slots |= {name: (self._slots[name][0], torch.float32) for name in kept}
        self.modules = self._find_modules()
        self._as_stored: dict[str, tuple[torch.Tensor, int]] = {}  # loaded tensors by their names, and their versions
        self._check()
        self.clear(self.bindings)

    def fill(
        self,
        bindings: Iterable[Binding],
        rows: torch.Tensor | None = None,
        ahead: Mapping[str, Fetched] | None = None,
    ) -> None:
        """Load the bindings' tensors. Of an embedding table only `rows` are read, and the rest takes no memory.

        `ahead` has the reads that are under way already, by the binding's target.
        """
        for binding in bindings:
            fetched = (ahead or {}).get(target := binding.targets[0])
            if self.is_plain(binding):
                values = fetched(self.device) if fetched else self.read_plain(binding, rows)
                assign(self.model, target, values)
                is_as_stored = rows is None and values.dtype == self.weights.tensors[binding.source].dtype
                if is_as_stored and not values.is_inference():  # those have no version
                    self._as_stored[binding.source] = values, values._version
                continue
            read = {target: fetched(self.device)} if fetched else binding.read(self.weights, self.model, self.device)
            for name, values in read.items():
                shape, dtype = self._slots[name]
                if self.is_transposed(binding):
                    values = values.T
                if values.shape != shape:
                    raise self._mismatch(f"{name} should be {list(shape)}, but its tensors give {list(values.shape)}")
                assign(self.model, name, values.to(self.device, dtype))

    def read(self, matrix: Matrix) -> torch.Tensor:
        """Return a matrix as the source has it, on the device. One that is loaded just so is not read again."""
        values, version = self._as_stored.get(matrix.tensor, (None, 0))
        if values is None or values._version != version or matrix.stacked or matrix.transposed:
            return self.weights.read(matrix, self.device)
        return values.clone()

    def is_plain(self, binding: Binding) -> bool:
        """Tell whether a binding's one tensor is loaded as it is stored, with no arithmetic but a change of dtype."""
        tensor = self.weights.tensors[binding.source]
        return binding.converter is None and isinstance(tensor, Stored) and len(tensor.shape) > 0

    def read_plain(self, binding: Binding, rows: torch.Tensor | None = None) -> torch.Tensor:
        tensor, (_, dtype) = self.weights.tensors[binding.source], self._slots[binding.targets[0]]
        return read_as(tensor, dtype, self.device, rows if len(tensor.shape) == 2 else None)

    def clear(self, bindings: Iterable[Binding]) -> None:
        """Leave one NaN in each place. A meta tensor would misreport the device, and some operations accept it."""
        for source, name in ((binding.source, name) for binding in bindings for name in binding.targets):
            self._as_stored.pop(source, None)
            shape, dtype = self._slots[name]
            value = torch.nan if dtype.is_floating_point else 0
            assign(self.model, name, torch.full((), value, dtype=dtype, device=self.device).expand(shape))

    def is_transposed(self, binding: Binding) -> bool:
        """Tell whether a quantized weight, which is `[out, in]`, fills a module that wants `[in, out]`."""
        packed = isinstance(self.weights.tensors[binding.source], Packed)
        return packed and reads_in_out(self.owner(binding.targets[0]))

    def owner(self, target: str) -> Any:
        return self.model.get_submodule(target.rpartition(".")[0])

    def bindings_by_unit(self, units: Iterable[nn.Module]) -> Mapping[nn.Module | None, list[Binding]]:
        """Group the bindings by the unit that they fill, or under None."""
        homes = {module: unit for unit in units for module in unit.modules()}
        bindings = defaultdict(list)
        for binding in self.bindings:
            bindings[homes.get(self.owner(binding.targets[0]))].append(binding)
        return bindings

    def hook(self, hooks: Hooks, matrices: Iterable[str], kv: bool) -> None:
        """Hook the inputs of these matrices (an expert's are seen where they are run), and the KV cache."""
        hooked = {module: name for name in matrices for module in self.modules.get(name, ())}
        for module, name in hooked.items():
            hook_input(module, name, hooks)
        for block, attention in self.attention_modules().items() if kv else ():
            if argument := self.kind.cache_argument(attention):
                hook_cache(attention, argument, block, self.model.config, hooks)
            if not is_latent(self.weights.attention_blocks[block]):  # engines attend with other queries there
                hook_queries(attention, block, hooks)

    def attention_modules(self) -> dict[str, nn.Module]:
        return {
            block: self.owner(self.names[self.modules[matrices[0].name][0]])
            for block, matrices in self.weights.attention_blocks.items()
            if matrices[0].name in self.modules
        }

    def unused_tensors(self) -> list[str]:
        """List the tensors that the model has no place for, and that transformers would not pass over in silence."""
        used = {source for binding in self.bindings for source in binding.sources}
        used |= self._taken
        in_mtp = (matrix for matrix in self.weights.matrices.values() if matrix.part == "mtp")
        mtp = {f"{m.name.partition(f'.{m.layer}.')[0]}.{m.layer}." for m in in_mtp}
        expected = [*(self.model._keys_to_ignore_on_load_unexpected or ()), *map(re.escape, mtp), _NEVER_LOADED]
        return [name for name in self.weights.tensors if name not in used and not re.search("|".join(expected), name)]

    def parameter_sources(self) -> dict[str, str]:
        """Name the checkpoint's tensor for each parameter that is loaded just as it is stored."""
        return {bound.targets[0]: bound.source for bound in self.bindings if bound.converter is None}

    def as_parameters(self, unit: nn.Module, weights: Mapping[Matrix, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Turn `[out, in]` weights into the parameters of `unit` that hold them. Experts that run apart have none."""
        parameters = {}
        for matrix, weight in weights.items():
            for module in self.modules.get(matrix.name, ())[:1]:
                name = f"{self.names[module]}.weight".removeprefix(f"{self.names[unit]}.")
                parameters[name] = (weight.T if reads_in_out(module) else weight).to(self.device, self.compute.dtype)
        return parameters

    def linear_layers(self) -> set[str]:
        matrices = self.weights.matrices
        return {name for name in self.modules if matrices[name].role and len(matrices[name].shape) == 2}

    def reachable(self) -> set[str]:
        """Name the matrices whose inputs can be seen."""
        return {*self.modules, *(matrix.name for matrix in self.expert_matrices())}

    def expert_matrices(self) -> list[Matrix]:
        return [matrix for block in self.blocks.values() for expert in block.experts for matrix in expert.values()]

    def _take_experts(self) -> dict[nn.Module, ExpertBlock]:
        """Remove the stacked weights of each MoE block whose experts the checkpoint gives one by one."""
        by_layer = defaultdict(list)
        for name, matrices in self.weights.expert_blocks.items():
            if matrices[0].part == "text":
                by_layer[matrices[0].layer].append(name)
        blocks = {}
        for index, layer in enumerate(self.layers):
            modules = [module for module in layer.modules() if self.kind.expert_stacks(module)]
            if len(modules) == len(by_layer[index]) == 1:
                blocks[modules[0]] = self._expert_block(by_layer[index][0], modules[0])
        return blocks

    def _take_sharded_table(self) -> set[str]:
        """Leave the lookup tables that are stored in parts on the disk, and name those parts."""
        tables = (m.tensor for m in self.weights.matrices.values() if m.is_lookup_table and ".shard_" in m.name)
        bindings = bind(self.model, tables)
        for binding in bindings:
            parts, table = [self.weights.tensors[name] for name in binding.sources], self.owner(binding.targets[0])
            rows, width = table.weight.shape
            if sum(part.shape[0] for part in parts) != rows or {part.shape[1] for part in parts} != {width}:
                raise self._mismatch(f"the parts of {binding.targets[0]} should together be {[rows, width]}")
            look_up_in_parts(table, parts, self.device)
        return {name for binding in bindings for name in binding.sources}

    def _expert_block(self, name: str, module: Any) -> ExpertBlock:
        count, hidden, width = self.kind.expert_shape(module)
        wanted = {"up": (width, hidden), "down": (hidden, width)}
        wanted |= {"gate": (width, hidden)} if hasattr(module, "gate_up_proj") else {}
        experts: dict[int, dict[str | None, Matrix]] = defaultdict(dict)
        for matrix in self.weights.expert_blocks[name]:
            assert matrix.expert
            experts[matrix.expert.index][matrix.expert.projection] = matrix
            is_halved = matrix.stacked and matrix.expert.projection == "gate" and matrix.stacked[2] == 1
            if is_halved and not getattr(module, "is_concatenated", True):
                raise self._mismatch(f"gate and up alternate in {matrix.tensor}, and no family record says so")
        for index in range(max(count, *(index + 1 for index in experts))):
            shapes = {projection: matrix.shape for projection, matrix in experts[index].items()}
            if shapes != (wanted if index < count else {}):
                raise self._mismatch(f"{name} should be {count} experts of {wanted}, but expert {index} has {shapes}")
        for stack in self.kind.expert_stacks(module):
            delattr(module, stack)
        return ExpertBlock(name, module, [experts[index] for index in range(count)], self.compute.tf32)

    def _bind_tied(self) -> None:
        bound = {target: binding for binding in self.bindings for target in binding.targets}
        for pair in getattr(self.model, "all_tied_weights_keys", {}).items():
            for target, origin in (pair, pair[::-1]):
                if target not in bound and origin in bound:
                    self.bindings.append(Binding([target], None, bound[origin].sources))

    def _find_modules(self) -> dict[str, list[nn.Module]]:
        """Return the modules that multiply by each matrix, by the matrix's name."""
        targets: dict[str, list[nn.Module]] = defaultdict(list)
        for binding in self.bindings:
            for source in binding.sources:
                targets[source] += [self.owner(name) for name in binding.targets if name.endswith(".weight")]
        by_matrix = {}
        for name, matrix in self.weights.matrices.items():
            modules = [m for m in targets[matrix.tensor] if m is not self.head or matrix.role == "lm_head"]
            by_matrix[name] = [self.head] if matrix.tied else modules
        return {name: modules for name, modules in by_matrix.items() if modules and modules[0] is not None}

    def _without_head(self, missing: list[str]) -> list[str]:
        """An embedder or a classifier needs no next-token head, so one that it lacks is left as NaN."""
        of_head = [name for name in missing if self.owner(name) is self.head]
        if not of_head or not other_purpose(self.weights):
            return missing
        self.clear([Binding(of_head, None, {"": None})])
        return [name for name in missing if name not in of_head]

    def _check(self) -> None:
        bound = {target for binding in self.bindings for target in binding.targets}
        optional = self.model._keys_to_ignore_on_load_missing or ()
        missing = [name for name in self._slots if name not in bound and not any(re.search(p, name) for p in optional)]
        missing = self._without_head(missing)
        declared = None if THINKER in self.weights.config else self.model.config.architectures  # built as its thinker
        if missing and declared and type(self.model).__name__ not in declared:
            raise QuantizeError(
                f"{self.weights.files.name} is a {declared[0]}, which is no decoder language model: "
                f"no tensor fills {some(missing)}."
            )
        if missing:
            raise self._mismatch(f"no tensor fills {some(missing)}")
        for binding in (binding for binding in self.bindings if binding.converter is None):
            (target,), source = binding.targets, binding.source
            shape, wanted = self.weights.tensors[source].shape, tuple(self._slots[target][0])
            if (shape[::-1] if self.is_transposed(binding) else shape) != wanted:
                raise self._mismatch(f"{source} is {list(shape)}, and the model needs {list(wanted)}")
        for name, modules in self.modules.items():
            matrix = self.weights.matrices[name]
            if matrix.role and name not in self.weights.packed and matrix.transposed != reads_in_out(modules[0]):
                raise self._mismatch(f"{name} is stored in the other orientation than its family record says")
        idle = {name for name in self.weights.packed if self.weights.matrices[name].part != "mtp"} - self.reachable()
        idle -= {name.removesuffix(".weight") for name in self._taken}
        if idle and (unused := idle - {s.removesuffix(".weight") for b in self.bindings for s in b.sources}):
            raise self._mismatch(f"the model has no place for the quantized {some(sorted(unused))}")

    def _mismatch(self, what: str) -> QuantizeError:
        return QuantizeError(f"The tensors of {self.weights.files.name} do not fit its config.json: {what}.")
