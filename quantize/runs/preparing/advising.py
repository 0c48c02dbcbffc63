"""`quantize advise`: plans the shipped recipes for one model and one machine, and keeps the few worth running."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from quantize.config.files import load_recipe
from quantize.config.locations import RECIPES, shipped
from quantize.config.settings import Settings
from quantize.errors import QuantizeError
from quantize.formats.registry import EXPORTS
from quantize.formats.sources import open_source
from quantize.jsonfile import Json
from quantize.planning import advice
from quantize.planning.advice import Option
from quantize.runs.preparing.preflight import require_decoder
from quantize.runs.preparing.preparation import Job, prepare_for
from quantize.serving.deployment import context_of, tokens_in_flight, usable_bytes
from quantize.serving.kv_cache import Cache
from quantize.source.weights import Weights

_MOST_OPTIONS = 6
_SEQUENCES = 4  # of the whole context, that a budget leaves memory for


def advise(settings: Settings, arguments: Sequence[str]) -> Json:
    """`arguments` are the words that gave `settings`. The command that comes with each recipe repeats them."""
    if not settings.model or not (hardware := settings.served_on):
        raise QuantizeError("Name the model and the machine: quantize advise model=ID_OR_DIR hardware=h100:2")
    source = open_source(settings.model, settings.revision, settings.base_model)
    require_decoder(source)
    context, usable = context_of(settings, source), usable_bytes(hardware)
    adviser = _Adviser(settings, source)
    options = advice.worth_offering(adviser.options(), _MOST_OPTIONS)
    tp = options[0].deployment.tp if options else 1
    cache = Cache(source, "none", tp, hardware.family)
    sequence_bytes = cache.sequence_bytes(context)
    for_sequences = usable - (cache.prompt_bytes(context, tokens_in_flight(hardware, tp)) if hardware.is_gpu else 0)
    for_weights = for_sequences - _SEQUENCES * sequence_bytes
    # A budget is of use where only the small recipes fit, and leave memory unused.
    if options and options[0].plan.bits_per_weight < 7 and for_weights > 1.1 * options[0].deployment.weight_bytes:
        of_export = f"{options[0].plan.export}_auto"
        for budget in adviser.within(for_weights, of_export if of_export in shipped(RECIPES) else "auto"):
            # It has more bits than the others, but rounding activations costs more than those gain.
            place = next((at for at, option in enumerate(options) if option.speed >= budget.speed), len(options))
            options.insert(place, budget)
    return {
        "model": source.files.name,
        "hardware": {"name": hardware.name, "count": hardware.count, "memory_bytes": hardware.memory},
        "usable_bytes": usable,
        "context": context,
        "source_bytes": (whole := 2 * sum(advice.weights_by_role(source).values())),
        "source_fits": whole + sequence_bytes <= for_sequences,
        "order": "By the KL that our benchmarks measured on small models, and not on this one.",
        "recipes": [_row(option, adviser.jobs[option.name], arguments) for option in options],
        "passed_over": adviser.passed_over,
    }


class _Adviser:
    def __init__(self, settings: Settings, source: Weights) -> None:
        self._settings, self._source = settings, source
        self.jobs: dict[str, Job] = {}
        self.passed_over: dict[str, str] = {}  # by recipe: why

    def options(self) -> Iterator[Option]:
        hardware, counts = self._settings.served_on, advice.weights_by_role(self._source)
        assert hardware
        for name in advice.measured():
            recipe = load_recipe(name)
            if recipe.has_budget or recipe.serve == () or not EXPORTS[recipe.export].is_meant_for(hardware):
                continue
            if advice.least_bytes(recipe, counts) > usable_bytes(hardware):
                self.passed_over[name] = "too large"
            else:
                yield from self._planned(name, self._settings.model_copy(update={"recipe": recipe}))

    def within(self, size: int, name: str) -> Iterator[Option]:
        rounded = int(size // 10**8 * 10**8)
        recipe = load_recipe(name).model_copy(update={"size": rounded, "calibrator": ("gptq",)})
        for option in self._planned(name, self._settings.model_copy(update={"recipe": recipe})):
            deployment = replace(option.deployment, weight_bytes=rounded)
            yield replace(
                option, deployment=deployment, overrides=(f"recipe.size={rounded / 1e9:g}GB", "recipe.calibrator=gptq")
            )

    def _planned(self, name: str, settings: Settings) -> Iterator[Option]:
        try:
            job = self.jobs[name] = prepare_for(settings, self._source)
        except QuantizeError as error:
            self.passed_over[name] = str(error).partition("\n")[0]
            return
        assert job.deployment
        if job.deployment.support in ("no", "unknown", "emulated"):
            self.passed_over[name] = job.deployment.refusal or f"its kernels are {job.deployment.support}"
        elif not job.deployment.fits:
            self.passed_over[name] = "too large"
        else:
            yield Option(name, job.plan, job.deployment)


def _row(option: Option, job: Job, arguments: Sequence[str]) -> Json:
    measured = {} if option.overrides else advice.measured()[option.name]
    doubts = [why for engine in option.plan.serve for why in option.plan.verdicts[engine].reasons]
    return {
        "recipe": option.name,
        "description": option.plan.recipe.description,
        "kl": measured.get("kl"),
        "kl_measured_on": measured.get("model"),
        "needs_data": option.plan.needs_data,
        "seconds": sum(job.estimate_seconds().values()),
        "doubts": doubts,
        "fit": option.deployment.as_json(),
        "command": shlex.join(["quantize", f"recipe={option.name}", *option.overrides, *arguments]),
    }
