"""gpt-oss's own format, `quant_method: mxfp4`, whose experts are stacks in MXFP4. It is read, and never written."""

from collections.abc import Sequence

from calibrators.formats import SCHEMES
from quantize.formats.base import Checkpoint, Format
from quantize.formats.description import Description, Storage, quant_method
from quantize.formats.reading import packed_in, read_modules, with_stacks_split
from quantize.jsonfile import Json
from quantize.source.files import Files

_SCHEME = SCHEMES["mxfp4"]


class Mxfp4Format(Format):
    name = "mxfp4"
    has_shared_layouts = True

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        return quant_method(config) == cls.name

    def read(self, files: Files, config: Json) -> Checkpoint:
        checkpoint = read_modules(self, files, config, ["weight_scale"], lambda _, module: packed_in(_SCHEME, module))
        return with_stacks_split(checkpoint, lambda stack: _SCHEME)

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        return Description(files.name, "", None, {}, default=Storage.of(_SCHEME))
