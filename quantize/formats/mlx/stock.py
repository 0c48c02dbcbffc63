"""Checks by stock mlx-lm. Importing this module imports it."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from calibrators import Quantized
from quantize.errors import some
from quantize.formats.base import Native, Step
from quantize.formats.mlx.families import MlxFamily
from quantize.module_names import condense
from quantize.progress import track
from quantize.source.weights import Packed, Weights

# MLX decodes slowly on a CPU, and our reader has decoded every row already.
_ROWS = 16


class Stock(Native):
    def __init__(self, family: MlxFamily, weights: Weights) -> None:
        self._family, self._weights = family, weights
        self._model: Any = None
        self.is_slow = mx.default_device() == mx.cpu
        self.name = f"mlx-lm {version('mlx-lm')} with MLX {version('mlx')} on the {'CPU' if self.is_slow else 'GPU'}"
        self.checks = f"strict reload, and decoding of {_ROWS} rows in each module's first and last matrix"

    def reload(self) -> Iterator[str]:
        try:
            modules = dict(self._load().named_modules())
        except Exception as error:  # it raises whatever its models' constructors do
            yield f"mlx-lm cannot load it: {' '.join(str(error).split())[:400]}"
            return
        held: dict[str, list[Packed]] = {}
        for name, packed in self._weights.packed.items():
            held.setdefault(self._family.to_mlx(name), []).append(packed)
        differing = [
            name
            for name, matrices in track("Decoding with MLX", held.items())
            if name not in modules or not _decodes_alike(modules[name], matrices)
        ]
        if differing:
            yield f"{some(condense(differing))}: MLX decodes it to other values than our reader does"

    def converse(self) -> Step:
        if self._model is None:
            self._model = self._load()
        cache = make_prompt_cache(self._model)

        def step(ids: Sequence[int]) -> torch.Tensor:
            if len(ids) > 1:  # MLX is lazy, so this skips the logits of the prompt
                self._model(mx.array([ids[:-1]]), cache=cache)
            return _to_torch(self._model(mx.array([ids[-1:]]), cache=cache)[0, -1])

        return step

    def _load(self) -> Any:
        files = self._weights.files
        for shard in self._weights.shards:
            files.path(shard)  # fetches it, if it is on the hub
        return load_model(files.path("config.json").parent, lazy=True, strict=True)[0]


def _decodes_alike(module: Any, matrices: list[Packed]) -> bool:
    """Compare some rows as MLX and we decode them. The module loses its arrays, so that their memory is given back."""
    if "scales" not in module:
        return False
    arrays = [module.pop(leaf) for leaf in ("weight", "scales", "biases") if module.get(leaf) is not None]
    height = matrices[0].shape[0]
    rows = torch.linspace(0, height - 1, _ROWS, dtype=torch.float64).long()
    for index in {0, len(matrices) - 1}:
        picked = mx.array((rows + index * height).tolist())
        words, *rest = (array.reshape(-1, array.shape[-1])[picked] for array in arrays)
        rest = [array if array.dtype == mx.uint8 else array.astype(mx.float32) for array in rest]
        how = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode, "dtype": mx.float32}
        theirs = _to_torch(mx.dequantize(words, *rest, **how))
        ours = _decode_rows(matrices[index], rows)
        # A fused multiply-add may round the last place differently.
        if theirs.shape != ours.shape or not (theirs - ours).abs().max() <= 1e-6 * ours.abs().max():
            return False
    return True


def _decode_rows(matrix: Packed, rows: torch.Tensor) -> torch.Tensor:
    whole = matrix.load()
    fields = {name: value[rows] for name, value in whole.tensors.items()}
    return Quantized(whole.scheme, (len(rows), whole.shape[1]), **fields).dequantize()


def _to_torch(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array.astype(mx.float32)))
