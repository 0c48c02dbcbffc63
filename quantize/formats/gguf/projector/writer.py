"""The projector's file that a run writes. It is worked out from headers, so the plan knows its size to the byte."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFValue, GGUFWriter, LlamaFileType, quantize
from gguf import size_label as label_of

from quantize.errors import some
from quantize.families.table import PARTS
from quantize.formats.gguf.container import Gguf, Typed, framing_bytes, listing, type_name
from quantize.formats.gguf.general import describe
from quantize.formats.gguf.header import byte_shape
from quantize.formats.gguf.keys import typed
from quantize.formats.gguf.projector import keys, loadability
from quantize.formats.gguf.projector.tower import Settings, Tower, within_tower
from quantize.formats.gguf.projector.towers import BY_MODEL_TYPE
from quantize.module_names import condense
from quantize.planning.plan import Fate
from quantize.source.matrices import natural
from quantize.source.tensors import Computed, Lazy, nbytes
from quantize.source.weights import Weights
from quantize.workers import Workers

FILE = "mmproj.gguf"
_VISION = re.compile("|".join(pattern for pattern, part in PARTS if part == "vision"))
_SOUND = re.compile("|".join(pattern for pattern, part in PARTS if part is None))
_UNUSED = re.compile(r"head\..*|.*\.(inv_freq|position_ids)")  # SigLIP's pooling head, and buffers
_Q8_BLOCK = 32


@dataclass(frozen=True)
class Projector:
    """What becomes of the source's tensors that are for pictures and sound. With no `tensors`, no file is written."""

    fates: Mapping[str, Fate]
    notes: tuple[str, ...] = ()  # for the plan's warnings
    refusal: str | None = None  # why the vision tower cannot be written
    keys: Mapping[str, GGUFValue] = field(default_factory=dict)
    tensors: Mapping[str, Lazy] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)  # the bytes that each of the source's tensors takes

    @property
    def overhead_bytes(self) -> int:
        """Count what the file holds beside the source's own tensors."""
        if not self.tensors:
            return 0
        return (
            framing_bytes(self.keys, self.tensors) + sum(map(nbytes, self.tensors.values())) - sum(self.sizes.values())
        )

    def write(self, folder: Path, workers: Workers) -> dict[str, str]:
        """Write the file, and return its SHA-256 by its name."""
        return Gguf(self.keys, file=FILE).write_all(self.tensors, folder, 0, workers) if self.tensors else {}


def beside_decoder(source: Weights) -> list[str]:
    """Name the tensors that are for pictures or sound."""
    return [name for name in source.tensors if _VISION.search(f".{name}.") or _SOUND.search(f".{name}.")]


def projector_of(source: Weights, kind: str | None, token_id: Callable[[str], int | None]) -> Projector:
    """Work out the file, with its matrices in the type `kind`: by default `f16`, and with `none` there is no file."""
    names = beside_decoder(source)
    seeing, hearing = ([name for name in names if bool(_VISION.search(f".{name}.")) is sees] for sees in (True, False))
    fates = dict.fromkeys(hearing, Fate("dropped", "audio is not written to GGUF"))
    notes = [f"The {len(hearing):,} tensors for audio are left out, so the model takes no sound."] if hearing else []
    if not seeing:
        return Projector(fates, tuple(notes))
    try:
        if kind == "none":
            raise ValueError("export.projector is none")
        made = _written(source, seeing, kind or "f16", token_id)
        return replace(made, fates=fates | dict(made.fates), notes=(*made.notes, *notes))
    except ValueError as error:
        fates |= dict.fromkeys(seeing, Fate("dropped", "no projector is written"))
        note = f"The {len(seeing):,} tensors of the vision tower are left out, so the model reads text only: {error}."
        return Projector(fates, (note, *notes), None if kind == "none" else str(error))


