"""Holds a whole model in memory, with its matrices as they are stored. Each is decoded when it is used.

Where there is room, `keep_decoded` has each decoded only the first time.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from calibrators import Quantized, kernels
from calibrators.products import as_rows
from quantize.engine.model.architecture import assign
from quantize.engine.model.experts import ExpertBlock, linear
from quantize.engine.model.hooks import FakeQuantHooks, Hooks, hook_input
from quantize.engine.model.kinds import reads_in_out
from quantize.engine.model.meta_model import MetaModel
from quantize.errors import QuantizeError, some
from quantize.source.matrices import Matrix
from quantize.source.tensors import Lazy, same_bytes
from quantize.source.weights import Packed, Weights

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class StoredWeight(nn.Module):
    """Holds its tensors as integers of the same size, so that `model.to(dtype)` cannot round them."""

    def __init__(self, stored: Quantized | Tensor, transposed: bool = False) -> None:
        super().__init__()
        fields = vars(stored) if isinstance(stored, Quantized) else {"values": stored}
        self._settings = {name: value for name, value in fields.items() if not isinstance(value, Tensor)}
        self._dtypes = {name: value.dtype for name, value in fields.items() if isinstance(value, Tensor)}
        self._kind: Any = type(stored)
        self._transposed = transposed
        self.keeps_on: str | None = None  # the kind of device on which the decoded weights are kept
        self._kept: Tensor | None = None
        self._stored: Quantized | Tensor | None = None  # views of the buffers, in their true dtypes
        for name, dtype in self._dtypes.items():
            self.register_buffer(name, fields[name].contiguous().view(_INTEGERS[dtype.itemsize]))

    def forward(self, like: Tensor) -> Tensor:
        """Return the weights in the dtype of `like`."""
        if self.keeps_on != like.device.type:
            return self._decode(like)
        if self._kept is None or self._kept.dtype != like.dtype:
            with torch.inference_mode(False):  # a later call may want gradients
                self._kept = self._decode(like)
        return self._kept

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._kept = self._stored = None
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._kept = self._stored = None
        super()._load_from_state_dict(*args, **kwargs)

    def _decode(self, like: Tensor) -> Tensor:
        if self._stored is None:
            with torch.inference_mode(False):
                tensors = {name: self.get_buffer(name).view(dtype) for name, dtype in self._dtypes.items()}
            self._stored = self._kind(**self._settings, **tensors) if self._settings else tensors["values"]
        if isinstance(self._stored, Tensor):
            return self._stored.to(like.dtype)
        weight = self._stored.dequantize(like.dtype)
        return weight.T if self._transposed else weight


class _ResidentExperts(nn.Module):
    def __init__(self, block: ExpertBlock, meta_model: MetaModel, hooks: Hooks, holds_all: bool) -> None:
        super().__init__()
        self.block, self.kind, self.hooks = block, meta_model.kind, hooks
        self.read = None if holds_all else meta_model.weights.read
        packed = meta_model.weights.packed
        matrices = [m for expert in block.experts for m in expert.values() if holds_all or m.name in packed]
        self.held = {matrix.name: _hold(meta_model.weights, matrix) for matrix in matrices}
        self.weights = nn.ModuleList(self.held.values())

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x = (*args, *kwargs.values())[0]

        def weight(matrix: Matrix) -> Tensor:
            if self.read and matrix.name not in self.held:
                return self.read(matrix)
            return self.held[matrix.name].forward(x)

        def few_tokens(matrix: Matrix, x: Tensor) -> Tensor:
            return kernels.product.linear(self.hooks.input(matrix.name, x), weight(matrix))

        product = (lambda: few_tokens) if self.read else partial(linear, weight, self.hooks.input)
        return self.block.forward(self.kind, product, *args, **kwargs)


def load_resident(
    weights: Weights, device: torch.device, trust_remote_code: bool = False, holds_experts: bool = True
) -> Any:
    """Load a transformers model that computes in float32, with activations and KV quantized as the checkpoint says.

    Without `holds_experts` it is made for decoding on a CPU: unquantized experts are read when they are used, from the
    system's cache if they fit there, and no gradient passes through experts.
    """
    meta_model = MetaModel(weights, trust_remote_code=trust_remote_code)
    hooks = FakeQuantHooks(weights.packed, weights.kv_scales, weights.kv_format)
    meta_model.hook(hooks, weights.packed, kv=bool(weights.kv_scales))
    held: dict[str, nn.Module] = {}  # tied modules share what they hold
    for binding in meta_model.bindings:
        source, target = binding.source, binding.targets[0]
        tensor, owner = weights.tensors[source], meta_model.owner(target)
        in_layer = len(tensor.shape) == 2 and isinstance(owner, nn.Linear) and owner is not meta_model.head
        if binding.converter is None and (isinstance(tensor, Packed) or in_layer):
            if source not in held:
                stored = tensor.load() if isinstance(tensor, Packed) else tensor.read()
                held[source] = StoredWeight(stored, meta_model.is_transposed(binding))
            _install(owner, target.rpartition(".")[2], held[source], torch.float32)
        elif source in held and target.endswith(".weight"):
            owner.weight = held[source].weight
        else:
            meta_model.fill([binding])
            if binding.converter is None and target.endswith(".weight"):
                held[source] = owner
    for module, block in meta_model.blocks.items():
        module.stored = _ResidentExperts(block, meta_model, hooks, holds_experts)
        module.forward = module.stored.forward
    meta_model.head.register_forward_pre_hook(_as_one_matrix)
    meta_model.model.tie_weights = _already_tied
    return meta_model.model.to(device)


def keep_decoded(model: nn.Module, device: torch.device) -> None:
    """Have each matrix keep its decoded weights from its first use on, as long as it is on such a device."""
    for module in model.modules():
        if isinstance(module, StoredWeight):
            module.keeps_on = device.type


def _as_one_matrix(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(map(as_rows, args))


def _already_tied(*args: Any, **kwargs: Any) -> None:
    """Do nothing. Tools such as lm-eval tie the weights again, which would fail on a packed table."""


def load_into(weights: Weights, model: nn.Module) -> nn.Module:
    """Fill a module of the user's own, name by name. It is not touched unless every name and shape fits."""
    slots = model.state_dict(keep_vars=True)
    sources, faults = _sources(weights, slots)
    for name, tensor in weights.tensors.items():
        if name not in slots:
            faults.append(f"{name} is not in the module")
            continue
        flipped = isinstance(tensor, Packed) and reads_in_out(model.get_submodule(name.rpartition(".")[0]))
        if (tensor.shape[::-1] if flipped else tensor.shape) != slots[name].shape:
            faults.append(f"{name} is {list(tensor.shape)}, and the module needs {list(slots[name].shape)}")
    if faults:
        raise QuantizeError(f"{weights.files.name} does not fit {type(model).__name__}: {some(faults)}.")
    if weights.kv_scales:
        raise QuantizeError("into= cannot simulate this checkpoint's quantized KV cache. Leave it out.")
    plain = {name: tensor for name, tensor in sources.items() if not isinstance(tensor, Packed)}
    keepers = {id(tensor): name for name, tensor in reversed(plain.items())}
    values = {name: plain[name].read() for name in keepers.values()}
    model.load_state_dict(values, strict=False, assign=any(slot.is_meta for slot in slots.values()))
    filled = model.state_dict(keep_vars=True)
    for name, tensor in plain.items():
        if filled[name] is not (kept := filled[keepers[id(tensor)]]):
            _tie(model, name, kept)
    packed = {name.removesuffix(".weight"): tensor for name, tensor in sources.items() if isinstance(tensor, Packed)}
    hooks = FakeQuantHooks(packed, {})
    held: dict[tuple[int, bool], StoredWeight] = {}
    for owner, name in {model.get_submodule(name): name for name in packed}.items():
        if (key := (id(packed[name]), reads_in_out(owner))) not in held:
            held[key] = StoredWeight(packed[name].load(), reads_in_out(owner))
        _install(owner, "weight", held[key], slots[f"{name}.weight"].dtype)
        hook_input(owner, name, hooks)
    return model


