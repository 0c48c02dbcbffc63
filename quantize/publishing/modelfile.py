"""A Modelfile, from which `ollama create` makes a model.

Ollama's templates are in Go's language, and it ignores the file's own Jinja template unless it knows that one. So we
render a few conversations, and write a template from the text that comes between their turns.
"""

import re

from quantize.data import Encoder
from quantize.errors import QuantizeError
from quantize.formats.tokenizers import served_tokens
from quantize.publishing.selection import Finished
from quantize.report.release import Item

MODELFILE = "Modelfile"
# Ollama's name for each of the keys under general.sampling.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}
_TURN = "Qz7turn"
_SYNTAX = re.compile(r'\{\{|\{$|"""')  # of a template or a Modelfile, which cannot stand in its text
_IF_NOT_LAST = "{{ if gt (len (slice $.Messages $i)) 1 }}"


def modelfile(run: Finished, item: Item, context: int) -> tuple[str, list[str]]:
    """Return the text, and notes on what it lacks."""
    lines = [f"FROM ./{file}" for file in (*item.parts, item.projector) if file]
    notes = [f"Ollama may not take {item.label} in parts. llama-gguf-split --merge joins them."] * (len(item.parts) > 1)
    lines.append(f"PARAMETER num_ctx {context}")
    sampling = {name: run.gguf_keys.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    lines += [f"PARAMETER {name} {value:.6g}" for name, value in sampling.items() if value is not None]
    try:
        encoder = Encoder(served_tokens(run.files))
    except QuantizeError as error:
        return _joined(lines), [*notes, f"The {MODELFILE} has no chat template. {error}"]
    stops = (encoder.spelling([token]) for token in encoder.stop_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    if template := go_template(encoder):
        lines.append(f'TEMPLATE """{template}"""')
        if "strftime_now" in str(encoder.template.source):
            notes.append(f"The chat template can print the date, which in the {MODELFILE} is a fixed one.")
    elif encoder.template.source:
        notes.append(
            f"The chat template is too irregular to put in the {MODELFILE}. Ollama may need a TEMPLATE of yours."
        )
    return _joined(lines), notes


def go_template(encoder: Encoder) -> str | None:
    """Return a template that gives the model's own prompt for a plain chat, or None if its turns follow no pattern."""

    def between(*roles: str) -> list[str]:
        text, _ = encoder.template.render([{"role": role, "content": _TURN} for role in roles], generation=True)
        return text.removeprefix(encoder.spelling(encoder.bos)).split(_TURN)  # Ollama adds that by itself

    exchange = ("user", "assistant")
    plain, with_system = between(*exchange, *exchange, "user"), between("system", *exchange, "user")
    if not encoder.template.source or (len(plain), len(with_system)) != (6, 5):
        return None
    opening, asked, answered, *_, prompt = plain
    is_regular = plain[3:] == with_system[2:] == [asked, answered, prompt] and between("user") == [opening, prompt]
    if not is_regular or any(map(_SYNTAX.search, (*plain, *with_system))):
        return None
    content = "{{ .Content }}" + _IF_NOT_LAST
    return "".join(
        [
            *("{{ if .System }}", with_system[0], "{{ .System }}", with_system[1], "{{ else }}", opening, "{{ end }}"),
            "{{ range $i, $_ := .Messages }}",
            *('{{ if eq .Role "user" }}', content, asked, "{{ else }}", prompt, "{{ end }}"),
            *('{{ else if eq .Role "assistant" }}', content, answered, "{{ end }}"),
            "{{ end }}{{ end }}",
        ]
    )


def _joined(lines: list[str]) -> str:
    return "\n".join(lines) + "\n"
