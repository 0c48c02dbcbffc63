"""Takes a model of sentence-transformers apart, into its transformers model and the small files that go with it."""

import copy
from pathlib import Path
from typing import Any

from quantize.errors import QuantizeError


def is_sentence_model(model: object) -> bool:
    return any(kind.__name__ in ("SentenceTransformer", "CrossEncoder") for kind in type(model).__mro__)


def parts(model: Any, tokenizer: Any) -> tuple[Any, Any]:
    """Return the transformers model inside, and its tokenizer or processor."""
    first = next(model.children())
    if not (hasattr(first, "auto_model") and hasattr(first, "processor")):
        raise QuantizeError(f"This {type(model).__name__} cannot be read from memory. Save it, and give its folder.")
    if tokenizer is not None:
        raise QuantizeError(f"A {type(model).__name__} has its own tokenizer. Leave tokenizer out.")
    return first.auto_model, first.processor


def write_modules(model: Any, folder: Path) -> None:
    """Write modules.json and what it names, by saving a shallow copy whose first module writes only its settings."""
    name, first = next(model.named_children())
    whole, light = copy.copy(model), copy.copy(first)
    light.save = lambda path, **options: first.save_config(path)
    whole._modules = {**model._modules, name: light}
    whole.save(str(folder), create_model_card=False)
