"""The base class of all records and of their parts."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from quantize.jsonfile import Json

# Of every JSON file that a run writes. Raise it, and add a step to `upgrade`, when a key that readers need is added
# or changes its meaning. A key that has a default can be added without that.
FORMAT_VERSION = 2


class Section(BaseModel):
    """A section declares the keys that the code reads, and keeps all others. A key at its default is not written."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow")

    def as_json(self) -> Json:
        return self.model_dump(exclude_defaults=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
