"""A GGUF model, described from its header."""

from itertools import dropwhile

from quantize.formats.gguf.container import read_model
from quantize.formats.gguf.reader import family_for, without_mtp
from quantize.formats.gguf.transforms import whole
from quantize.inspection.description import Description, Storage
from quantize.source.files import Files


def describe_gguf(files: Files) -> Description:
    """Modules have their names on the hub, if the family is known."""
    header = without_mtp(whole_file := read_model(files))
    family, modules, plain = family_for(header), {}, []
    for name, tensor in header.tensors.items():
        if name.endswith(".weight") and len(tensor.shape) > 1 and not whole(name):
            module = ((family and family.to_hub(name)) or name).removesuffix(".weight").replace(".{}", "")
            if tensor.kind in ("f32", "bf16"):
                plain.append(module)
            else:
                modules[module] = Storage("nvfp4_w4a16" if tensor.kind == "nvfp4" else tensor.kind)
    shards, architecture = (
        {one.stored.file for one in header.tensors.values()},
        header.metadata.get("general.architecture"),
    )
    untold = "The types of attn_k_b and attn_v_b, which are written here unquantized."
    return Description(
        *(files.name, f"checkpoint (gguf, {architecture})", "gguf", modules, tuple(plain)),
        counts={
            "tensors": len(header.tensors),
            "shards": len(shards),
            "bytes": sum(map(files.sizes.__getitem__, shards)),
        },
        # llama.cpp drops leading axes of one.
        tensors={
            name: (tuple(dropwhile((1).__eq__, tensor.shape)), tensor.kind) for name, tensor in header.tensors.items()
        },
        unsupported=() if family else (f"the architecture {architecture}",),
        untold=(untold,) * any(".attn_k_b." in name for name in header.tensors)
        + ("Its MTP layers, which are not written here.",) * (header is not whole_file),
        stored={name: tensor.stored for name, tensor in header.tensors.items()},
    )
