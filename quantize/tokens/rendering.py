"""Renders a conversation with transformers, once a trial has shown that the template comes to an end on it."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from quantize.errors import QuantizeError, brief

# Templates that print the date would otherwise give other tokens every day. transformers hands a template no
# function of ours, so a macro hides its own.
_TODAY = {f"%{code}": f"{datetime(2025, 1, 15, 12):%{code}}" for code in "aAbBcdDeFHIjmMpRSTuUwWxXyYzZ"}
_TODAY |= {f"%-{code}": _TODAY[f"%{code}"].removeprefix("0") for code in "dHImMS"}
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in fixed_date.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_REMEDY = "Replace it with the original model's, in chat_template.jinja beside the tokenizer."
_ONE_AT_A_TIME = threading.Lock()


def render(
    tokenizer: Any, source: str, messages: Sequence[Any], tools: Sequence[Any] = (), generation: bool = False
) -> str | None:
    """Return the conversation's text, or None if the template `source` rejects it.

    With `generation` the text ends where the assistant begins, with thinking switched off.
    """
    source = f"{_FIXED_DATE}{source}"
    options = {"tools": list(tools) or None, "add_generation_prompt": generation, "fixed_date": _TODAY}
    options |= {"enable_thinking": False, "thinking": False} if generation else {}
    if fault := _try_out(source, {**tokenizer.special_tokens_map, **options, "messages": messages, "documents": None}):
        raise QuantizeError(f"The model's chat template {fault}. {_REMEDY}")
    try:
        return tokenizer.apply_chat_template(list(messages), chat_template=source, tokenize=False, **options)
    except jinja2.TemplateSyntaxError as error:
        where = f"line {error.lineno - 1}: {brief(str(error.message))}"
        raise QuantizeError(f"The model's chat template is not valid Jinja ({where}). {_REMEDY}") from error
    except Exception:  # A template is a program: besides raise_exception, it can fail in any of Python's ways.
        return None


def _try_out(source: str, variables: dict[str, Any]) -> str:
    """Return what is wrong with the template on these variables, or an empty text."""
    request, answer = json.dumps([source, variables], default=str), ""
    with _ONE_AT_A_TIME:
        process = _trial_process(os.getpid())
        try:
            print(request, file=process.stdin, flush=True)
            answer = process.stdout.readline()
        finally:
            if not answer:  # it ran out of time, or we were interrupted and its next answer would be this one's
                _trial_process.cache_clear()
                _end(process)
    if not answer and process.returncode != -signal.SIGPROF:
        return f"could not be tried: the process for that ended with status {process.returncode}"
    return answer.strip() if answer else "does not come to an end"


@cache
def _trial_process(_parent: int) -> Any:
    """Start the one process that tries templates for this one. A forked process has another id, and starts its own."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("template_trial.py"))]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(_end, process)
    return process


def _end(process: Any) -> None:
    if process.returncode is None:
        process.kill()
        process.communicate()