def _written(source: Weights, names: list[str], kind: str, token_id: Callable[[str], int | None]) -> Projector:
    """Raise ValueError if the tower cannot be written."""
    if not (tower := BY_MODEL_TYPE.get(model_type := str(source.config.get("model_type")))):
        raise ValueError(f"the tower of {model_type} has no tested mapping to llama.cpp")
    settings = keys.settings_of(source, tower)
    values = keys.write(tower, settings)
    unused = [name for name in names if _UNUSED.fullmatch(within_tower(name))]
    renamed = {name: tower.to_gguf(name, settings) for name in names if name not in unused}
    if strangers := [name for name, theirs in renamed.items() if not theirs]:
        raise ValueError(f"llama.cpp's {tower.kind} has no place for {some(condense(strangers))}")
    made = {
        name: dict(_stored(tower, settings, str(theirs), source.tensors[name], kind))
        for name, theirs in renamed.items()
    }
    tensors = {name: tensor for parts in made.values() for name, tensor in parts.items()}
    if tower.row_break:
        tensors[loadability.ROW_BREAK] = _embedding_of(source, tower.row_break, token_id(tower.row_break))
    tensors = {name: tensors[name] for name in sorted(tensors, key=natural)}

    entries, listed = _metadata(source, values, tensors, kind), listing(tensors).tensors[0]
    types = {key: type_name(entry) for key, entry in entries.items()}
    shapes = {name: (tuple(info.shape), info.dtype.name.lower()) for name, info in listed.items()}
    stated = {key: entry.value for key, entry in entries.items()}
    if faults := loadability.faults(stated, types, shapes, values[f"{keys.VISION}projection_dim"]):
        raise ValueError(faults[0])
    fates = dict.fromkeys(renamed, Fate("converted", f"it goes into {FILE}"))
    fates |= dict.fromkeys(unused, Fate("dropped", "the model never uses it"))
    smaller = "none leaves it out" if kind == "q8_0" else "q8_0 makes it smaller, and none leaves it out"
    size = f"{sum(map(nbytes, tensors.values())) / 1e6:,.0f} MB"
    notes: tuple[str, ...] = (f"The size includes the vision tower: {size} in {FILE}. export.projector={smaller}.",)
    notes += (tower.caveat,) if tower.caveat else ()
    sizes = {name: sum(map(nbytes, parts.values())) for name, parts in made.items()}
    return Projector(fates, notes, None, entries, tensors, sizes)


def _stored(tower: Tower, settings: Settings, name: str, tensor: Lazy, kind: str) -> Iterator[tuple[str, Lazy]]:
    """Yield what the file holds for one tensor. `name` is llama.cpp's."""
    change = tower.change(name)

    def parts(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        changed = change(values, settings) if change else values
        return changed if isinstance(changed, tuple) else (changed,)

    try:
        shapes = [tuple(part.shape) for part in parts(torch.empty(tensor.shape, device="meta"))]
    except (RuntimeError, IndexError):
        raise ValueError(f"the shape of {name} does not fit config.json") from None
    for index, shape in enumerate(shapes):
        part = Computed(torch.float32, shape, lambda i=index: parts(tensor.read())[i].contiguous())  # type: ignore[misc]
        yield f"{name}.{index}" if index else name, _typed(tower, name, part, kind)


def _typed(tower: Tower, name: str, tensor: Lazy, kind: str) -> Lazy:
    """Give the tensor its type. What llama.cpp adds or interpolates is float32, and only plain products take blocks."""
    shape, is_transposed = tensor.shape, tower.transposes_output and name.startswith("mm.")
    if len(shape) < 2 or "position_embd" in name or (len(shape) == 4 and "patch_embd" in name):
        return tensor
    if kind == "f16" or len(shape) > 2 or shape[1] % _Q8_BLOCK or is_transposed or "patch_embd" in name:
        return Typed(tensor, torch.float16)

    def blocks() -> torch.Tensor:
        return torch.from_numpy(quantize(tensor.read().float().numpy(), GGMLQuantizationType.Q8_0))

    return Typed(Computed(torch.uint8, byte_shape(kind, shape), blocks), kind=kind)


def _embedding_of(source: Weights, token: str, index: int | None) -> Lazy:
    table = next(source.lazy(m) for m in source.matrices.values() if m.role == "embedding" and m.part == "text")
    if index is None or index >= table.shape[0]:
        raise ValueError(f"the model has no token {token}")
    return Computed(torch.float32, table.shape[1:], lambda: table.read(slice(index, index + 1))[0])


def _metadata(
    source: Weights, values: Mapping[str, object], tensors: Mapping[str, Lazy], kind: str
) -> dict[str, GGUFValue]:
    writer = GGUFWriter(None, "clip")
    writer.add_type("mmproj")
    size = label_of(*listing(tensors).get_total_parameter_count())
    describe(source.files, source.config["model_type"], size).set_gguf_meta_model(writer)
    writer.add_file_type(LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    for key, value in values.items():
        if not isinstance(value, (int, float, str, list)) or (isinstance(value, int) and not 0 <= value < 2**32):
            raise ValueError(f"its {key.removeprefix(keys.VISION)} would be {value}")
        writer.kv_data[0][key] = typed(key, value)
    return {key: entry for key, entry in writer.kv_data[0].items() if not key.startswith("general.sampling.")}
