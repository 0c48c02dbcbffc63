"""`quantize advise`: finds the few shipped recipes that are worth running for one model and one machine."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from quantize.config.files import load_recipe
from quantize.config.hardware import MOST_DEVICES, Hardware
from quantize.config.settings import ADVICE_KEYS, AdviceSettings
from quantize.engine.model.architecture import why_it_cannot_run
from quantize.errors import QuantizeError
from quantize.formats.registry import EXPORTS
from quantize.formats.sources import open_source
from quantize.jsonfile import Json
from quantize.planning import advice
from quantize.planning.advice import Standing
from quantize.planning.budget import least_size
from quantize.runs.preparing.preflight import require_decoder, unscored
from quantize.runs.preparing.trials import TOO_LARGE, Candidate, Option, Trials
from quantize.serving.backends import model_gaps
from quantize.serving.deployment import context_of, tokens_in_flight, usable_bytes
from quantize.serving.kernels import ENGINE_EXPORTS
from quantize.serving.kv_cache import Cache
from quantize.source.matrices import family, model_family
from quantize.source.weights import Weights

_MOST_OPTIONS, _MOST_OF_EACH = 6, 4  # where one program serves the model, and where two do
_SEQUENCES = 4  # of the whole context, that a budget leaves memory for where there is some to spare
_SHORTER_CONTEXTS = (16_384, 8_192, 4_096)
_OTHER_CALIBRATORS = ("_gptq", "_awq")  # such a recipe has the format of a plain one, and no less KL
_VLLM = "vLLM"
_PROGRAMS = dict.fromkeys(ENGINE_EXPORTS, _VLLM) | {"gguf": "llama.cpp", "mlx": "mlx-lm"}
_ORDERS = {
    "speed": "Fastest kind of format first, and then least KL. Speed is not timed, and the KL is what",
    "quality": "Least KL first. The KL is what",
}


def advise(settings: AdviceSettings) -> Json:
    """Return what `advise --json` prints. Its `recipes` are plain rows, best first."""
    if not settings.model or not (hardware := settings.served_on):
        raise QuantizeError("Name the model and the machine: quantize advise model=ID_OR_DIR hardware=h100:2")
    source = open_source(settings.model, settings.revision, settings.base_model)
    require_decoder(source)
    adviser = _Adviser(settings, source, hardware)
    options = adviser.options()
    context = options[0].deployment.context if options else adviser.context
    shortfall = None if options else adviser.shortfall()
    offered = {option.candidate.name for option in options}
    whole, tower = _bytes_in_16_bits(source)
    cache = Cache(source, "none", options[0].deployment.tp if options else 1, hardware.family)
    in_flight = cache.prompt_bytes(context, tokens_in_flight(hardware, cache.tp)) if hardware.is_gpu else 0
    return {
        "model": source.files.name,
        "hardware": {"name": hardware.name, "count": hardware.count, "memory_bytes": hardware.memory},
        "goal": adviser.goal,
        "usable_bytes": usable_bytes(hardware),
        "context": context,
        "context_wanted": adviser.context,
        "source_bytes": whole,
        "vision_bytes": tower,
        "source_fits": whole + cache.sequence_bytes(context) + in_flight <= usable_bytes(hardware),
        "order": f"{_ORDERS[adviser.goal]} our benchmarks measured on small models, and not on this one.",
        "recipes": [adviser.row(option) for option in options],
        "cannot_run": adviser.cannot_run,
        "unsupported": adviser.unsupported,
        "shortfall": shortfall,
        "passed_over": {name: why for name, why in adviser.passed_over.items() if name not in offered},
    }


class _Adviser:
    """Searches the recipes of each program that serves checkpoints on this hardware."""

    def __init__(self, settings: AdviceSettings, source: Weights, hardware: Hardware) -> None:
        self.goal = settings.goal or ("quality" if hardware.is_personal else "speed")
        self.context = context_of(settings, source)
        self.cannot_run = why_it_cannot_run(source.config, settings.trust_remote_code)
        self.passed_over: dict[str, str] = {}  # by recipe: why
        self.unsupported: dict[str, str] = {}  # by program: why it serves no recipe, whatever the memory
        self._settings, self._source, self._hardware = settings, source, hardware
        self._trials = Trials(unscored(settings) if self.cannot_run else settings, source, bool(self.cannot_run))
        self._plain: dict[str, list[Candidate]] = defaultdict(list)  # by program, best first
        self._budgets: dict[str, Candidate] = {}
        for candidate in sorted(
            self._candidates(), key=lambda one: self._trials.standing(one, self.context).order(self.goal)
        ):
            program = _PROGRAMS[candidate.shipped.export]
            if program == _VLLM and (why := self._why_vllm_lacks_it()):
                self.unsupported[program] = self.passed_over[candidate.name] = why
            elif candidate.shipped.has_budget:
                self._budgets[program] = candidate
            else:
                self._plain[program].append(candidate)

    def options(self) -> list[Option]:
        """Return the options that fit. A context that the user did not ask for is shortened if it has to be."""
        shorter = () if self._settings.context else (size for size in _SHORTER_CONTEXTS if size < self.context)
        for context in (self.context, *shorter):
            found = [option for program in self._plain for option in self._of_program(program, context)]
            if found:
                return sorted(found, key=lambda option: option.standing.order(self.goal))
        return []

    def shortfall(self) -> Json | None:
        """Say what the smallest option lacks and which machine would hold it, or return None if none is served."""
        served = filter(None, map(self._smallest, self._plain))
        if not (smallest := min(served, key=_missing_bytes, default=None)):
            return None
        return {
            "recipe": smallest.candidate.name,
            "overrides": list(smallest.candidate.overrides),
            "needed_bytes": usable_bytes(self._hardware) + _missing_bytes(smallest),
            "missing_bytes": _missing_bytes(smallest),
            "would_fit": self._machine_for(smallest),
        }

    def row(self, option: Option) -> Json:
        candidate, plan, context = option.candidate, option.job.plan, option.deployment.context
        measured = {} if candidate.changes else advice.measured()[candidate.name]
        given = self._settings.model_dump(include={*ADVICE_KEYS} - {"goal"}, exclude_defaults=True)
        given |= {"context": context} if context != self.context else {}
        given |= {"eval": "none"} if self.cannot_run else {}
        keys = (f"{key}={'true' if value is True else value}" for key, value in given.items())
        tower = (matrix.tensor for matrix in plan.source.matrices.values() if matrix.part == "vision")
        return {
            "recipe": candidate.name,
            "overrides": list(candidate.overrides),
            "description": plan.recipe.description,
            "served_by": _PROGRAMS[plan.export],
            "products": option.standing.pace.products,
            "kl": measured.get("kl"),
            "kl_measured_on": None if measured.get("kl") is None else measured["model"],
            "needs_data": plan.needs_data,
            "drops_vision": any(plan.fates[name].kind == "dropped" for name in tower),
            "seconds": self._trials.seconds(option.job),
            "doubts": [why for engine in plan.serve for why in plan.verdicts[engine].reasons],
            "fit": option.deployment.as_json(),
            "command": shlex.join(["quantize", f"recipe={candidate.name}", *candidate.overrides, *keys]),
        }

    def _candidates(self) -> Iterator[Candidate]:
        for name, row in advice.measured().items():
            if name.endswith(_OTHER_CALIBRATORS):
                continue
            recipe = load_recipe(name)
            # An NVFP4 cache has not been run in an engine, so only an FP8 one is offered.
            if (
                recipe.serve != ()
                and recipe.kv_format != "nvfp4"
                and EXPORTS[recipe.export].is_meant_for(self._hardware)
            ):
                candidate = Candidate(name, recipe, row["rank"])
                must_change = self.cannot_run and self._trials.sketch(candidate).is_fitted
                yield candidate.changing({"calibrator": "mse"}) if must_change else candidate

    def _why_vllm_lacks_it(self) -> str | None:
        name, vllm = family(self._source.config), model_family(self._source.config).vllm
        if vllm.loads == "no":
            return f"it has no model for {name}."
        if vllm.needs_stacked_experts and self._source.expert_blocks:
            return f"it takes {name} experts only as stacks, which no export for it writes."
        gaps = (gap for gap in model_gaps(self._source) if self._hardware.family in gap.families)
        return next((f"{gap.reason}. Choose other hardware." for gap in gaps), None)

    def _of_program(self, program: str, context: int) -> list[Option]:
        """Return a program's plain recipes that fit and a budget for the rest, or else what fits with savings."""
        plain = self._plain[program]
        if options := self._first_fitting(([candidate] for candidate in plain), context):
            return [*options, *self._spending_the_rest(program, options)]
        large = [candidate for candidate in plain if self.passed_over[candidate.name] == TOO_LARGE]
        options = self._first_fitting(map(_with_savings, large), context)
        if large and not options and (floor := self._floor(program, context)):
            return self._sized(floor, floor.deployment.weight_bytes - _missing_bytes(floor), math.inf)
        if not options and not large:
            self._give_up(program, [self.passed_over[candidate.name] for candidate in plain])
        return options

    def _first_fitting(self, choices: Iterable[list[Candidate]], context: int) -> list[Option]:
        """Take from each list its first candidate that fits, until there are enough that are worth offering."""
        options: list[Option] = []
        for candidates in filter(None, choices):
            for candidate in candidates:
                if isinstance(outcome := self._beside(options, candidate, context), Option):
                    options.append(outcome)
                    break
                self.passed_over.setdefault(candidate.name, outcome)
            if len(options) == (_MOST_OPTIONS if len(self._plain) == 1 else _MOST_OF_EACH):
                break
        return options

    def _beside(self, options: list[Option], candidate: Candidate, context: int) -> Option | str:
        """Return the candidate's option if it fits and adds to these, and otherwise the reason."""

        def outdone(standing: Standing) -> str | None:
            better = (option for option in options if standing.is_outdone_by(option.standing))
            return next((f"{option.candidate.name} is as good in every way" for option in better), None)

        outcome = outdone(self._trials.standing(candidate, context)) or self._trials.fitted(candidate, context)
        return outcome if isinstance(outcome, str) else outdone(outcome.standing) or outcome

    def _spending_the_rest(self, program: str, options: list[Option]) -> list[Option]:
        """Return a budget, where only the small recipes fit and leave memory unused."""
        largest = max((option.job.plan.bits_per_weight for option in options), default=0)
        best = min(options, key=lambda option: option.candidate.rank).deployment
        if largest >= 7 or not (floor := self._floor(program, best.context)):
            return []
        size = floor.deployment.weight_bytes + floor.deployment.free_bytes - _SEQUENCES * floor.deployment.cache_bytes
        rank = advice.budget_rank(floor.standing.pace, (option.standing for option in options))
        return self._sized(floor, size, rank) if size > 1.1 * best.weight_bytes else []

    def _floor(self, program: str, context: int) -> Option | None:
        """Return the program's budget recipe with nothing to spend, at the least size that it would accept."""
        if not (budget := self._budgets.get(program)) or self.cannot_run:
            return None
        floor = self._trials.planned(budget.changing({"bits": 15}), context)
        if isinstance(floor, str):
            self.passed_over[budget.name] = floor
            return None
        size = _rounded(least_size(floor.job.plan, floor.job.export), up=True)
        deployment = replace(floor.deployment, weight_bytes=size)
        return replace(floor, candidate=budget.changing({"size": _in_gb(size)}), deployment=deployment)

    def _sized(self, floor: Option, size: int, rank: float) -> list[Option]:
        outcome: Option | str = TOO_LARGE
        if size >= floor.deployment.weight_bytes:
            candidate = replace(floor.candidate, rank=rank).changing({"size": _in_gb(_rounded(size, up=False))})
            outcome = self._trials.fitted(candidate, floor.deployment.context)
        if isinstance(outcome, str):
            self.passed_over[floor.candidate.name] = outcome
        return [] if isinstance(outcome, str) else [outcome]

    def _smallest(self, program: str) -> Option | None:
        """Return the program's option that takes the least memory, or None if it serves none."""
        every = (one for candidate in self._plain[program] for one in (candidate, *_with_savings(candidate)))
        reasons = []
        for candidate in sorted(every, key=lambda one: self._trials.standing(one, self.context).nbytes):
            if isinstance(outcome := self._trials.planned(candidate, self.context), Option):
                floor = self._floor(program, self.context)
                return min(filter(None, (outcome, floor)), key=_missing_bytes)
            reasons.append(outcome)
        self._give_up(program, reasons)
        return None

    def _give_up(self, program: str, reasons: list[str]) -> None:
        ((self.unsupported[program], _),) = Counter(reasons).most_common(1)

    def _machine_for(self, option: Option) -> str | None:
        """Return the `hardware` of this kind with the fewest GPUs, or the least memory, that holds the option."""
        hardware, step = self._hardware, self._settings.tp or 1
        factor = 1 + _missing_bytes(option) / usable_bytes(hardware)
        if not hardware.is_gpu:
            return f"{hardware.name}:{math.ceil(factor * hardware.memory / 1e9)}GB"
        memory = [part for part in str(self._settings.hardware).split(":")[1:] if not part.isdigit()]
        # More ranks may hold more copies of the cache, so only the weights tell where to start.
        fewest = max(hardware.count + 1, option.deployment.weight_bytes * hardware.count // usable_bytes(hardware))
        for count in range(math.ceil(fewest / step) * step, MOST_DEVICES + 1, step):
            machine = ":".join([hardware.name, str(count), *memory])
            if replace(option.served(hardware=machine).deployment, weight_bytes=option.deployment.weight_bytes).fits:
                return machine
        return None


def _with_savings(candidate: Candidate) -> list[Candidate]:
    return [candidate.changing(changes) for changes in advice.savings(candidate.shipped)]


def _missing_bytes(option: Option) -> int:
    return option.deployment.cache_bytes - option.deployment.free_bytes


def _rounded(size: int, up: bool) -> int:
    """Round to three significant digits."""
    step: int = 10 ** max(len(str(size)) - 3, 0)
    return (-(-size // step) if up else size // step) * step


def _in_gb(size: int) -> str:
    return f"{size / 1e9:.9f}".rstrip("0").rstrip(".") + "GB"


def _bytes_in_16_bits(source: Weights) -> tuple[int, int]:
    """Return the size of the whole model, and that of the matrices of its vision tower."""
    copies = {f"{matrix.name}.weight" for matrix in source.matrices.values() if matrix.tied}
    whole = sum(math.prod(tensor.shape) for name, tensor in source.tensors.items() if name not in copies)
    return 2 * whole, 2 * sum(math.prod(m.shape) for m in source.matrices.values() if m.part == "vision")
