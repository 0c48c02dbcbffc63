"""SINQ's own format, which `AutoSINQHFModel.from_quantized_safetensors` loads."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from calibrators.formats.sinq import SinqInt
from calibrators.solvers.sinq import Sinq
from quantize.config.recipe import Recipe, Rule
from quantize.engine.model.architecture import UnknownArchitectureError
from quantize.errors import some
from quantize.formats.base import Checkpoint
from quantize.formats.description import Description, fault_at
from quantize.formats.export import Export, source_config
from quantize.formats.reading import read_modules
from quantize.formats.sinq import loader, tensors
from quantize.jsonfile import Json, read_json
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.files import Files
from quantize.source.headers import INDEX
from quantize.source.matrices import Matrix
from quantize.source.tensors import Computed, Lazy
from quantize.source.weights import Weights

META = f"{INDEX}.meta.json"


class SinqExport(Export):
    name = "sinq"
    schemes = ("int",)
    _built: tuple[Weights, loader.Modules] | None = None

    def scheme(self, rule: Rule, recipe: Recipe) -> Scheme:
        return Sinq(**recipe.sinq.model_dump()).adapt(super().scheme(rule, recipe))

    def problems(self, draft: Draft) -> Iterator[str]:
        choices = draft.distinct_choices
        if others := sorted({choice.chain.label for choice in choices if not isinstance(choice.chain.last, Sinq)}):
            yield f"its scales come from calibrator sinq, not {some(others)}. Set the calibrator to sinq or [awq,sinq]."
        if draft.recipe.kv_cache != "none":
            yield "it has no quantized KV cache. Set recipe.kv_cache=none."
        misfits = defaultdict(list)
        for name, choice in draft.choices.items():
            shape = draft.source.matrices[name].shape
            try:
                choice.scheme.weights.check_shape(shape)
            except ValueError as error:
                misfits[f"{error}. Set recipe.sinq.tiling=1D"].append(name)
            if shape == (1, choice.scheme.block):
                misfits["stock SINQ misreads a matrix of one group. Choose a smaller group_size"].append(name)
        yield from (f"{some(condense(names))}: {why}, or leave these out." for why, names in misfits.items())
        try:
            yield from loader.problems(draft, self._modules(draft.source))
        except UnknownArchitectureError as error:
            yield f"stock SINQ loads only the architectures that come with transformers. {error.__cause__}"

    def warnings(self, draft: Draft) -> Iterator[str]:
        return loader.warnings(draft, self._modules(draft.source))

    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        return {f"{matrix.name}.{leaf}": tensor for leaf, tensor in tensors.store(quantized).items()}

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        config, dtype, meta = loader.for_both_releases(source_config(plan)), _compute_dtype(plan), {}
        # The loader picks the model's class by this name.
        config["architectures"] = [self._modules(plan.source).architecture]
        for name, choice in plan.choices.items():
            assert isinstance(choice.scheme.weights, SinqInt)
            meta[name] = tensors.entry(choice.scheme.weights, plan.source.matrices[name].shape, choice.chain.awq, dtype)
        return {"config.json": config, META: meta}

    def arrange(self, plan: Plan, tensors: Mapping[str, Lazy]) -> Mapping[str, Lazy]:
        buffers = self._modules(plan.source).buffers.items()
        return {**tensors, **{name: Computed(value.dtype, tuple(value.shape), value.clone) for name, value in buffers}}

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        return META in files.sizes

    def read(self, files: Files, config: Json) -> Checkpoint:
        entries = read_json(files.path(META))
        return read_modules(
            self, files, config, tensors.LEAVES, lambda name, module: tensors.read_module(entries.get(name), module)
        )

    def read_source(self, files: Files, config: Json) -> Weights:
        source = super().read_source(files, config)
        return source.without((name for name in source.tensors if name.endswith("inv_freq")), "the model computes it")

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        return tensors.describe_meta(read_json(files.path(META)), f"{META} in {files.name}")

    def audit(self, checkpoint: Checkpoint) -> Iterator[str]:
        weights = checkpoint.weights
        entries = read_json(weights.files.path(META))
        if INDEX not in weights.files.sizes:
            yield f"{INDEX} is missing, and stock SINQ reads no shard without it"
        eight_bit = (name for name, module in weights.packed.items() if module.scheme.bits == 8)
        named = (name for name in eight_bit if entries[name]["meta"].get("packing"))
        yield from fault_at(named, f"stock SINQ runs 8-bit modules only if their packing is null in {META}")
        try:
            needed = {name.rpartition(".")[0] for name in self._modules(weights).buffers}
        except UnknownArchitectureError:  # the strict reload reports it
            return
        # Each release of transformers has its own names and places for them, so any one will do.
        if not any(name.endswith("inv_freq") or name.rpartition(".")[0] in needed for name in weights.stored):
            yield from fault_at(sorted(needed), "its buffers are not stored, and stock SINQ needs them")

    def _modules(self, weights: Weights) -> loader.Modules:
        if self._built is None or self._built[0] is not weights:
            self._built = weights, loader.Modules.of(weights)
        return self._built[1]


def _compute_dtype(plan: Plan) -> torch.dtype:
    """Return the source's commonest dtype, since the loader takes one for the whole model."""
    counts = Counter(plan.source.tensors[plan.source.matrices[name].tensor].dtype for name in plan.choices)
    dtype = counts.most_common(1)[0][0]
    return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32
