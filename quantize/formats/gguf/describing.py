"""Describes a GGUF model from its header."""

from itertools import dropwhile

from quantize.formats.describing import file_counts
from quantize.formats.description import Description, Storage
from quantize.formats.gguf.container import read_model
from quantize.formats.gguf.reader import family_for, without_mtp
from quantize.formats.gguf.transforms import whole
from quantize.source.files import Files


def describe_header(files: Files) -> Description:
    """Describe a model of any architecture. Its modules get their names on the hub, if the family is known."""
    header = without_mtp(whole_file := read_model(files))
    family, modules, plain = family_for(header), {}, []
    for name, tensor in header.tensors.items():
        if name.endswith(".weight") and len(tensor.shape) > 1 and not whole(name):
            module = ((family and family.to_hub(name)) or name).removesuffix(".weight").replace(".{}", "")
            if tensor.kind in ("f32", "bf16"):
                plain.append(module)
            else:
                modules[module] = Storage("nvfp4_w4a16" if tensor.kind == "nvfp4" else tensor.kind)
    untold = []
    if any(".attn_k_b." in name for name in header.tensors):
        untold.append("The types of attn_k_b and attn_v_b, which are written here unquantized.")
    if header is not whole_file:
        untold.append("Its MTP layers, which are not written here.")
    architecture = header.metadata.get("general.architecture")
    stored = {name: tensor.stored for name, tensor in header.tensors.items()}
    return Description(
        files.name,
        f"checkpoint (gguf, {architecture})",
        "gguf",
        modules,
        tuple(plain),
        counts=file_counts(files, stored),
        tensors={name: (_without_leading_ones(tensor.shape), tensor.kind) for name, tensor in header.tensors.items()},
        unsupported=() if family else (f"the architecture {architecture}",),
        untold=tuple(untold),
        stored=stored,
    )


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop leading axes of one, as llama.cpp does."""
    return tuple(dropwhile(lambda size: size == 1, shape))
