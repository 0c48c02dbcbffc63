"""What a config, a meta file or a checkpoint's headers say about a quantization, whatever its kind."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydantic import ConfigDict, PositiveInt

from calibrators.formats import SCHEMES, Scheme
from calibrators.formats.integer import AsymmetricInt
from quantize.config.base import Schema
from quantize.errors import QuantizeError, some
from quantize.families.table import PROJECTIONS
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.source.files import Files
from quantize.source.headers import WEIGHTS_KEY, read_headers
from quantize.source.matrices import text_config
from quantize.source.tensors import Stored, dtype_name

Shape = tuple[int, ...]
MatrixShape = tuple[PositiveInt, PositiveInt]
NONE = "none"
PACKED_SCALES = "csf_32x2_v1"
KV_CACHES = (NONE, "fp8", "fp8_cast", "nvfp4", "nvfp4_cast")  # those that a recipe can ask for

_SPELLINGS = (
    ("language_model.", ""),
    (".switch_mlp.", ".experts."),
    (".block_sparse_moe.", ".mlp."),
    (".router.layer", ".router"),
)
_EXPERT = re.compile(r"(.+\.experts)(?:\.(\d+))?(?:\.(\w+))?")
_CODE_LEAVES = ("weight_packed", "qweight", "W_q")

Declare = Callable[[Files, Json, Sequence[str]], "Description"]  # see `Format.declared`

# The keys of config.json that say how the weights are stored.
_SECTION_KEYS = ("quantization_config", "compression_config")
STORAGE_KEYS = (*_SECTION_KEYS, "quantization", WEIGHTS_KEY)


class FileSection(Schema):
    """A part of someone's JSON file, of which only the keys that a subclass names are read."""

    model_config = ConfigDict(extra="ignore")


def fault_at(names: Iterable[str], fault: str) -> Iterator[str]:
    """Yield one line that gives the modules and their fault, or nothing if there are none."""
    if condensed := condense(names):
        yield f"{some(condensed)}: {fault}"


@dataclass(frozen=True)
class Storage:
    """How a module is stored, in a rule's words. A scheme that we lack keeps the file's words."""

    scheme: str
    bits: int | None = None
    group_size: int | None = None
    scale_encoding: str | None = None
    calibrator: tuple[str, ...] | None = None  # None if the file does not tell
    symmetric: bool = True

    @classmethod
    def of(cls, scheme: Scheme) -> "Storage":
        if scheme.name == "int":
            return cls("int", scheme.bits, scheme.block, symmetric=not isinstance(scheme.weights, AsymmetricInt))
        return cls("nvfp4_w4a16" if scheme.name == "nvfp4" and scheme.activations == "none" else scheme.name)

    @property
    def is_ours(self) -> bool:
        return self.scheme in SCHEMES and self.scale_encoding in (None, PACKED_SCALES)

    @property
    def format(self) -> str:
        integers = f"int{self.bits}{'' if self.symmetric else '_asym'}/g{self.group_size}"
        name = integers if self.scheme == "int" else self.scheme
        return f"{name}+{self.scale_encoding}" if self.scale_encoding else name

    @property
    def label(self) -> str:
        return f"{self.format} ({'+'.join(self.calibrator)})" if self.calibrator else self.format


def agree(a: Storage | None, b: Storage | None) -> bool:
    """Tell whether two modules are stored alike. The calibrator counts only where both sides tell it."""
    if a is None or b is None:
        return a is b
    return a.format == b.format and (a.calibrator == b.calibrator or not a.calibrator or not b.calibrator)


@dataclass(frozen=True)
class Description:
    """What is known of a quantized model.

    An entry of `modules` may stand for a block of experts, or for one projection of all its experts.
    """

    origin: str
    kind: str
    export: str | None  # our export that writes this kind, if one does
    modules: Mapping[str, Storage]  # the quantized ones
    plain: tuple[str, ...] = ()  # modules that it names as not quantized
    default: Storage | None = None  # for every linear layer outside `excluded`, where no module is named
    excluded: tuple[str, ...] = ()
    kv_cache: str | None = NONE  # None if it does not tell
    counts: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # [out, in], by module
    tensors: Mapping[str, tuple[Shape, str]] = field(default_factory=dict)  # with dtypes, as stored
    ranges: Mapping[str, float] = field(default_factory=dict)  # the largest amax, by quantizer
    recipe: Json = field(default_factory=dict)  # keys of a recipe that it settles, beside the rules
    export_options: Json = field(default_factory=dict)
    suspects: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()  # what no recipe can say, beside schemes that we lack
    untold: tuple[str, ...] = ()  # what a reproduction has to assume
    is_partial: bool = False  # some of its lines are missing
    # Of a checkpoint only
    config: Json = field(default_factory=dict)
    stored: Mapping[str, Stored] = field(default_factory=dict)
    dump: "Description | None" = None

    @cached_property
    def by_key(self) -> dict[str, str]:
        return {key_of(name): name for name in self.modules}

    def entry_of(self, module: str) -> str | None:
        """Return the name in `modules` that covers a module, however the other side spells it."""
        return next((self.by_key[key] for key in _covering(key_of(module)) if key in self.by_key), None)

    def storage_of(self, module: str) -> Storage | None:
        """Return how a module is stored, or None if it is not quantized."""
        if entry := self.entry_of(module):
            return self.modules[entry]
        return None if self.excludes(module) else self.default

    def excludes(self, module: str) -> bool:
        return bool(self._exclusion and self._exclusion.match(module))

    @cached_property
    def _exclusion(self) -> re.Pattern[str] | None:
        globs = [spelling for glob in self.excluded for spelling in (glob, f"{glob}.*")]
        return re.compile("|".join(map(fnmatch.translate, globs))) if globs else None


