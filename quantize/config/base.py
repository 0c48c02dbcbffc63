"""The base class of every settings schema."""

from pydantic import BaseModel, ConfigDict


class Schema(BaseModel):
    """Immutable, and intolerant of unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")
