"""The commands other than a run. Each imports what it needs after it has checked its words, since torch is slow."""

import re
from collections.abc import Callable
from pathlib import Path

from quantize import heap
from quantize.cli.launch import launch
from quantize.cli.output import print_json
from quantize.config.arguments import unquoted
from quantize.config.compose import advice_settings, run_settings, scoring_settings
from quantize.config.publishing import publish_settings
from quantize.config.settings import EvalSettings
from quantize.config.text import require_unicode, user_path
from quantize.errors import QuantizeError, brief, suggest
from quantize.inspection.translation import translate
from quantize.report.terminal import print_notes

_DRY_RUN = "dry_run="
_SCORING_KEY = re.compile(r"(?!out=)\+*[a-z_][\w.]*=")


def dispatch(arguments: list[str]) -> int:
    for argument in arguments:
        require_unicode(argument)
    first, *rest = arguments
    if first in _COMMANDS:
        words = [word for word in rest if word != "--json"]
        options = [word for at, word in enumerate(words) if (first, at) != ("generate", 1)]  # a prompt is any text
        if flag := next((word for word in options if word.startswith("-")), None):
            raise QuantizeError(f"`quantize {first}` has no option {flag}. See `quantize {first} --help`.")
        return _COMMANDS[first](words, "--json" in rest)
    if "=" not in first and not first.startswith(("-", "~")):
        raise QuantizeError(
            f"{first!r} is neither a command ({', '.join(_COMMANDS)}) nor key=value.{suggest(first, _COMMANDS)}"
        )
    return launch(arguments)


@heap.uncollected()
def _plan(words: list[str], as_json: bool) -> int:
    settings = run_settings(words, translate)
    from quantize.report.plans import plan_json, print_plan
    from quantize.runs.preparing.preparation import rehearse

    job = rehearse(settings)
    try:
        notes = job.check_memory()
    except QuantizeError as error:  # the plan may be for another machine
        notes = [f"On this machine the run would be refused. {error}"]
    plan = job.plan.noting(*notes)
    if as_json:
        print_json(plan_json(plan, job.footprint, job.estimate_seconds(), job.deployment, job.data_request))
    else:
        print_plan(plan, job.footprint, job.estimate_seconds(), job.deployment, job.data_request)
    return 0


@heap.uncollected()
def _advise(words: list[str], as_json: bool) -> int:
    settings = advice_settings(words)
    from quantize.report.advice import print_advice
    from quantize.runs.preparing.advising import advise

    (print_json if as_json else print_advice)(advise(settings))
    return 0


def _data(words: list[str], as_json: bool) -> int:
    shown, words = _take_count(words, "show", default=1, least=0)
    if not (has_recipe := _has_key(words, "recipe")):
        if not _has_key(words, "model"):
            raise QuantizeError("Name the model, whose tokenizer is needed: quantize data data=FILE model=ID_OR_DIR")
        words = ["recipe=fp8", *words]  # The settings need one, and it is not used.
    settings = run_settings(words, translate)
    from quantize.report.preview import print_preview
    from quantize.runs.preparing.data_preview import preview

    (print_json if as_json else print_preview)(preview(settings, shown, has_recipe))
    return 0


def _verify(words: list[str], as_json: bool) -> int:
    path, overrides = _path_and_overrides("verify", words)
    if extra := [word for word in overrides if not word.startswith("trust_remote_code=")]:
        raise QuantizeError(f"`quantize verify` takes one checkpoint and trust_remote_code, not {extra[0]}.")
    settings = scoring_settings(overrides)
    from quantize.api import verify
    from quantize.records.release import read_release
    from quantize.report.summary import print_validation

    if release := read_release(user_path(path)):
        from quantize.cli.releases import verify_release

        return verify_release(user_path(path), release, settings.trust_remote_code, as_json)
    validation = verify(path, trust_remote_code=settings.trust_remote_code)
    if as_json:
        print_json(validation.report)
    else:
        print_validation(path, validation)
    return 0 if validation.ok else 1


def _eval(words: list[str], as_json: bool) -> int:
    path, overrides = _path_and_overrides("eval", words)
    settings = scoring_settings(overrides)
    from quantize.engine.ranks import launched_rank
    from quantize.report.summary import print_eval
    from quantize.runs.scoring.evaluating import evaluate

    scoring = evaluate(path, settings)
    if launched_rank():
        return 0
    if as_json:
        print_json(scoring.as_json())
    else:
        print_eval(scoring)
    scoring.require_within_limit()
    return 0


