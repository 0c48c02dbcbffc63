"""What a trait can add to the keys, settings and tensors of the plainest decoder."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from quantize.families.family import LlamaCpp
from quantize.formats.gguf.layers import Layer, Shapes
from quantize.jsonfile import Json

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class Contents:
    """A file's tensors, as far as they decide the model's settings."""

    shapes: Shapes = field(default_factory=dict)
    rotary: Mapping[str, Tensor] = field(default_factory=dict)  # the values of those that hold rotary factors


@dataclass(frozen=True)
class Trait:
    """Each method does nothing, until a trait needs it to.

    `config` is transformers' object with the decoder's settings. `keys` go by their names without the architecture's
    prefix, hold llama.cpp's defaults, and do not count an MTP layer.
    """

    graph: LlamaCpp

    # From transformers to llama.cpp

    def write(self, config: Any, keys: Json) -> Json:
        """Return keys to add to those written so far, or to replace them. None leaves one out."""
        return {}

    def write_outer(self, whole_config: Json) -> Json:
        """Return the keys that come from config.json outside the decoder's part."""
        return {}

    def rotary_tensors(self, config: Any) -> dict[str, Tensor]:
        return {}

    def unhonoured(self, config: Any) -> Iterable[str]:
        """Say what llama.cpp would compute otherwise, where a comparison with the settings read back would not."""
        return ()

    def compared(self, config: Any) -> Json:
        """Return values that must be the same when read back, under names that a message can show."""
        return {}

    def warnings(self, config: Any) -> Iterable[str]:
        """Say where llama.cpp differs from transformers in every file of the family."""
        return ()

    # What llama.cpp loads

    def settle(self, keys: Json) -> Json:
        """Return the values that llama.cpp takes in place of the file's, or of missing ones."""
        return {}

    def faults(self, keys: Json, given: Json) -> Iterable[str]:
        """Say why llama.cpp would stop at these keys. The file has only those that are `given`."""
        return ()

    def ends(self, keys: Json, required: Shapes, optional: Shapes, found: Shapes) -> None:
        """Change the tensors that are expected outside the layers. The file has those that are `found`."""

    def layer_keys(self, keys: Json, index: int) -> Json:
        """Return the keys that have other values in this layer."""
        return {}

    def layer(self, layer: Layer) -> None:
        """Change the tensors that are expected in a layer."""

    # From llama.cpp to transformers

    def rotation(self, keys: Json, contents: Contents) -> Json | None:
        """Return `rope_parameters`, if they are not read as in other families."""
        return None

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        """Return settings to add to the `config` read so far. Raise ValueError if transformers has none that fit."""
        return {}


def fixed_epsilon_faults(config: Any, norms: str) -> Iterator[str]:
    """transformers gives some norms an epsilon of 1e-6, and llama.cpp that of the others. Up to 1e-5 that is lost."""
    if config.rms_norm_eps > 1e-5:
        yield f"it gives {norms} an rms_norm_eps of {config.rms_norm_eps}, and the model has 1e-06 there"


def every(interval: int, layers: int, otherwise: str) -> list[str]:
    """Return the layers' types, if one in `interval` has full attention. With 0, none has."""
    return [FULL if interval and (layer + 1) % interval == 0 else otherwise for layer in range(layers)]


def by_layer(keys: Json, key: str) -> list[Any]:
    """Return a key's value in each layer, whether the file gives one or a list."""
    return keys[key] if isinstance(keys[key], list) else [keys[key]] * keys["block_count"]


def only(values: Iterable[Any], key: str) -> Any:
    """Return the one value that these layers share, or raise ValueError. Without layers that is None."""
    if len(distinct := set(values)) > 1:
        raise ValueError(f"it gives {key} layer by layer")
    return next(iter(distinct), None)


def leading(kinds: list[str], kind: str) -> int:
    """Count the layers of this kind before the first of another."""
    return next((index for index, found in enumerate(kinds) if found != kind), len(kinds))