def key_of(module: str) -> str:
    """Return one spelling for what the hub, transformers and MLX call a module."""
    for theirs, ours in _SPELLINGS:
        module = module.replace(theirs, ours)
    block, index, leaf = split_expert(module)
    if leaf not in PROJECTIONS:
        return module
    return ".".join(filter(None, (block, index, f"{PROJECTIONS[leaf]}_proj")))


def split_expert(module: str) -> tuple[str, str | None, str | None]:
    """Split a name into its block of experts, the expert's number and the projection. Other modules have no block."""
    match = _EXPERT.fullmatch(module) if ".experts" in module else None
    return (match[1], match[2], match[3]) if match else ("", None, None)


def _covering(key: str) -> Iterable[str]:
    block, _, leaf = split_expert(key)
    return (key, f"{block}.{leaf}", block) if block else (key,)


def describe_safetensors(files: Files, config: Json, kind: str, declare: Declare) -> Description:
    """Set what the config declares beside what the headers show. Nothing large is downloaded."""
    stored = read_headers(files)
    quantized, plain = _modules(stored)
    try:
        declared = declare(files, config, quantized)
    except (TypeError, AttributeError) as error:
        raise QuantizeError(f"The quantization config of {files.name} is malformed ({error}).") from error
    entries = {name: declared.entry_of(name) for name in quantized}
    default = declared.default or Storage("undeclared")
    modules = {name: declared.modules.get(entries[name] or "", default) for name in quantized}
    undeclared = (name for name in quantized if not entries[name] and not declared.default)
    covered = set(entries.values())
    unstored = (name for name in declared.modules if name not in covered)
    is_cast = declared.kv_cache in ("fp8", "nvfp4") and not any(name.endswith(".k_scale") for name in stored)
    return replace(
        declared,
        origin=files.name,
        kind=f"checkpoint ({kind})" if quantized or declared.export else "checkpoint (not quantized)",
        modules=modules,
        plain=plain,
        default=None,
        excluded=(),
        kv_cache=f"{declared.kv_cache}_cast" if is_cast else declared.kv_cache,
        counts=file_counts(files, stored),
        tensors={name: (tensor.shape, dtype_name(tensor.dtype)) for name, tensor in stored.items()},
        suspects=(
            *declared.suspects,
            *fault_at(undeclared, "stored quantized, but the config gives it no scheme"),
            *fault_at(unstored, "quantized according to the config, but not stored so"),
        ),
        config=config,
        stored=stored,
    )


def file_counts(files: Files, stored: Mapping[str, Stored]) -> dict[str, int]:
    shards = {tensor.file for tensor in stored.values()}
    return {"tensors": len(stored), "shards": len(shards), "bytes": sum(files.sizes[shard] for shard in shards)}


def _modules(stored: Mapping[str, Stored]) -> tuple[list[str], tuple[str, ...]]:
    """Return the names of the quantized modules, and of the other matrices. A stack of experts counts as one."""
    quantized, plain = list[str](), list[str]()
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        is_codes = tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating_point
        if leaf in _CODE_LEAVES or (leaf == "weight" and is_codes):
            quantized.append(module)
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            (quantized if is_codes else plain).append(name)
        elif name.endswith("_proj_blocks"):
            quantized.append(name.removesuffix("_blocks"))
        elif leaf == "weight" and len(tensor.shape) > 1:
            plain.append(module)
    return quantized, tuple(plain)


def quantization_section(config: Json) -> Json:
    """Return the section that describes the quantization. A multimodal model may keep it in its text config."""
    sections = (part.get(key) for part in (config, text_config(config)) for key in _SECTION_KEYS)
    return next((section for section in sections if section and isinstance(section, dict)), {})


def quant_method(config: Json) -> str:
    """Return the name that config.json gives its format, in lower case, or an empty string."""
    return str(quantization_section(config).get("quant_method") or "").lower()
