"""Describes a model from its nvfp4_meta.json alone."""

from pydantic import PositiveInt

from quantize.config.base import validate
from quantize.errors import some
from quantize.formats.description import Description, FileSection, MatrixShape, Storage, fault_at
from quantize.jsonfile import Json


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
