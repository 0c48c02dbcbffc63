"""Holds finished tensors on disk until the shards can be laid out, which needs the size of every one."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from calibrators import Quantized
from quantize.engine.record import ENERGY
from quantize.formats.export import Export
from quantize.jsonfile import Json
from quantize.planning.plan import Choice, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix, natural
from quantize.source.tensors import DTYPE_CODES, DTYPES, Lazy, Stored, raw

_HELD_BYTES = 2**28  # of a GPU's results, which then leave it together, so that it is not waited for after each
_HELD_BACK = "held back/"  # begins the names of the tensors that wait to be tuned


class StagingWriter:
    """Implements the engine's `TensorWriter`: appends an export's tensors to files, and remembers where each lies."""

    def __init__(
        self,
        export: Export,
        folder: Path,
        after_weight: Callable[[Matrix], None] = lambda _: None,
        holds_back: bool = False,
    ) -> None:
        """With `holds_back`, a quantized matrix is kept as it comes, and the export gets it only by `release`."""
        folder.mkdir(parents=True, exist_ok=True)
        self._export, self._files = export, Files(str(folder), {})
        self._after_weight, self._holds_back = after_weight, holds_back
        self._tensors: dict[str, Lazy] = {}
        self._file, self._index = "tensors.bin", Json()
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0

    def weight(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> None:
        if self._holds_back:
            self._append({f"{_HELD_BACK}{matrix.name}.{field}": part for field, part in quantized.tensors.items()})
        else:
            self.release(matrix, choice, quantized)
        self._after_weight(matrix)

    def held_back(self, matrix: Matrix, choice: Choice) -> Quantized:
        fields = choice.scheme.weights.layout(matrix.shape)
        parts = {field: self._tensors[f"{_HELD_BACK}{matrix.name}.{field}"].read() for field in fields}
        return Quantized(choice.scheme, matrix.shape, **parts)

    def release(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> None:
        self._append(self._export.weight_tensors(matrix, choice, quantized))

    def input_amax(self, matrix: Matrix, choice: Choice, amax: float) -> None:
        self._append(self._export.input_tensors(matrix, choice, amax))

    def tensor(self, name: str, values: Tensor) -> None:
        self._append({name: values})

    def kv_amax(self, block: str, keys: float, values: float) -> None:
        self._append(self._export.kv_tensors(block, keys, values))

    def write_to(self, file: str) -> None:
        self._flush()
        self._file = file

    def take_index(self) -> Json:
        self._flush()
        index, self._index = self._index, {}
        return index

    def adopt(self, index: Json) -> None:
        for name, (file, offset, dtype, shape) in index.items():
            self._tensors[name] = Stored(self._files, file, offset, DTYPES[dtype], tuple(shape))

    def tensors(self, plan: Plan) -> dict[str, Lazy]:
        """Return all that the checkpoint holds, in an order that does not depend on the order of the work."""
        self._flush()
        source = plan.source
        tensors = {
            name: source.tensors[name] for name, fate in plan.fates.items() if fate.kind in ("copied", "converted")
        }
        tensors |= {f"{matrix.name}.weight": source.lazy(matrix) for matrix in plan.unstacked} | self._tensors
        names = sorted((name for name in tensors if not name.startswith((_HELD_BACK, ENERGY))), key=natural)
        return {name: tensors[name] for name in names}

    def energies(self) -> dict[str, list[Lazy]]:
        """Return, for each matrix, what each rank has summed for the importance matrix."""
        self._flush()
        parts = defaultdict(list)
        for name in sorted(name for name in self._tensors if name.startswith(ENERGY)):
            parts[name.split("/", 2)[2]].append(self._tensors[name])
        return dict(parts)

    def _append(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._held.pop(name, None)
            if not tensor.is_cpu:
                self._held[name] = tensor.clone(memory_format=torch.contiguous_format)
                self._held_bytes += tensor.nbytes
        self._write({name: tensor for name, tensor in tensors.items() if tensor.is_cpu})
        if self._held_bytes > _HELD_BYTES:
            self._flush()

    def _flush(self) -> None:
        # The widest types go first, so that each tensor starts at a multiple of its own size.
        held = sorted(self._held.items(), key=lambda item: -item[1].itemsize)
        self._held, self._held_bytes = {}, 0
        if held:
            joined = torch.cat([tensor.view(-1).view(torch.uint8) for _, tensor in held]).cpu()
            parts = zip(held, joined.split([tensor.nbytes for _, tensor in held]), strict=True)
            self._write({name: part.view(tensor.dtype).view(tensor.shape) for (name, tensor), part in parts})

    def _write(self, tensors: Mapping[str, Tensor]) -> None:
        if not tensors:
            return
        index = {}
        with self._files.path(self._file).open("ab") as file:
            for name, tensor in tensors.items():
                index[name] = (self._file, file.tell(), DTYPE_CODES[tensor.dtype], tuple(tensor.shape))
                file.write(raw(tensor))
        self._index |= index
        self.adopt(index)