def _generate(words: list[str], as_json: bool) -> int:
    if len(words) < 2 or words[1].startswith(("model=", "tokens=")):
        raise QuantizeError('Name a checkpoint and then a prompt: quantize generate DIR "a prompt" [model=SOURCE]')
    path, prompt, *rest = words
    if stray := next((word for word in rest if "=" not in word or word.lstrip("+").startswith("eval")), None):
        remedy = "tokens=N sets the answer's length." if "=" in stray else "Put quotes around the prompt."
        raise QuantizeError(f"`quantize generate` does not take {stray!r}. {remedy}")
    max_tokens, overrides = _take_count(rest, "tokens", default=EvalSettings().new_tokens, least=1)
    settings = scoring_settings(overrides)
    from quantize.report.evidence import print_answers
    from quantize.runs.scoring.generating import generate

    entry = generate(path, prompt, settings, max_tokens)
    if as_json:
        print_json(entry)
    else:
        print_answers(entry)
        print_notes(entry["warnings"])
    return 0


def _inspect(words: list[str], as_json: bool) -> int:
    if len(words) not in (1, 2):
        raise QuantizeError("Name one file, folder or hub id, or two to compare: quantize inspect FILE_OR_DIR [OTHER]")
    from quantize.inspection.differences import differences
    from quantize.inspection.overview import overview
    from quantize.inspection.reading import describe, find
    from quantize.report.inspection import print_differences, print_overview

    described = [describe(find(word)) for word in words]
    if len(described) == 1:
        content, show = overview(described[0]), print_overview
    else:
        content = {"first": overview(described[0]), "second": overview(described[1])} | differences(*described)
        show = print_differences
    (print_json if as_json else show)(content)
    return 0


def _reproduce(words: list[str], as_json: bool) -> int:
    if not words or words[0].startswith(("model=", _DRY_RUN)):
        raise QuantizeError("Name what to reproduce first: quantize reproduce FILE_OR_DIR [model=SOURCE]")
    name, *rest = words
    dry_run = next((word.removeprefix(_DRY_RUN) for word in reversed(rest) if word.startswith(_DRY_RUN)), "false")
    if dry_run.lower() not in ("true", "false"):
        raise QuantizeError(f"dry_run is true or false, not {dry_run!r}.")
    from quantize.report.inspection import print_reproduction
    from quantize.reproduction import reproduce

    report = reproduce(name, [word for word in rest if not word.startswith(_DRY_RUN)], dry_run.lower() == "true")
    (print_json if as_json else print_reproduction)(report)
    return 0 if report["ok"] else 1


def _compare(words: list[str], as_json: bool) -> int:
    """Compare the folders among `words`. With any key of `eval` among them, score the checkpoints afresh."""
    outs = [unquoted(word[4:]) for word in words if word.startswith("out=")]
    keys = [word for word in words if _SCORING_KEY.match(word) and not Path(word).is_dir()]
    names = [word for word in words if not word.startswith("out=") and word not in keys]
    if not names:
        raise QuantizeError("Name the runs, or the folder that holds them: quantize compare DIR...")
    if not all(outs):
        raise QuantizeError("out= is empty. Give it a folder, or leave it out.")
    out, settings = user_path(outs[-1]) if outs else None, scoring_settings(keys) if keys else None
    from quantize.cli.comparing import compare_checkpoints, compare_records

    if settings:
        compare_checkpoints(names, settings, out, as_json)
    else:
        compare_records([user_path(name) for name in names], out, as_json)
    return 0


def _publish(words: list[str], as_json: bool) -> int:
    settings = publish_settings(words)
    from quantize.publishing import publish

    published = publish(settings)
    if as_json:
        print_json(published.as_json())
    else:
        published.print()
    return 0


def _path_and_overrides(command: str, words: list[str]) -> tuple[str, list[str]]:
    if not words:
        raise QuantizeError(f"Name a checkpoint: quantize {command} DIR")
    return words[0], words[1:]


def _has_key(words: list[str], key: str) -> bool:
    return any(word.lstrip("+").startswith(f"{key}=") for word in words)


def _take_count(words: list[str], key: str, default: int, least: int) -> tuple[int, list[str]]:
    """Return the last value of a key that belongs to the command and not to the settings, and the other words."""
    given = next((word.partition("=")[2] for word in reversed(words) if _has_key([word], key)), str(default))
    if not (given.isdecimal() and len(given) < 10 and int(given) >= least):
        raise QuantizeError(f"{key} is a whole number, {least} or more, not {brief(given)!r}.")
    return int(given), [word for word in words if not _has_key([word], key)]


# Each takes its words and whether to print JSON, and returns the exit status.
_COMMANDS: dict[str, Callable[[list[str], bool], int]] = {
    "plan": _plan,
    "advise": _advise,
    "data": _data,
    "verify": _verify,
    "eval": _eval,
    "generate": _generate,
    "inspect": _inspect,
    "reproduce": _reproduce,
    "compare": _compare,
    "publish": _publish,
}
