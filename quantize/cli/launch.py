"""A run or a sweep, through Hydra's own entry point, so that its flags and launchers work."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from quantize.cli.output import log_to_stderr, print_error
from quantize.config.arguments import normalise, quoted, unquoted
from quantize.config.compose import hydra_errors, typed
from quantize.config.locations import CONF
from quantize.errors import CheckError, QuantizeError
from quantize.pipeline.running import execute
from quantize.report.summary import print_run

_TAKES_A_VALUE = ("--cfg", "-c", "--package", "-p", "--info", "-i", "--config-dir", "-cd", "--config-name", "-cn")


def launch(arguments: list[str]) -> int:
    flags: list[str] = []
    overrides: list[str] = []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        is_flag = word.startswith("-") or (previous in _TAKES_A_VALUE and "=" not in word)
        (flags if is_flag else overrides).append(word)
    sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    parents = [f"hydra.sweep.dir={quoted(unquoted(word[4:]))}" for word in overrides if word.startswith("out=")]
    if sweep and any("," in parent for parent in parents):
        raise QuantizeError("In a sweep, out is the one folder that holds the runs. It cannot be swept.")
    with _command_line([*(parents if sweep else []), *normalise(overrides, sweep=sweep), *flags]), hydra_errors():
        try:
            hydra.main(str(CONF), "config", version_base="1.3")(_job)()
        except _Failed as failure:
            return failure.args[0]
    return 0


class _Failed(BaseException):
    """Carries an exit status past Hydra, which would add its own report to any Exception."""


def _job(config: DictConfig) -> None:
    in_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
    try:
        with log_to_stderr():  # a launcher may run this in a process of its own
            run = execute(typed(config), in_sweep=in_sweep)
    except (QuantizeError, CheckError, OSError) as error:
        if not in_sweep:
            raise _Failed(print_error(error)) from error
        # Hydra runs the rest of the sweep, and then raises the first failure.
        kind = CheckError if print_error(error) == 1 else QuantizeError
        raise kind(f"Run {HydraConfig.get().job.num} of the sweep failed, as said above.") from error
    print_run(run.checkpoint, run.manifest, run.metrics)


@contextmanager
def _command_line(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and lets exceptions through only under this variable."""
    saved_argv, saved_variable = sys.argv, os.environ.get("HYDRA_FULL_ERROR", "0")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["quantize", *arguments], "1"
    try:
        yield
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = saved_argv, saved_variable
