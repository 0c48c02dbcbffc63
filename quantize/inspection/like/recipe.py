"""Makes the recipe that `like:` stands for, from the published file and the model's headers."""

from dataclasses import replace
from pathlib import Path

from quantize.config.compose import Translation
from quantize.config.settings import ScoringSettings
from quantize.errors import QuantizeError
from quantize.formats.description import Description, Storage
from quantize.formats.sources import open_source
from quantize.inspection.assignment import refuse_unsupported
from quantize.inspection.inference import infer_recipe
from quantize.inspection.like.fitting import bits_of, fitted
from quantize.inspection.like.pattern import read_pattern
from quantize.inspection.like.transfer import transfer
from quantize.inspection.reading import describe, find
from quantize.serving.schemes import row_of
from quantize.source.files import Files
from quantize.source.matrices import Matrix

_BEST = ("best",)


def translate(name: str, settings: ScoringSettings) -> Translation:
    """Return a recipe that does to `settings.model` what was done to the checkpoint that `name` describes."""
    published = describe(found := find(name))
    refuse_unsupported(published)
    if not (published.modules or published.default):
        raise QuantizeError(f"{name} quantizes nothing. After like:, give the quantized one, and yours as model=.")
    assert settings.model
    source = open_source(settings.model, settings.revision, settings.base_model)
    export, of_export = _export(published)
    pattern = read_pattern(published, source)
    wanted, of_roles = transfer(pattern, source)
    wanted, of_changes = fitted(wanted, source, export)
    notes = (*pattern.notes, *of_roles, *of_changes, *of_export)
    if not wanted:
        raise QuantizeError(" ".join([f"What {name} does leaves all of {source.files.name} unquantized.", *notes]))
    wanted = {key: _calibrated(storage, source.matrices[key], export) for key, storage in wanted.items()}
    # recipe.calibrator= then changes what needs data, and leaves the 8-bit rules alone.
    default = _BEST if any(storage.calibrator == _BEST for storage in wanted.values()) else None
    recipe = infer_recipe(replace(published, export=export), wanted, source, default)
    return Translation({"description": f"Like {Path(name).name}, by role and place"} | recipe, notes, _local(found))


def _export(published: Description) -> tuple[str, list[str]]:
    """Return the published format, or where that is not written or not served, one that has its schemes."""
    if published.export not in (None, "state_dict"):
        return published.export, []
    export = "modelopt" if published.export else "compressed_tensors"
    why = "is for models that no engine serves" if published.export else "is not written here"
    return export, [f"The published format {why}, so the export is {export}."]


def _calibrated(storage: Storage, matrix: Matrix, export: str) -> Storage:
    """Choose the calibrator. The published one is not taken over, since ours leave less error in the same format."""
    if export == "sinq":  # its format is its calibrator's
        name = _BEST[0] if matrix.part == "text" else "sinq"
    elif row_of(storage.scheme).is_fp8 or bits_of(storage) > 8:
        name = "max"
    elif matrix.part != "text":  # calibration on text never reaches it
        name = "mse"
    else:
        name = _BEST[0] if bits_of(storage) < 8 or storage.scheme == "int8" else "mse"
    return replace(storage, calibrator=(name,))


def _local(found: Path | Files) -> tuple[str, ...]:
    paths = [found] if isinstance(found, Path) else [] if found.revision else map(found.path, found.sizes)
    return tuple(str(path.resolve()) for path in paths)
