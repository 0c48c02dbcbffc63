"""What a format needs to be written too: its limits, for the plan, its writer, and the checks that writers share."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import SCHEMES, Scheme, get_scheme
from calibrators.formats.mlx import SingleLevelNvfp4
from quantize.config.hardware import Hardware
from quantize.config.recipe import Recipe, Role, Rule
from quantize.config.settings import ExportSettings
from quantize.engine.record import Record
from quantize.errors import some
from quantize.formats.base import Checkpoint, Format
from quantize.formats.containers import Container, Safetensors
from quantize.formats.description import STORAGE_KEYS
from quantize.formats.stock_transformers import refusal_warnings
from quantize.jsonfile import Json, write_json
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft, Fate, Invocation, Plan
from quantize.serving.assignment import layer_of
from quantize.serving.routing import missing_routing_keys
from quantize.source.local_paths import file_without_paths, without_paths
from quantize.source.matrices import Matrix, text_config
from quantize.source.tensors import Lazy, nbytes
from quantize.source.weights import Weights
from quantize.tokens import corrected_files
from quantize.workers import ONE_PROCESS, Workers

_INPUT_SCALE_BYTES = 4
_TOO_MUCH_ERROR = 0.125  # with scales in range, rounding normal weights leaves 0.095
# Error feedback also moves weights far. Underflow is told from it by the share of blocks that can scale no lower.
_AT_THE_FLOOR = 0.1


class Export(Format):
    """A format that a run can write. It implements `planning.limits.Limits`, which documents the limits' methods."""

    container: ClassVar[Container] = Safetensors()
    quantizes_tied_head: ClassVar[bool] = True
    stores_zero_points: ClassVar[bool] = False
    stores_packed_scales: ClassVar[bool] = False
    stores_mixes: ClassVar[bool] = False
    shard_size: ClassVar[int | None] = None  # its own default
    command: ClassVar[str] = ""  # runs the checkpoint at {}, where no serving engine does
    options: ClassVar[tuple[str, ...]] = ()  # the keys of ExportSettings that it reads

    def __init__(self, settings: ExportSettings | None = None) -> None:
        self.settings = settings or ExportSettings()

    @classmethod
    def is_meant_for(cls, hardware: Hardware) -> bool:
        """Tell whether `advise` offers it for that hardware."""
        return hardware.is_gpu and bool(cls.default_serve)

    @classmethod
    def run_command(cls, where: str, files: Iterable[str], context: int | None) -> str:
        """Return the command that runs the checkpoint in the folder `where`, or nothing if an engine serves it."""
        return cls.command.format(where)

    # Limits, handed to the plan

    @property
    @abstractmethod
    def schemes(self) -> tuple[str, ...]:
        """The names of the schemes that it stores."""

    def scheme(self, rule: Rule, recipe: Recipe) -> Scheme:
        if rule.symmetric is False and not self.stores_zero_points:
            raise ValueError(f"symmetric is for the compressed_tensors export, not {self.name}")
        if rule.mix and not self.stores_mixes:
            raise ValueError(f"the {self.name} export has no mixes of types; leave out mix")
        if rule.scheme not in self.schemes:
            raise ValueError(f"the {self.name} export stores {', '.join(self.schemes)}, but not {rule.scheme}")
        if rule.scale_encoding and not self.stores_packed_scales:
            raise ValueError(f"the {self.name} export cannot store packed scales; leave out scale_encoding")
        options = rule.model_dump(include={"bits", "group_size", "symmetric"}, exclude_none=True)
        if options.get("symmetric"):
            del options["symmetric"]
        return get_scheme(rule.scheme, **options | self.scheme_options(rule, recipe))

    def scheme_options(self, rule: Rule, recipe: Recipe) -> Json:
        """Return what this format adds to a rule's options: by default, the recipe's keys for its weights."""
        known = {field.name for field in fields(SCHEMES[rule.scheme].weights)}
        return {name: value for name, value in recipe.scheme_options().items() if name in known}

    def followers(self, source: Weights) -> Mapping[str, Role]:
        return {}

    def fitted(self, source: Weights, recipe: Recipe, matrix: Matrix, choice: Choice) -> Choice | str:
        return choice

    def unit_of(self, source: Weights, matrix: Matrix) -> str | None:
        """Name the layer that engines run the matrix in, with one scheme: its fused group or its block of experts."""
        return layer_of(matrix) if matrix.layer is not None else None

    def times_stored(self, source: Weights, matrix: Matrix) -> int:
        return 1

    def plain_bytes(self, source: Weights, name: str) -> int:
        return nbytes(source.tensors[name])

    @abstractmethod
    def problems(self, draft: Draft) -> Iterable[str]: ...

    def warnings(self, draft: Draft) -> Iterable[str]:
        return ()

    def fates(self, draft: Draft) -> Mapping[str, Fate]:
        return {}

    def nbytes(self, matrix: Matrix, choice: Choice) -> int:
        return choice.scheme.weights.nbytes(matrix.shape) + _INPUT_SCALE_BYTES * (choice.scheme.activations == "static")

    def invocation(self, draft: Draft) -> Invocation:
        return Invocation()

    def overhead_bytes(self, draft: Draft) -> int:
        """Count what the weight files hold beside the source's tensors, if the format adds much."""
        return 0

    # Writer

    @abstractmethod
    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        """Return the tensors that store one quantized matrix, by their full names."""

    def input_tensors(self, matrix: Matrix, choice: Choice, amax: float) -> Mapping[str, Tensor]:
        """Return the tensors that store a static input scale. Only a format with such a scheme is asked."""
        raise NotImplementedError

    def kv_tensors(self, block: str, keys: float, values: float) -> Mapping[str, Tensor]:
        """Return the tensors that store an attention block's KV scales. Only a format that takes them is asked."""
        raise NotImplementedError

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        """Return the content of config.json and of the format's other JSON files, by name."""
        return {}

    def arrange(self, plan: Plan, tensors: Mapping[str, Lazy]) -> Mapping[str, Lazy]:
        """Return the tensors as the files hold them, if the format renames, joins or adds some."""
        return tensors

    def write(
        self, plan: Plan, tensors: Mapping[str, Lazy], folder: Path, shard_size: int, workers: Workers = ONE_PROCESS
    ) -> dict[str, str]:
        """Write the checkpoint, and return each shard's SHA-256."""
        hashes = self.container.write_all(self.arrange(plan, tensors), folder, shard_size, workers)
        workers.from_main(lambda: self.write_configs(plan, folder))
        return hashes

    def write_configs(self, plan: Plan, folder: Path) -> None:
        """Write the JSON files, and copy the source's tokenizer and other side files."""
        for name, content in self.configs(plan).items():
            write_json(folder / name, content)
        files, corrected = plan.source.files, corrected_files(plan.source.files)
        for name in dict.fromkeys([*files.side_files(), *corrected]):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(file_without_paths(name, corrected.get(name) or files.path(name).read_bytes()))

    def write_together(
        self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool, workers: Workers
    ) -> list[str]:
        """Write those extras that are too large for one rank, and return warnings. Every rank calls this."""
        return []

    def write_extras(self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool) -> list[str]:
        """Write what is derived from the finished checkpoint, in its folder or beside it, and return warnings."""
        return refusal_warnings(checkpoint.weights.config)


