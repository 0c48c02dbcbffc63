"""Lends a transformers or PEFT model to a call as a source, which is then opened by its name like any folder."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from quantize.engine.model import as_saved
from quantize.errors import QuantizeError
from quantize.lending import lend, name_for
from quantize.source import live_adapter, live_sentence
from quantize.source.adapter_files import WEIGHTS
from quantize.source.memory import MemoryFiles

_SHARD = "model.safetensors"
_WORTH_A_NOTE = 0.01  # the share of the model that had to be copied


def is_live_model(module: nn.Module) -> bool:
    """Tell a model that is read as a source from a custom one."""
    return live_sentence.is_sentence_model(module) or as_saved.is_transformers_model(
        live_adapter.base_of(_unwrapped(module))
    )


@contextmanager
def lend_model(module: nn.Module, tokenizer: Any) -> Iterator[str]:
    """Yield the name by which the model is opened. Its configs and tokenizer lie in a temporary folder meanwhile."""
    model = outer = _unwrapped(module)
    if live_sentence.is_sentence_model(outer):
        model, tokenizer = live_sentence.parts(outer, tokenizer)
        model = _unwrapped(model)
    base = live_adapter.base_of(model)
    _check(base, tokenizer)
    title = re.sub(r"[^\w.-]+", "_", Path(base.name_or_path).name) or type(base).__name__
    state = as_saved.own_tensors(base)
    adapter, factors = "", dict[str, Tensor]()
    if live_adapter.has_adapter(model):
        adapter, factors = live_adapter.unmerged(model, as_saved.own_tensors(model))
        state = live_adapter.base_tensors(state)
    tensors = as_saved.saved_tensors(base, state)
    with ExitStack() as stack:

        def new_folder() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quantize-")))

        as_saved.write_configs(base, state, folder := new_folder())
        tokenizer.save_pretrained(folder)
        if outer is not model:
            live_sentence.write_modules(outer, folder)
        files = MemoryFiles.of(name_for(title), folder, _SHARD, tensors, tuple(_notes(base, state, tensors)))
        name = stack.enter_context(lend(files.name, files))
        if factors:
            live_adapter.write_config(model, adapter, name, folder := new_folder())
            files = MemoryFiles.of(name_for(f"{title} with its adapter"), folder, WEIGHTS, factors)
            name = stack.enter_context(lend(files.name, files))
        yield name


def _unwrapped(module: nn.Module) -> Any:
    """Return the model inside the wrappers of torch.compile and of data-parallel training."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(inner) if (inner := module._modules.get("_orig_mod")) is not None else module


def _check(model: Any, tokenizer: Any) -> None:
    if tokenizer is None:
        raise QuantizeError(
            "A transformers model needs tokenizer=: its tokenizer, or for a vision model its processor. "
            "To quantize it as a custom model, give tasks= in its place."
        )
    if not hasattr(tokenizer, "save_pretrained") or not hasattr(tokenizer, "batch_decode"):
        raise QuantizeError(f"tokenizer takes a transformers tokenizer or processor, not {type(tokenizer).__name__}.")
    if getattr(model, "hf_quantizer", None) is not None:
        raise QuantizeError(
            "The model was loaded quantized, so its weights in memory are not plain. Give its folder or hub id. "
            "After QLoRA, save the adapter and give that folder: it is merged into the unquantized base."
        )


def _notes(model: Any, state: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> Iterator[str]:
    if (stock := as_saved.stock_class(model)) is not type(model):
        yield f"The model is calibrated, scored and saved as a {stock.__name__}, without its own class's code."
    own = {tensor.untyped_storage().data_ptr() for tensor in state.values()}
    copied = sum(tensor.nbytes for tensor in saved.values() if tensor.untyped_storage().data_ptr() not in own)
    if copied > _WORTH_A_NOTE * sum(tensor.nbytes for tensor in saved.values()):
        yield f"transformers joins or permutes {copied / 1e9:,.2f} GB of this model to save it, and so copied them."
