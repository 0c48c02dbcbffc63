"""Calls Hydra's own entry point, so that its flags and launchers work."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import hydra
from omegaconf import DictConfig

from quantize.config.compose import hydra_errors
from quantize.config.locations import CONF


def call_hydra(task: Callable[[DictConfig], None], arguments: list[str]) -> None:
    """Call `task` with the config of each run that the command-line `arguments` stand for."""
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
