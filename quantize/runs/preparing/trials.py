"""Tries recipes on one model and one machine for `advise`. Only those that may fit are planned."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from quantize.config.recipe import Recipe
from quantize.config.settings import Settings
from quantize.engine.cost.operations import Kind, count_operations
from quantize.engine.cost.timing import estimate_seconds
from quantize.errors import QuantizeError
from quantize.formats.registry import get_export
from quantize.jsonfile import Json
from quantize.planning.advice import Census, Sketch, Standing, changed
from quantize.planning.ladder import for_hardware
from quantize.runs.preparing.preparation import Job, prepare_for
from quantize.serving.deployment import Deployment, usable_bytes
from quantize.serving.kv_cache import Cache
from quantize.source.weights import Weights

TOO_LARGE = "too large"


@dataclass(frozen=True)
class Candidate:
    """A shipped recipe, and the keys that are changed in it."""

    name: str
    shipped: Recipe
    rank: float
    changes: Json = field(default_factory=dict)

    def changing(self, changes: Json) -> "Candidate":
        return replace(self, changes=self.changes | changes)

    @cached_property
    def recipe(self) -> Recipe:
        return changed(self.shipped, self.changes)

    @property
    def key(self) -> tuple[str, ...]:
        return self.name, *self.overrides

    @property
    def overrides(self) -> tuple[str, ...]:
        return tuple(f"recipe.{key}={value}" for key, value in self.changes.items())


@dataclass(frozen=True)
class Option:
    """A candidate that the hardware serves, whether or not it fits."""

    candidate: Candidate
    job: Job
    deployment: Deployment
    standing: Standing

    def served(self, **keys: object) -> "Option":
        """Return the same checkpoint with another `hardware` or `context`."""
        job = replace(self.job, settings=self.job.settings.model_copy(update=keys))
        assert job.deployment
        return replace(self, job=job, deployment=job.deployment)


class Trials:
    def __init__(self, settings: Settings, source: Weights, without_data: bool) -> None:
        assert settings.served_on
        self._settings, self._source, self._hardware = settings, source, settings.served_on
        self._without_data, self._census = without_data, Census(source)
        self._timed_fits: dict[type, Kind] = {}
        self._sketches: dict[tuple[str, ...], Sketch] = {}
        self._jobs: dict[tuple[str, ...], Job | str] = {}
        self._cache_bytes = cache(
            lambda kv, context: Cache(source, kv, 1, self._hardware.family).sequence_bytes(context)
        )

    def sketch(self, candidate: Candidate) -> Sketch:
        if candidate.key not in self._sketches:
            settings, _ = for_hardware(self._settings_of(candidate))
            export = get_export(settings.export_name, settings.export)
            self._sketches[candidate.key] = self._census.sketch(settings.recipe, export, self._hardware)
        return self._sketches[candidate.key]

    def standing(self, candidate: Candidate, context: int, weight_bytes: float | None = None) -> Standing:
        """Return the candidate's standing. Without `weight_bytes` it is the best that a plan could show."""
        recipe, sketch = candidate.recipe, self.sketch(candidate)
        nbytes = (weight_bytes or recipe.size or sketch.least_bytes) + self._cache_bytes(recipe.kv_format, context)
        return Standing(sketch.pace, candidate.rank, nbytes, sketch.needs_data, recipe.has_budget)

    def fitted(self, candidate: Candidate, context: int) -> Option | str:
        """Return the option if it is served and fits, and otherwise the reason."""
        if self.standing(candidate, context).nbytes > usable_bytes(self._hardware):
            return TOO_LARGE
        option = self.planned(candidate, context)
        return option if isinstance(option, str) or option.deployment.fits else TOO_LARGE

    def planned(self, candidate: Candidate, context: int) -> Option | str:
        """Return the option if it is served, and otherwise the reason."""
        if candidate.key not in self._jobs:
            self._jobs[candidate.key] = self._plan(candidate)
        if isinstance(job := self._jobs[candidate.key], str):
            return job
        assert job.deployment
        option = Option(candidate, job, job.deployment, self.standing(candidate, context, job.deployment.weight_bytes))
        return option if option.deployment.context == context else option.served(context=context)

    def seconds(self, job: Job) -> float:
        """Estimate a run's time. Timing a fit takes a moment, so one scheme stands for all with the same calibrator."""
        counts = defaultdict[Kind, float](float)
        for stage in count_operations(job.plan, job.as_supplied, job.activation_limit).values():
            for kind, amount in stage.items():
                is_fit = kind.calibrator and kind.calibrator.needs_data
                counts[self._timed_fits.setdefault(type(kind.calibrator), kind) if is_fit else kind] += amount
        return estimate_seconds({"run": counts}, job.compute)["run"]

    def _plan(self, candidate: Candidate) -> Job | str:
        try:
            job = prepare_for(self._settings_of(candidate), self._source)
        except QuantizeError as error:
            return str(error).partition("\n")[0]
        assert job.deployment
        if job.deployment.support in ("no", "unknown", "emulated"):
            return job.deployment.refusal or f"its kernels are {job.deployment.support}"
        if self._without_data and job.plan.needs_data:
            return "it needs data, and the model cannot be run"
        return job

    def _settings_of(self, candidate: Candidate) -> Settings:
        return self._settings.model_copy(update={"recipe": candidate.recipe})
