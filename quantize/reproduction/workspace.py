"""A reproduction's folder: the recipe, the report, and the run in a folder of its own."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from quantize.config.files import literal
from quantize.config.recipe import Recipe
from quantize.config.settings import Settings
from quantize.config.text import user_path
from quantize.errors import QuantizeError
from quantize.jsonfile import Json, digest, read_json, write_json
from quantize.records.section import FORMAT_VERSION
from quantize.runs.preparing.preparation import Job
from quantize.source.identity import outline

RECIPE = "recipe.yaml"
REPORT = "reproduction.json"
RUN = "run"


class Workspace:
    def __init__(self, origin: str, job: Job) -> None:
        """Check the folder and save the recipe there. `self.settings` are those of the run."""
        settings, source = job.settings, job.plan.source.files
        model = [[place.name for place in source.origins], outline(job.plan.source)]
        key = digest([origin, model, settings.model_dump(mode="json", exclude={"overwrite", "eval"})])
        name = re.sub(r"[^\w.-]+", "_", f"reproduce-{Path(source.name).name}-{key[:8]}")
        self.origin, self.path = origin, user_path(settings.out or Path("outputs") / name)
        self.settings: Settings = settings.model_copy(update={"out": str(self.path / RUN)})
        self._recipe = _as_yaml(settings.recipe.model_copy(update={"export": job.plan.export}))
        self._check(origin, *(place.name for place in source.origins))
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / RECIPE).write_text(self._recipe, "utf-8")

    def finish(self, findings: Json) -> Json:
        recipe = {"path": str(self.path / RECIPE), "text": self._recipe}
        report = {"format_version": FORMAT_VERSION, "origin": self.origin, "recipe": recipe} | findings
        write_json(self.path / REPORT, report)
        return report

    def _check(self, *inputs: str) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise QuantizeError(f"out={self.path} is a file. Give a folder.")
        for other in (Path(name).resolve() for name in inputs if Path(name).exists()):
            if self.path.resolve().is_relative_to(other) or other.is_relative_to((self.path / RUN).resolve()):
                raise QuantizeError(f"out={self.path} and {other} overlap. Choose an out elsewhere.")
        saved, report = self.path / RECIPE, self.path / REPORT
        earlier = _earlier_recipe(report)
        is_same = not saved.exists() or saved.read_bytes() == self._recipe.encode()
        is_origin = Path(self.origin).resolve() in (saved.resolve(), report.resolve())
        for path, is_ours in (
            (saved, is_same or (earlier is not None and saved.read_bytes() == earlier.encode())),
            (report, not report.exists() or earlier is not None),
        ):
            if path.is_symlink() or not is_ours or (is_origin and path.exists()):
                raise QuantizeError(f"{path} is not as a reproduction wrote it, and would be lost. Choose another out.")
        if not is_same and not self.settings.overwrite:
            raise QuantizeError(f"{saved} holds another recipe. Choose another out, or set overwrite=true.")


def _earlier_recipe(report: Path) -> str | None:
    """Return the recipe that an earlier reproduction saved beside this report, or None if it is no such report."""
    with suppress(QuantizeError, KeyError, TypeError):
        return str(read_json(report)["recipe"]["text"])
    return None


def _as_yaml(recipe: Recipe) -> str:
    """Return the recipe with one rule to a line."""

    def dumped(content: Json, flow: bool | None) -> str:
        return yaml.safe_dump(_escaped(content), default_flow_style=flow, sort_keys=False, width=10**6)

    content = recipe.model_dump(mode="json", exclude_defaults=True)
    rules = content.pop("rules")
    head = {"description": recipe.description, "export": recipe.export, "calibrator": list(recipe.calibrator)} | content
    lines = (f"  {dumped({name: rule}, True).strip()[1:-1]}\n" for name, rule in rules.items())
    return f"{dumped(head, None)}rules:\n{''.join(lines)}"


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return literal(value) if isinstance(value, str) else value
