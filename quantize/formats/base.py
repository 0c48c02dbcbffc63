"""What every checkpoint format provides: it recognises, describes and reads its checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from calibrators.formats import Scheme
from quantize.errors import QuantizeError
from quantize.formats.description import Description, Storage, describe_safetensors
from quantize.formats.layouts.decoding import decoded_source
from quantize.formats.unpacking import unpacked
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.weights import Weights
from quantize.tokens import ModelTokens

Step = Callable[[Sequence[int]], Tensor]  # takes the tokens that follow those given so far, and gives the next logits


@dataclass(frozen=True)
class Checkpoint:
    """A quantized checkpoint, read back. A module named in `problems` may be missing from `weights`."""

    format: "Format"
    weights: Weights
    problems: tuple[str, ...] = ()
    # For each tensor of `weights` that is not stored under its own name: the stored tensors that it is read from.
    parts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def as_source(self) -> Weights:
        """Return its weights as plain ones that are decoded as they are read, or refuse it if it has problems."""
        if self.problems:
            heading = f"{self.weights.files.name} cannot be read as {self.format.name}:"
            raise QuantizeError("\n".join([heading, *self.problems]))
        return unpacked(self.weights, self.parts)


@dataclass(frozen=True)
class EmbeddedTokenizer:
    """A tokenizer that lies in a checkpoint's weight file."""

    kind: str
    names: Mapping[int, str]  # the text of each token, by id
    tokens: ModelTokens | None  # None if only the format's own engine can run it


class Native(ABC):
    """A format's own loader, where it is installed, opened on one checkpoint."""

    name: str  # with its version and device
    checks: str  # what `reload` does
    is_slow: bool

    @abstractmethod
    def reload(self) -> Iterable[str]:
        """Load the checkpoint strictly, compare it with what our reader gives, and say what is wrong."""

    @abstractmethod
    def converse(self) -> Step:
        """Start a new sequence of tokens."""


class Format(ABC):
    """A kind of checkpoint. `recognises` and `read` are enough for `model=`, `verify`, `compare`, `load` and `inspect`.

    A format that is also written is an `Export`.
    """

    name: ClassVar[str]
    default_serve: ClassVar[tuple[str, ...]] = ()  # the engines whose rules it is held to, unless a recipe says
    has_shared_layouts: ClassVar[bool] = False  # its tensors alone tell its weights: see `formats.layouts`
    native_package: ClassVar[str] = ""  # what `native` needs

    @classmethod
    @abstractmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        """Tell whether the files are in this format. `config` is config.json's content, or empty."""

    @abstractmethod
    def read(self, files: Files, config: Json) -> Checkpoint:
        """Open a checkpoint as the weights of a transformers model. No weight is read until it is used."""

    def read_source(self, files: Files, config: Json) -> Weights:
        """Open a checkpoint as the source of a run, whose weights are decoded as they are read."""
        if self.has_shared_layouts:  # a source need not have activations or a cache that we can score
            return decoded_source(files, config)
        return self.read(files, config).as_source()

    def describe(self, files: Files, config: Json) -> Description:
        """Describe a checkpoint from its configs and headers alone, for `inspect` and `reproduce`."""
        return describe_safetensors(files, config, self.name, self.declared)

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        """Say how the config stores the `quantized` modules. A format whose `read` needs weights overrides this."""
        modules = self.read(files, config).weights.packed
        return Description(files.name, "", None, {name: Storage.of(module.scheme) for name, module in modules.items()})

    def audit(self, checkpoint: Checkpoint) -> Iterable[str]:
        """Name the mistakes that leave a checkpoint readable, but that an engine would reject or misread."""
        return ()

    def embedded_tokenizer(self, files: Files) -> EmbeddedTokenizer | None:
        """Return the tokenizer that is served, if the format does not keep it in files of its own."""
        return None

    @classmethod
    def native(cls, weights: Weights) -> Native | None:
        """Open the checkpoint in the format's own loader, if it has one and that is installed."""
        return None

    def stored_module(self, weights: Weights, name: str) -> str:
        """Return the name in the files of the module that holds a matrix. Experts may share one."""
        return name

    def mode(self, scheme: Scheme) -> str:
        """Return the format's word for a scheme, for validation.json."""
        return scheme.name

    def declared_mode(self, weights: Weights) -> tuple[str, int, int] | None:
        """Return the mode, bits and group size of the whole checkpoint, if its config gives them."""
        return None