def source_config(plan: Plan) -> Json:
    """Return the source's config.json without paths or its own quantization, and untied if lm_head now stands alone."""
    config: Json = without_paths(plan.source.config)
    # Some architectures tie by default, so a config that says nothing has to be told too.
    has_own_head = any(m.role == "lm_head" and m.name in plan.choices for m in plan.source.matrices.values())
    unties = plan.unties or (has_own_head and "tie_word_embeddings" not in config | text_config(config))
    for section in (config, text_config(config)):
        for key in STORAGE_KEYS:
            section.pop(key, None)
        if unties:
            section["tie_word_embeddings"] = False
    text_config(config).update(missing_routing_keys(plan.source))
    return config


def mixed_stacks(draft: Draft, stack_of: Callable[[Matrix], str | None]) -> Iterator[str]:
    """Yield a problem if the experts that a format stacks in one tensor have several schemes."""
    stacks = defaultdict(set)
    for matrix in (matrix for matrix in draft.source.matrices.values() if matrix.expert):
        if (stack := stack_of(matrix)) or matrix.part == "text":
            stacks[str(stack)].add((choice := draft.choices.get(matrix.name)) and choice.scheme)
    if mixed := [name for name, schemes in stacks.items() if len(schemes) > 1]:
        yield f"{some(condense(mixed))} holds all of a layer's experts in one tensor. Give them all one scheme."


def underflow_warnings(plan: Plan, record: Record, load: Callable[[str], Quantized], remedy: str) -> list[str]:
    """Warn of weights too small for NVFP4 without a tensor scale. `load` reads a written matrix by its name."""
    errors = {
        name: record.modules[name].error
        for name, choice in plan.choices.items()
        if isinstance(choice.scheme.weights, SingleLevelNvfp4) and record.modules[name].error > _TOO_MUCH_ERROR
    }
    hit = [name for name in errors if (load(name).scales.view(torch.uint8) <= 1).float().mean() >= _AT_THE_FLOOR]
    if not hit:
        return []
    worst = max(hit, key=errors.__getitem__)
    return [
        f"Underflow: this NVFP4 has no tensor scale and holds nothing between 0 and 0.001, and the weights of "
        f"{some(condense(hit))} are too small for it. Their relative error reaches {errors[worst]:.0%} in {worst}, "
        f"where under 10% is usual. {remedy}"
    ]
