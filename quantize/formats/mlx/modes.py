"""The `quantization` section of config.json: how it is written and read."""

from collections import Counter
from collections.abc import Mapping

from calibrators.formats import SCHEMES, Scheme, get_scheme
from quantize.formats.description import Storage
from quantize.jsonfile import Json

AFFINE = "affine"
_FLOAT_MODES = ("nvfp4", "mxfp4", "mxfp8")


def mode_of(scheme: Scheme) -> str:
    return AFFINE if scheme.name == "int" else scheme.name


def write(schemes: Mapping[str, Scheme]) -> Json:
    """Return the section for these MLX modules. The commonest scheme is the default, and the rest get overrides."""
    default = Counter(schemes.values()).most_common(1)[0][0]
    return _entry(default) | {module: _entry(scheme) for module, scheme in schemes.items() if scheme != default}


def _entry(scheme: Scheme) -> Json:
    return {"group_size": scheme.block, "bits": scheme.bits, "mode": mode_of(scheme)}


def overrides(section: Json) -> dict[str, Json]:
    return {module: entry for module, entry in section.items() if isinstance(entry, dict)}


def read(entry: Json) -> Scheme:
    """Return the scheme of the section's default or of an override, or raise ValueError. The default mode is affine."""
    mode = entry.get("mode", AFFINE)
    options = {key: entry[key] for key in ("bits", "group_size") if entry.get(key) is not None}
    if entry.get("global_scale"):
        raise ValueError("it has a global_scale, which only MLX's GPU kernels read")
    if mode == AFFINE:
        return get_scheme("int", variant="mlx", **options)
    if mode not in _FLOAT_MODES:
        raise ValueError(f"config.json gives it the unknown mode {mode!r}")
    scheme = get_scheme(mode, variant="mlx")
    if _entry(scheme) | options != _entry(scheme):
        raise ValueError(
            f"config.json gives it {options}, and {mode} has {scheme.bits} bits in groups of {scheme.block}"
        )
    return scheme


def storage(entry: Json) -> Storage:
    """Describe the section's default or an override, even one that cannot be read."""
    mode, bits, group_size = entry.get("mode", AFFINE), entry.get("bits"), entry.get("group_size")
    if mode in (AFFINE, "int"):
        described = Storage("int", bits, group_size)
    elif mode in _FLOAT_MODES and (bits, group_size) == (SCHEMES[mode].bits, SCHEMES[mode].block):
        described = Storage.of(get_scheme(mode, variant="mlx"))
    else:
        described = Storage(f"{mode} of {bits} bits in groups of {group_size}")
    return Storage(f"{described.format} with global_scale") if entry.get("global_scale") else described
