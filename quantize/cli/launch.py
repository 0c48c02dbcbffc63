"""Starts a run or a sweep. What imports torch is imported only once the settings have been checked."""

import re
import tempfile
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from quantize.cli.hydra_entry import call_hydra
from quantize.cli.ledger import Outcome, failures
from quantize.cli.output import print_error
from quantize.config.arguments import normalise, own_choices, quoted, unquoted
from quantize.config.compose import typed
from quantize.config.text import user_path
from quantize.errors import CheckError, QuantizeError
from quantize.inspection.translation import translate
from quantize.progress import quiet

_TAKES_A_VALUE = ("--cfg", "-c", "--package", "-p", "--info", "-i", "--config-dir", "-cd", "--config-name", "-cn")
_RUNS_NOTHING = {"--cfg", "-c", "--info", "-i", "--hydra-help", "--shell-completion", "-sc"}
_LAUNCHER_KEY = re.compile(r"[+~]*hydra[./]launcher\b")
_MOST_REFUSALS = 10  # that one message shows


@own_choices()
def launch(arguments: list[str]) -> int:
    flags: list[str] = []
    overrides: list[str] = []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        is_flag = word.startswith("-") or (previous in _TAKES_A_VALUE and "=" not in word)
        (flags if is_flag else overrides).append(word)
    sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    command = [*normalise(overrides, sweep=sweep), *flags]
    if sweep:
        return _sweep(_sweep_folder(overrides), command)
    try:
        call_hydra(_run_alone, command)
    except _Failed as failure:
        return failure.args[0]
    return 0


class _Failed(BaseException):
    """Carries an exit status past Hydra, which would add its own report to any Exception."""


def _run_alone(config: DictConfig) -> None:
    try:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            raise QuantizeError("Start a sweep with -m, written out on the command line.")
        settings = typed(config, translate)
        from quantize.cli import running

        running.run(settings)
    except (QuantizeError, CheckError, OSError) as error:
        raise _Failed(print_error(error)) from error


def _sweep_folder(overrides: list[str]) -> Path:
    outs = ["null", *(word.partition("=")[2] for word in overrides if word.lstrip("+").startswith("out="))]
    if any("," in out for out in outs):
        raise QuantizeError("In a sweep, out is the one folder that holds the runs. It cannot be swept.")
    return user_path("outputs" if outs[-1] == "null" else unquoted(outs[-1]))


def _sweep(folder: Path, command: list[str]) -> int:
    if not _RUNS_NOTHING & {word.partition("=")[0] for word in command}:
        _plan_every_run(command)
    from quantize.cli import running

    return running.sweep(folder, command)


def _plan_every_run(command: list[str]) -> None:
    """Go through the sweep in this process, whatever its launcher, and raise if any of its runs would be refused."""
    here = [word for word in command if not _LAUNCHER_KEY.match(word)]
    overrides = [word for word in here if "=" in word and not word.startswith("-")]
    flags = [word for word in here if word not in overrides]
    outcomes = []

    def plan(config: DictConfig) -> None:
        hydra_config = HydraConfig.get()
        outcome = partial(Outcome, int(hydra_config.job.num), list(hydra_config.overrides.task))
        try:
            settings = typed(config, translate)
            from quantize.runs.preparing.inputs import check_sweep_run

            check_sweep_run(settings, is_elsewhere=here != command)
            outcomes.append(outcome(0))
        except (QuantizeError, OSError) as error:
            outcomes.append(outcome(2, str(error)))

    with tempfile.TemporaryDirectory(prefix="quantize-plan-") as scratch, quiet(True):
        call_hydra(plan, [*overrides, "hydra/launcher=basic", f"hydra.sweep.dir={quoted(scratch)}", *flags])
    if refusals := failures(outcomes, "is refused"):
        heading = f"No run was started, since {len(refusals)} of the sweep's {len(outcomes)} cannot be made:"
        raise QuantizeError("\n".join([heading, *refusals[:_MOST_REFUSALS]]))
