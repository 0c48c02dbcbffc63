"""One file of NVFP4 tensors under the model's own names, for models that no serving engine knows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import PositiveInt
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import get_scheme
from quantize.config.base import validate
from quantize.config.recipe import Recipe, Rule
from quantize.engine.record import Record
from quantize.errors import QuantizeError, some
from quantize.formats.base import Checkpoint
from quantize.formats.containers import OneSafetensorsFile
from quantize.formats.description import Description, FileSection, MatrixShape, Storage, fault_at
from quantize.formats.export import Export, source_config, underflow_warnings
from quantize.formats.reading import ModuleTensors, read_modules, require
from quantize.jsonfile import Json, read_json, write_json
from quantize.planning.plan import Choice, Draft, Fate, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix
from quantize.source.tensors import Lazy, same_bytes
from quantize.source.weights import Packed, Weights
from quantize.workers import ONE_PROCESS, Workers

WEIGHTS = "nvfp4_state_dict.safetensors"
META = "nvfp4_meta.json"
TIES = "tied_weights.json"
_LEAVES = ("qweight", "scales_fp8", "scales_bf16")
_SCHEME = get_scheme("nvfp4", variant="mlx")  # like MLX, the layout has no tensor scale


class StateDictExport(Export):
    name = "state_dict"
    container = OneSafetensorsFile(WEIGHTS.removesuffix(".safetensors"))
    schemes = ("nvfp4", "nvfp4_w4a16")

    def scheme_options(self, rule: Rule, recipe: Recipe) -> Json:
        return {"variant": "mlx"}

    def problems(self, draft: Draft) -> Iterator[str]:
        if draft.recipe.kv_cache != "none":
            yield "it has no KV cache settings. Set recipe.kv_cache=none."

    def warnings(self, draft: Draft) -> Iterator[str]:
        if any(rule.scheme == "nvfp4" for rule in draft.recipe.rules.values()):
            yield "The state_dict export stores weights only, so nvfp4 is written as nvfp4_w4a16."

    def fates(self, draft: Draft) -> Mapping[str, Fate]:
        quantized = {draft.source.matrices[name].tensor for name in draft.choices}
        fates: dict[str, Fate] = {}
        for names in _tied_names(draft.source):
            plain = [name for name in names if name not in quantized]
            fates |= {name: Fate("dropped", f"tied to {plain[0]}") for name in plain[1:]}
        return fates

    def nbytes(self, matrix: Matrix, choice: Choice) -> int:
        return super().nbytes(matrix, choice) + 2 * matrix.shape[0] * matrix.shape[1] // _SCHEME.block

    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        tensors = (quantized.codes, quantized.scales.view(torch.uint8), quantized.scales.to(torch.bfloat16))
        return {f"{matrix.name}.{leaf}": tensor for leaf, tensor in zip(_LEAVES, tensors, strict=True)}

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        return {"config.json": source_config(plan)} if plan.source.config else {}

    def write(
        self, plan: Plan, tensors: Mapping[str, Lazy], folder: Path, shard_size: int, workers: Workers = ONE_PROCESS
    ) -> dict[str, str]:
        tensors, ties = _stored_once(plan, tensors)
        if ties and workers.is_main:
            write_json(folder / TIES, ties)
        return super().write(plan, tensors, folder, shard_size, workers)

    def write_extras(self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool) -> list[str]:
        stored = _stored_modules(checkpoint.weights)
        chosen = [name for name in plan.choices if name in stored]
        rescaled = [name for name in chosen if record.modules[name].calibrator.startswith("awq")]
        kinds = dict.fromkeys(rescaled + chosen, "nvfp4_minmax") | dict.fromkeys(rescaled, "nvfp4_awq")
        meta = {
            "block_size": _SCHEME.block,
            "scheme": "nvfp4_e2m1_block_fp8scale",
            "awq_linears": len(rescaled),
            "plain_linears": len(kinds) - len(rescaled),
            "tasks_calibrated": record.tasks,
            "fp4_lut_pos": [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0],
            "per_weight": {
                f"{name}.weight": {"shape": list(stored[name].shape), "block_size": _SCHEME.block, "scheme": kind}
                for name, kind in kinds.items()
            },
        }
        write_json(Path(checkpoint.weights.files.name) / META, meta)
        remedy = "Leave those matrices out of the recipe."
        return underflow_warnings(plan, record, lambda name: checkpoint.weights.packed[name].load(), remedy)

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        return WEIGHTS in files.sizes

    def read(self, files: Files, config: Json) -> Checkpoint:
        checkpoint = read_modules(self, files, config, _LEAVES, _read_module)
        listed = read_json(files.path(TIES)) if TIES in files.sizes else {}
        held, problems = checkpoint.weights.tensors, checkpoint.problems
        ties = {name: to for name, to in listed.items() if isinstance(to, str) and to in held and name not in held}
        if loose := [name for name in listed if name not in ties]:
            problems += (f"{some(loose)}: {TIES} must tie a name that is not in {WEIGHTS} to one that is",)
        weights = replace(checkpoint.weights, tensors={**held, **{name: held[to] for name, to in ties.items()}})
        parts = {name: checkpoint.parts.get(to, (to,)) for name, to in ties.items()}
        return Checkpoint(self, weights, problems, {**checkpoint.parts, **parts})

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        return describe_meta(read_json(files.path(META)), f"{META} in {files.name}")

    def audit(self, checkpoint: Checkpoint) -> Iterator[str]:
        weights = checkpoint.weights
        try:
            said = self.declared(weights.files, weights.config, ()).shapes
        except QuantizeError:
            yield f"{META} is missing, or has no valid per_weight"
            return
        stored = {name: module.shape for name, module in _stored_modules(weights).items()}
        differing = sorted(name for name in {*said, *stored} if said.get(name) != stored.get(name))
        yield from fault_at(differing, f"{META} and {WEIGHTS} disagree")
        unequal = (name for name in stored if not _has_equal_scales(weights, name))
        yield from fault_at(unequal, "scales_fp8 and scales_bf16 differ, so readers would disagree")


def _has_equal_scales(weights: Weights, module: str) -> bool:
    as_bytes, as_floats = (weights.stored[f"{module}.{leaf}"].read() for leaf in _LEAVES[1:])
    return torch.equal(as_bytes.view(torch.float8_e4m3fn).float(), as_floats.float())


def _tied_names(source: Weights) -> list[list[str]]:
    """Return the groups of names that stand for one tensor."""
    names = defaultdict(list)
    for name, tensor in source.tensors.items():
        names[id(tensor)].append(name)
    return [group for group in names.values() if len(group) > 1]


def _stored_once(plan: Plan, tensors: Mapping[str, Lazy]) -> tuple[dict[str, Lazy], dict[str, str]]:
    """Return the tensors without copies, and the name that each copy is tied to. Calibration can end a tie."""
    stored, ties = dict(tensors), {}
    for names in _tied_names(plan.source):
        forms: dict[str, list[Lazy]] = {}
        for name in names:
            packed = [f"{name.removesuffix('.weight')}.{leaf}" for leaf in _LEAVES]
            parts = packed if packed[0] in stored else [name]
            form = [stored.pop(part, plan.source.tensors[name]) for part in parts]
            if twin := next((other for other in forms if all(map(same_bytes, form, forms[other]))), None):
                ties[name] = twin
            else:
                forms[name] = form
                stored |= zip(parts, form, strict=True)
    return {name: stored[name] for name in {**tensors, **stored} if name in stored}, ties


def _stored_modules(weights: Weights) -> dict[str, Packed]:
    return {name: module for name, module in weights.packed.items() if f"{name}.qweight" in weights.stored}


def _read_module(name: str, module: ModuleTensors) -> Packed:
    require(module, _LEAVES, "NVFP4")
    if len(module["qweight"].shape) != 2:
        raise ValueError("its qweight is not two-dimensional")
    shape = (module["qweight"].shape[0], 2 * module["qweight"].shape[1])
    codes, scales = module["qweight"], module["scales_fp8"]
    return Packed(
        _SCHEME, shape, lambda: Quantized(_SCHEME, shape, codes.read(), scales.read().view(torch.float8_e4m3fn))
    )


class _Weight(FileSection):
    shape: MatrixShape
    block_size: PositiveInt
    scheme: str

    @property
    def storage(self) -> Storage:
        calibrator = {"nvfp4_awq": ("awq", "max"), "nvfp4_minmax": ("max",)}.get(self.scheme)
        if calibrator and self.block_size == 16:
            return Storage("nvfp4_w4a16", calibrator=calibrator)
        return Storage(f"{self.scheme} in blocks of {self.block_size}")


class _StateDict(FileSection):
    per_weight: dict[str, _Weight]
    awq_linears: int | None = None
    plain_linears: int | None = None
    tasks_calibrated: tuple[str, ...] = ()


def describe_meta(content: Json, origin: str) -> Description:
    """Describe a model from its nvfp4_meta.json alone."""
    meta = validate(_StateDict, content, origin)
    entries = {name.removesuffix(".weight"): entry for name, entry in meta.per_weight.items()}
    rescaled = sum(entry.scheme.endswith("awq") for entry in entries.values())
    counts = {"awq_linears": rescaled, "plain_linears": len(entries) - rescaled}
    suspects = [
        f"{key} says {getattr(meta, key):,}, and per_weight lists {count:,}."
        for key, count in counts.items()
        if getattr(meta, key) not in (None, count)
    ]
    ragged = (name for name, entry in entries.items() if entry.shape[1] % entry.block_size)
    tasks = f"The inputs of its tasks, {some(meta.tasks_calibrated)}."
    return Description(
        origin,
        "NVFP4 state-dict meta file",
        "state_dict",
        {name: entry.storage for name, entry in entries.items()},
        counts={"with AWQ": rescaled, "tasks": len(meta.tasks_calibrated)},
        shapes={name: entry.shape for name, entry in entries.items()},
        suspects=(*suspects, *fault_at(ragged, "the input width is no multiple of the block")),
        untold=(tasks,) if meta.tasks_calibrated else (),
    )
