"""What the formats that are only read have in common."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, NoReturn

from torch import Tensor

from calibrators import Quantized
from quantize.errors import QuantizeError, brief
from quantize.formats.base import Export
from quantize.jsonfile import Json, read_json
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix


class Reader(Export):
    """`name` is its `quant_method`."""

    own_file: ClassVar[str]  # where the tool kept its settings before config.json had them

    @classmethod
    def declared(cls, files: Files, content: Json) -> Json | None:
        """The format's settings, if the checkpoint is in it."""
        if not (section := content.get("quantization_config")) and cls.own_file in files.sizes:
            section = {"quant_method": cls.name} | read_json(files.path(cls.own_file))
        return section if isinstance(section, dict) and str(section.get("quant_method")).lower() == cls.name else None

    @classmethod
    def recognises(cls, files: Files, content: Json) -> bool:
        return cls.declared(files, content) is not None

    def unread(self, files: Files, what: object) -> QuantizeError:
        return QuantizeError(
            f"{files.name} is a {self.name} checkpoint with {brief(str(what))}, which is not read. "
            "Give a release in the tool's default layout."
        )

    @property
    def schemes(self) -> tuple[str, ...]:
        return ()

    def problems(self, draft: Draft) -> Iterable[str]:
        self._refuse()

    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        self._refuse()

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise QuantizeError(f"The {self.name} format is read, but not written. Use export=compressed_tensors.")
