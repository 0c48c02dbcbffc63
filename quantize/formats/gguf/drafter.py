"""An MTP layer in a file of its own, which llama.cpp loads as a draft model. DeepSeek V4 needs that.

Its layer has weights of its own that mix the residual streams before the head, and llama.cpp looks for them under the
decoder's names. Everywhere else here they have names within the layer, as if the two files were one.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from quantize.errors import QuantizeError
from quantize.formats.gguf.container import drafter_beside, models_in
from quantize.formats.gguf.families import EMBEDDINGS, GRAPHS, HEAD, GgufFamily
from quantize.formats.gguf.header import GgufTensor, Header, read_gguf
from quantize.formats.gguf.keys import MTP_LAYERS
from quantize.source.files import Files, is_drafter
from quantize.source.tensors import Lazy
from quantize.source.weights import Weights

FILE = drafter_beside("model.gguf")
DRAFTING = "--spec-type draft-mtp"  # makes llama-server draft with an MTP layer
OPTION = f"{DRAFTING} -md"  # goes before the file's path
COPIED = (EMBEDDINGS, "output_norm.weight", HEAD)  # both files must have these
_MIXER, _MIXER_IN_LAYER = "output_hc_", "nextn.hc_head_"


def apart(family: GgufFamily, tensors: Mapping[str, Lazy]) -> tuple[dict[str, Lazy], dict[str, Lazy]]:
    """Divide tensors between the model's file and the drafter's, which gets none unless the family needs one."""
    if not family.has_drafter:
        return dict(tensors), {}
    block = f"blk.{family.layers}."
    drafter = {name: tensor for name, tensor in tensors.items() if name in COPIED or name.startswith(block)}
    model = {name: tensor for name, tensor in tensors.items() if not name.startswith(block)}
    return model, {name.replace(block + _MIXER_IN_LAYER, _MIXER): tensor for name, tensor in drafter.items()}


@dataclass(frozen=True)
class Drafter:
    """A drafter's file, and the model that it lies beside."""

    file: str
    header: Header
    model: Header

    @classmethod
    def read(cls, files: Files, file: str, model: Header) -> "Drafter":
        drafter = cls(file, read_gguf(files, file), model)
        if drafter.header.metadata.get(drafter._key("block_count")) != drafter._layer + 1:
            raise QuantizeError(f"{file} is no MTP layer of this model: its keys do not count one layer more")
        return drafter

    @property
    def joined(self) -> Header:
        """The model's header, as if its file held the layer."""
        counts = {self._key("block_count"): self._layer + 1, self._key(MTP_LAYERS): 1}
        return replace(
            self.model,
            metadata=self.model.metadata | counts,
            types=self.model.types | dict.fromkeys(counts, "UINT32"),
            tensors=self.model.tensors | dict(self._own_tensors()),
        )

    @property
    def completed(self) -> Header:
        """Its own header with the decoder's layers, which llama.cpp lets it go without, to check it as a model."""
        layers = {name: tensor for name, tensor in self.model.tensors.items() if name.startswith("blk.")}
        return replace(self.header, tensors=layers | self.header.tensors | dict(self._own_tensors()))

    @property
    def copies(self) -> dict[str, GgufTensor]:
        """The tensors that `joined` leaves out, under names that no other has."""
        return {f"{self.file}:{name}": self.header.tensors[name] for name in COPIED if name in self.header.tensors}

    def _own_tensors(self) -> Iterator[tuple[str, GgufTensor]]:
        block = f"blk.{self._layer}."
        for name, tensor in self.header.tensors.items():
            if name.startswith((block, _MIXER)):
                yield name.replace(_MIXER, block + _MIXER_IN_LAYER), tensor

    @property
    def _layer(self) -> int:
        return int(self.model.metadata[self._key("block_count")])

    def _key(self, name: str) -> str:
        return f"{self.model.metadata['general.architecture']}.{name}"


def drafter_files(files: Files, model: Header) -> list[str]:
    """Name the drafters beside a model whose MTP layer is written as one. Those of other families are not read."""
    graph = GRAPHS.get(architecture := str(model.metadata.get("general.architecture")))
    is_counted = isinstance(model.metadata.get(f"{architecture}.block_count"), int)
    if not (is_counted and graph and graph.mtp and graph.mtp.is_apart):
        return []
    own = {file for parts in models_in(files).values() for file in parts}
    return sorted(file for file in files.sizes if is_drafter(file) and file not in own)


def noting_unread(source: Weights, files: Files) -> Weights:
    """Say of a GGUF model that is a run's source which drafters among its `files` are not read with it."""
    unread = sorted(file for file in files.sizes if is_drafter(file) and file not in source.shards)
    notes = (f"{file} is not read as this model's MTP layer, so the run leaves it out." for file in unread)
    return replace(source, notes=(*source.notes, *notes))


def drafter_of(files: Files, model: Header) -> Drafter | None:
    for file in drafter_files(files, model):
        with suppress(QuantizeError):  # the model works without it, and an audit names the cause
            return Drafter.read(files, file, model)
    return None
