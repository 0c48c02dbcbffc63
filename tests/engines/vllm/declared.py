"""The fused layers that vLLM's model classes declare, read from their source. No model has to be built."""

import ast
import re
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from quantize.source.matrices import find_matrices

ROOT = Path(find_spec("vllm").origin).parent
# Fused names that need no group of ours, and why.
NEVER_QUANTIZED_TOGETHER = {
    "attn_norm": "norms",
    "conv1d": "convolutions",
    "mlp": "a name for LoRA adapters",
    "qkvg_proj": "it is fused only while it is unquantized",
    "wk_weights_proj": "its parts are loaded apart, and the verdict has a rule for each",
}
_MODEL_IMPORT = re.compile(r"^\s*from (\.\w+|vllm\.model_executor\.models\.\w+|vllm\.models\.[\w.]+) import", re.M)


def matrices(shapes, config):
    """Return the matrices that we find in a checkpoint with tensors of these shapes."""
    return find_matrices({name: torch.empty(shape, device="meta") for name, shape in shapes.items()}, config)


def model_files():
    return sorted([*ROOT.glob("model_executor/models/*.py"), *ROOT.glob("models/**/*.py")])


def label(file):
    """Return the name of the model that a file belongs to: its folder's, as `kimi_k3`, or its own, as `llama`."""
    parts = file.relative_to(ROOT).parts
    return parts[1] if parts[0] == "models" else file.stem


def files_of(module):
    """Return the files of a module in vLLM's registry, and those of the models that they import."""
    files = _files(module if module.startswith("vllm.") else f".{module}")
    imported = (name for file in files for name in _MODEL_IMPORT.findall(file.read_text("utf-8")))
    return sorted({*files, *(file for name in imported for file in _files(name))})


def _files(module):
    path = ROOT.parent / re.sub(r"^\.", "vllm.model_executor.models.", module).replace(".", "/")
    return sorted(path.rglob("*.py")) if path.is_dir() else list(path.parent.glob(f"{path.name}.py"))


@cache
def groups_in(file):
    """Map each fused layer that `file` declares, such as `qkv_proj`, to its parts, such as `q_proj`."""
    source, groups = file.read_text("utf-8"), defaultdict(set)
    for node in ast.walk(ast.parse(source)) if re.search("stacked|packed_modules|shard", source, re.I) else ():
        for fused, part in (*_stacked(node), *_packed(node)):
            if _leaf(part) != _leaf(fused):
                groups[_leaf(fused)].add(_leaf(part))
    return {fused: frozenset(parts) for fused, parts in groups.items() if len(parts) > 1}


def _stacked(node):
    """Yield (fused, part) from a loader's `(fused, part, shard)` or `{part: (fused, shard)}`."""
    match node:
        case ast.Tuple([ast.Constant(str(fused)), ast.Constant(str(part)), shard]) if _is_shard(shard):
            yield fused, part
        case ast.Dict(keys, values):
            for pair in zip(keys, values, strict=True):
                match pair:
                    case ast.Constant(str(part)), ast.Tuple([ast.Constant(str(fused)), shard]) if _is_shard(shard):
                        yield fused, part


def _is_shard(node):
    return bool(re.fullmatch(r"\d+|\([\d, ]+\)|'(index_)?[qkvzg]'|\w*shard_id", ast.unparse(node)))


def _packed(node):
    """Yield (fused, part) from `packed_modules_mapping = {fused: [parts]}`, or from an assignment to one key."""
    if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
        return
    target = node.targets[0] if isinstance(node, ast.Assign) else node.target
    if "packed_modules" not in ast.unparse(target).lower():
        return
    mappings = (mapping for mapping in ast.walk(node.value) if isinstance(mapping, ast.Dict))
    pairs = [pair for mapping in mappings for pair in zip(mapping.keys, mapping.values, strict=True)]
    for pair in [(target.slice, node.value)] if isinstance(target, ast.Subscript) else pairs:
        match pair:
            case ast.Constant(str(fused)), ast.List(parts):
                yield from ((fused, part.value) for part in parts if isinstance(part, ast.Constant))


def _leaf(name):
    return re.sub(r"\.(weight|bias)$", "", name.strip(".")).rpartition(".")[2]