def _sources(weights: Weights, slots: dict[str, Tensor]) -> tuple[dict[str, Lazy], list[str]]:
    """Return what fills each of a module's tensors, and why some cannot be filled. Tied names get one object."""
    # A tensor that the module ties needs only one of its names, and an unquantized one goes before the others.
    named = sorted((name for name in slots if name in weights.tensors), key=lambda name: _is_packed(weights, name))
    twins = {id(slots[name]): name for name in reversed(named)}
    sources, faults = {}, []
    for name, slot in slots.items():
        if (twin := twins.get(id(slot))) is None:
            faults.append(f"{name} is not in the checkpoint")
        elif _is_packed(weights, name):
            sources[name] = weights.tensors[name]
        elif name not in weights.tensors or same_bytes(weights.tensors[name], weights.tensors[twin]):
            sources[name] = weights.tensors[twin]
        else:
            faults.append(f"{name} is tied to {twin} in the module, but they differ in the checkpoint")
    return sources, faults


def _is_packed(weights: Weights, name: str) -> bool:
    return isinstance(weights.tensors.get(name), Packed)


def _tie(model: nn.Module, name: str, kept: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(kept, nn.Parameter) and leaf in owner._parameters:
        setattr(owner, leaf, kept)
    else:
        assign(model, name, kept.data if isinstance(kept, nn.Parameter) else kept)


def _install(owner: nn.Module, leaf: str, stored: nn.Module, dtype: torch.dtype) -> None:
    """Compute a parameter from `stored`. What is left of it is empty, and only carries the model's dtype."""
    assign(owner, leaf, torch.empty(0, dtype=dtype))
    parametrize.register_parametrization(owner, leaf, stored, unsafe=True)


def _hold(weights: Weights, matrix: Matrix) -> StoredWeight:
    packed = weights.packed.get(matrix.name)
    return StoredWeight(packed.load() if packed else weights.read(matrix))
