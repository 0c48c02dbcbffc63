"""Starts a run or a sweep through Hydra's own entry point, so that its flags and launchers work."""

import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from quantize.cli.comparing import check_out, present
from quantize.cli.ledger import Ledger, Outcome
from quantize.cli.output import log_to_stderr, print_error
from quantize.config.arguments import normalise, quoted, unquoted
from quantize.config.compose import hydra_errors, typed
from quantize.config.locations import CONF
from quantize.config.text import user_path
from quantize.engine.ranks import launched_rank
from quantize.errors import CheckError, QuantizeError
from quantize.inspection.modelopt_recipes import translate
from quantize.progress import quiet
from quantize.report.comparison import entry
from quantize.report.summary import print_run
from quantize.report.terminal import plain
from quantize.runs.preparing.inputs import check_sweep_run
from quantize.runs.running import Run, execute
from quantize.runs.workspace.shared_results import FOLDER, SHARD_HASHES, Shared

_TAKES_A_VALUE = ("--cfg", "-c", "--package", "-p", "--info", "-i", "--config-dir", "-cd", "--config-name", "-cn")
_RUNS_NOTHING = {"--cfg", "-c", "--info", "-i", "--hydra-help", "--shell-completion", "-sc"}
_LAUNCHER_KEY = re.compile(r"[+~]*hydra[./]launcher\b")
_HYDRAS_RECORD = "multirun.yaml"
_MOST_REFUSALS = 10  # that one message shows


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
        _hydra(_run_alone, command)
    except _Failed as failure:
        return failure.args[0]
    return 0


class _Failed(BaseException):
    """Carries an exit status past Hydra, which would add its own report to any Exception."""


def _run_alone(config: DictConfig) -> None:
    try:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            raise QuantizeError("Start a sweep with -m, written out on the command line.")
        _summarise(execute(typed(config, translate)))
    except (QuantizeError, CheckError, OSError) as error:
        raise _Failed(print_error(error)) from error


def _summarise(run: Run) -> None:
    if not launched_rank():
        print_run(run.checkpoint, *run.records)
    run.require_within_limit()


def _sweep_folder(overrides: list[str]) -> Path:
    outs = ["null", *(word.partition("=")[2] for word in overrides if word.lstrip("+").startswith("out="))]
    if any("," in out for out in outs):
        raise QuantizeError("In a sweep, out is the one folder that holds the runs. It cannot be swept.")
    return user_path("outputs" if outs[-1] == "null" else unquoted(outs[-1]))


def _sweep(folder: Path, command: list[str]) -> int:
    """Run a sweep and compare its runs. The exit status is that of the first run that failed."""
    check_out(folder)
    _check_hydras_record(folder / _HYDRAS_RECORD)
    if not _RUNS_NOTHING & {word.partition("=")[0] for word in command}:
        _plan_every_run(command)
    if not launched_rank():
        Shared(folder / FOLDER).forget(SHARD_HASHES)
    ledger, broken = Ledger(folder), []
    try:
        _hydra(lambda config: _run_in_sweep(config, ledger), [f"hydra.sweep.dir={quoted(str(folder))}", *command])
    except QuantizeError:  # Hydra could not compose the runs
        raise
    except Exception as error:  # a worker was killed, or the cluster refused the jobs
        broken.append(f"The launcher failed, so runs may be missing or still going ({_describe(error)})")
    finally:
        outcomes = ledger.close()
    for line in broken:
        print_error(CheckError(line))
    if outcomes and not launched_rank():
        entries = [outcome.entry for outcome in outcomes if outcome.entry]
        present(folder, entries, [*_failures(outcomes, "failed"), *broken])
    return next((outcome.status for outcome in outcomes if outcome.status), int(bool(broken)))


def _check_hydras_record(path: Path) -> None:
    """Hydra writes its settings into a sweep's folder, over whatever has that name."""
    if path.is_symlink() or (path.exists() and not path.read_bytes().startswith(b"hydra:")):
        raise QuantizeError(f"The sweep would replace {path}, which no sweep wrote. Choose another out.")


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
            check_sweep_run(typed(config, translate), is_elsewhere=here != command)
            outcomes.append(outcome(0))
        except (QuantizeError, OSError) as error:
            outcomes.append(outcome(2, str(error)))

    with tempfile.TemporaryDirectory(prefix="quantize-plan-") as scratch, quiet(True):
        _hydra(plan, [*overrides, "hydra/launcher=basic", f"hydra.sweep.dir={quoted(scratch)}", *flags])
    if refusals := _failures(outcomes, "is refused"):
        heading = f"No run was started, since {len(refusals)} of the sweep's {len(outcomes)} cannot be made:"
        raise QuantizeError("\n".join([heading, *refusals[:_MOST_REFUSALS]]))


def _run_in_sweep(config: DictConfig, ledger: Ledger) -> None:
    """Make one run, and note how it ended. A launcher may call this in another process, or on another machine."""
    hydra_config = HydraConfig.get()
    outcome = partial(Outcome, int(hydra_config.job.num), list(hydra_config.overrides.task))
    ledger.note(outcome(1, "it did not end. It may have been killed, for memory or for time."))
    row = None
    try:
        with log_to_stderr():
            run = execute(typed(config, translate), in_sweep=True)
        row = entry(run.checkpoint.parent, *run.records)
        _summarise(run)
        ledger.note(outcome(0, entry=row))
    except (QuantizeError, CheckError, OSError) as error:
        ledger.note(outcome(print_error(error), str(error), row))
    except (Exception, SystemExit) as error:  # a fault of ours, or of a user's own code
        print(plain(traceback.format_exc()), file=sys.stderr)
        ledger.note(outcome(1, _describe(error)))


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _failures(outcomes: list[Outcome], verb: str) -> list[str]:
    """Return a sentence for each run that has an error, named by the overrides that set it apart."""
    common = set.intersection(*(set(outcome.overrides) for outcome in outcomes)) if outcomes else set()
    sentences = []
    for outcome in (outcome for outcome in outcomes if outcome.status):
        swept = [re.sub(r"^\+\+|_[0-9a-f]{6}_$", "", word) for word in outcome.overrides if word not in common]
        sentences.append(f"{' '.join(swept) or 'The run'} {verb}: {' '.join(str(outcome.error).split())}")
    return sentences


def _hydra(task: Callable[[DictConfig], None], arguments: list[str]) -> None:
    with _command_line(arguments), hydra_errors():
        hydra.main(str(CONF), "config", version_base="1.3")(task)()


@contextmanager
def _command_line(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and lets exceptions through only under this variable."""
    saved_argv, saved_variable = sys.argv, os.environ.get("HYDRA_FULL_ERROR", "0")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["quantize", *arguments], "1"
    try:
        yield
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = saved_argv, saved_variable
