"""Makes a run or a sweep whose settings have been checked, and prints the result."""

import sys
import traceback
from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from quantize.cli.comparing import check_out, present
from quantize.cli.hydra_entry import call_hydra
from quantize.cli.ledger import Ledger, Outcome, failures
from quantize.cli.output import print_error
from quantize.config.arguments import quoted
from quantize.config.compose import typed
from quantize.config.settings import Settings
from quantize.engine.ranks import launched_rank
from quantize.errors import CheckError, QuantizeError
from quantize.inspection.translation import translate
from quantize.report.comparison import entry
from quantize.report.log_lines import log_to_stderr
from quantize.report.summary import print_run
from quantize.report.terminal import plain
from quantize.runs.running import Run, execute
from quantize.runs.sweeping import Failure, attempt, execute_sweep
from quantize.runs.workspace.shared_results import FOLDER, SHARD_HASHES, Shared

_HYDRAS_RECORD = "multirun.yaml"
_BASIC_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"


def run(settings: Settings) -> None:
    _summarise(execute(settings))


def _summarise(run: Run) -> None:
    if not launched_rank():
        print_run(run.checkpoint, *run.records)
    run.require_within_limit()


def sweep(folder: Path, command: list[str]) -> int:
    """Run a sweep and compare its runs. The exit status is that of the first run that failed."""
    check_out(folder)
    _check_hydras_record(folder / _HYDRAS_RECORD)
    if not launched_rank():
        Shared(folder / FOLDER).forget(SHARD_HASHES)
    ledger, broken = Ledger(folder), []
    here: dict[int, tuple[Outcome, Settings]] = {}  # the runs that no launcher takes, which can share their work
    failed = "The launcher failed, so runs may be missing or still going"
    try:
        words = [f"hydra.sweep.dir={quoted(str(folder))}", *command]
        call_hydra(lambda config: _run_in_sweep(config, ledger, here), words)
        failed = "The sweep stopped between its runs. Give the command again to make those that are missing"
        runs = {number: settings for number, (_, settings) in here.items()}
        execute_sweep(runs, lambda number, result: _note(ledger, here[number][0], result))
    except QuantizeError:  # Hydra could not compose the runs
        raise
    except Exception as error:  # a worker was killed, or the cluster refused the jobs
        broken.append(f"{failed} ({_describe(error)})")
    finally:
        outcomes = ledger.close()
    for line in broken:
        print_error(CheckError(line))
    if outcomes and not launched_rank():
        entries = [outcome.entry for outcome in outcomes if outcome.entry]
        present(folder, entries, [*failures(outcomes, "failed"), *broken])
    return next((outcome.status for outcome in outcomes if outcome.status), int(bool(broken)))


def _check_hydras_record(path: Path) -> None:
    """Hydra writes its settings into a sweep's folder, over whatever has that name."""
    if path.is_symlink() or (path.exists() and not path.read_bytes().startswith(b"hydra:")):
        raise QuantizeError(f"The sweep would replace {path}, which no sweep wrote. Choose another out.")


def _run_in_sweep(config: DictConfig, ledger: Ledger, here: dict[int, tuple[Outcome, Settings]]) -> None:
    """Leave one run in `here`, or under a launcher make it. That may be in another process, or on another machine."""
    hydra_config = HydraConfig.get()
    unended = "it did not end. It may have been killed, for memory or for time."
    ledger.note(outcome := Outcome(int(hydra_config.job.num), list(hydra_config.overrides.task), 1, unended))
    with log_to_stderr():
        try:
            settings = typed(config, translate)
        except Exception as error:
            _note(ledger, outcome, error)
            return
        job = hydra_config.job  # what Hydra sets up for a job lasts only for this call
        if hydra_config.launcher._target_ == _BASIC_LAUNCHER and not (job.chdir or job.env_set):
            here[outcome.number] = outcome, settings
        else:
            _note(ledger, outcome, attempt(settings))


def _note(ledger: Ledger, outcome: Outcome, result: Run | Failure) -> None:
    """Print how a run has ended, and note it."""
    row = None
    try:
        if not isinstance(result, Run):
            raise result
        row = entry(result.checkpoint.parent, *result.records)
        _summarise(result)
        ledger.note(replace(outcome, status=0, error=None, entry=row))
    except (QuantizeError, CheckError, OSError) as error:
        ledger.note(replace(outcome, status=print_error(error), error=str(error), entry=row))
    except (Exception, SystemExit) as error:  # a fault of ours, or of a user's own code
        print(plain(traceback.format_exc()), file=sys.stderr)
        ledger.note(replace(outcome, error=_describe(error)))


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
