"""The commands other than a run."""

from collections.abc import Callable
from dataclasses import dataclass

from quantize import api
from quantize.cli.comparing import compare
from quantize.cli.launch import launch
from quantize.cli.options import has_key, take_count
from quantize.cli.output import print_json
from quantize.cli.published import inspect, reproduce
from quantize.config.compose import run_settings, scoring_settings
from quantize.config.settings import EvalSettings
from quantize.config.text import require_unicode
from quantize.engine.ranks import launched_rank
from quantize.errors import QuantizeError, suggest
from quantize.evaluation.kl_limit import require_within_limit
from quantize.inspection.modelopt_recipes import translate
from quantize.report.evidence import print_answers
from quantize.report.hardware import print_advice
from quantize.report.plans import plan_json, print_plan
from quantize.report.preview import print_preview
from quantize.report.summary import print_failure, print_notes, print_scores, print_validation
from quantize.runs.preparing.advising import advise
from quantize.runs.preparing.data_preview import preview
from quantize.runs.preparing.preparation import rehearse
from quantize.runs.scoring.evaluating import evaluate
from quantize.runs.scoring.generating import generate


@dataclass(frozen=True)
class _Arguments:
    command: str
    words: list[str]
    as_json: bool

    def path_and_overrides(self) -> tuple[str, list[str]]:
        if not self.words:
            raise QuantizeError(f"Name a checkpoint: quantize {self.command} DIR")
        return self.words[0], self.words[1:]


def dispatch(arguments: list[str]) -> int:
    for argument in arguments:
        require_unicode(argument)
    first, *rest = arguments
    if first in _COMMANDS:
        words = [word for word in rest if word != "--json"]
        options = [word for at, word in enumerate(words) if (first, at) != ("generate", 1)]  # a prompt is any text
        if flag := next((word for word in options if word.startswith("-")), None):
            raise QuantizeError(f"`quantize {first}` has no option {flag}. See `quantize --help`.")
        return _COMMANDS[first](_Arguments(first, words, "--json" in rest))
    if "=" not in first and not first.startswith(("-", "~")):
        raise QuantizeError(
            f"{first!r} is neither a command ({', '.join(_COMMANDS)}) nor key=value.{suggest(first, _COMMANDS)}"
        )
    return launch(arguments)


def _plan(arguments: _Arguments) -> int:
    job = rehearse(run_settings(arguments.words, translate))
    try:
        notes = job.check_memory()
    except QuantizeError as error:  # the plan may be for another machine
        notes = [f"On this machine the run would be refused. {error}"]
    plan = job.plan.noting(*notes)
    if arguments.as_json:
        print_json(plan_json(plan, job.needs, job.estimate_seconds(), job.fit))
    else:
        print_plan(plan, job.needs, job.estimate_seconds(), job.fit)
    return 0


def _advise(arguments: _Arguments) -> int:
    (print_json if arguments.as_json else print_advice)(advise(arguments.words))
    return 0


def _data(arguments: _Arguments) -> int:
    shown, words = take_count(arguments.words, "show", default=1, least=0)
    if not has_key(words, "recipe"):
        if not has_key(words, "model"):
            raise QuantizeError("Name the model, whose tokenizer is needed: quantize data data=FILE model=ID_OR_DIR")
        words = ["recipe=fp8", *words]  # The settings need one, and it has no say in the data.
    (print_json if arguments.as_json else print_preview)(preview(run_settings(words, translate), shown))
    return 0


def _verify(arguments: _Arguments) -> int:
    path, overrides = arguments.path_and_overrides()
    if extra := [word for word in overrides if not word.startswith("trust_remote_code=")]:
        raise QuantizeError(f"`quantize verify` takes one checkpoint and trust_remote_code, not {extra[0]}.")
    validation = api.verify(path, trust_remote_code=scoring_settings(overrides).trust_remote_code)
    if arguments.as_json:
        print_json(validation.report)
    else:
        print_validation(path, validation)
    return 0 if validation.ok else 1


def _eval(arguments: _Arguments) -> int:
    path, overrides = arguments.path_and_overrides()
    settings = scoring_settings(overrides)
    result = evaluate(path, settings)
    if launched_rank():
        return 0
    if arguments.as_json:
        print_json(result)
    else:
        print_failure([result])
        print_scores(result)
    require_within_limit(result)
    return 0


def _generate(arguments: _Arguments) -> int:
    if len(arguments.words) < 2 or arguments.words[1].startswith(("model=", "tokens=")):
        raise QuantizeError('Name a checkpoint and then a prompt: quantize generate DIR "a prompt" [model=SOURCE]')
    path, prompt, *rest = arguments.words
    if stray := next((word for word in rest if "=" not in word or word.lstrip("+").startswith("eval")), None):
        remedy = "tokens=N sets the answer's length." if "=" in stray else "Put quotes around the prompt."
        raise QuantizeError(f"`quantize generate` does not take {stray!r}. {remedy}")
    most, overrides = take_count(rest, "tokens", default=EvalSettings().new_tokens, least=1)
    entry = generate(path, prompt, scoring_settings(overrides), most)
    if arguments.as_json:
        print_json(entry)
    else:
        print_answers(entry)
        print_notes(entry["warnings"])
    return 0


_COMMANDS: dict[str, Callable[[_Arguments], int]] = {
    "plan": _plan,
    "advise": _advise,
    "data": _data,
    "verify": _verify,
    "eval": _eval,
    "generate": _generate,
    "inspect": lambda arguments: inspect(arguments.words, arguments.as_json),
    "reproduce": lambda arguments: reproduce(arguments.words, arguments.as_json),
    "compare": lambda arguments: compare(arguments.words, arguments.as_json),
}
