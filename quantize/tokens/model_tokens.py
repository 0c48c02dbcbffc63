"""A model's tokenizer, chat templates and stop tokens."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from quantize.config.text import read_text
from quantize.errors import QuantizeError
from quantize.jsonfile import parse_json
from quantize.source import stored_templates
from quantize.source.matrices import text_config
from quantize.tokens import probes
from quantize.tokens.loading import SETTINGS, has_own_code, load_tokenizer, overlaid, read_settings


@dataclass(frozen=True)
class ModelTokens:
    tokenizer: Any  # one of transformers
    templates: dict[str, str]  # by name; the usual one is "default"
    stop_ids: tuple[int, ...]  # each ends an answer
    is_corrected: bool = False  # whether transformers alone would make another tokenizer of the files

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, with none added."""
        return probes.encode(self.tokenizer, text)

    @cached_property
    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the tokenizer puts before plain text, and those that it puts after."""
        bare, framed = self.encode("a"), self.tokenizer("a")["input_ids"]
        if not bare or bare[0] not in framed:
            return (), ()
        start = framed.index(bare[0])
        return tuple(framed[:start]), tuple(framed[start + len(bare) :])


def read_tokens(folder: Path, trust_remote_code: bool = False) -> ModelTokens:
    tokenizer, corrections = load_tokenizer(folder, trust_remote_code)
    templates = named_templates(tokenizer.chat_template or _processor_template(folder), folder)
    return ModelTokens(tokenizer, templates, _stop_ids(folder, tokenizer), bool(corrections))


def read_tokens_without_code(folder: Path) -> ModelTokens:
    """Return what the vocabulary's files say, for an engine that cannot run a tokenizer's own code."""
    if not has_own_code(settings := read_settings(folder)):
        return read_tokens(folder)
    kept = {key: value for key, value in settings.items() if key not in ("auto_map", "tokenizer_class")}
    with overlaid(folder, {SETTINGS: json.dumps(kept).encode()}) as without_code:
        return read_tokens(without_code)


def named_templates(source: object, folder: Path) -> dict[str, str]:
    """Return by name the templates of the `chat_template` setting `source`, and refuse any that is no text."""
    templates = stored_templates.by_name(source)
    if not all(isinstance(text, str) for pair in templates.items() for text in pair):
        raise QuantizeError(f"The chat_template in {folder / SETTINGS} is no text. Restore the file from its origin.")
    return templates


def pick_template(templates: dict[str, str], has_tools: bool) -> str | None:
    """Return the template that transformers and llama.cpp take for a conversation."""
    return templates["tool_use"] if has_tools and "tool_use" in templates else templates.get("default")


def _processor_template(folder: Path) -> object:
    """Return the template in chat_template.json, where some vision-language models keep their only one."""
    path = folder / "chat_template.json"
    try:
        return parse_json(read_text(path))["chat_template"] if path.is_file() else None
    except (ValueError, KeyError, TypeError):
        raise QuantizeError(f"{path} holds no chat template. Download the file again, or remove it.") from None


def _stop_ids(folder: Path, tokenizer: Any) -> tuple[int, ...]:
    """Return the tokenizer's EOS, at which vLLM stops, and then those at which `generate` in transformers does."""
    config = read_settings(folder, "config.json")
    sections = (read_settings(folder, "generation_config.json"), config, text_config(config))
    given: Any = next((ids for section in sections if (ids := section.get("eos_token_id")) is not None), [])
    ids = [tokenizer.eos_token_id, *(given if isinstance(given, list) else [given])]
    return tuple(dict.fromkeys(index for index in ids if type(index) is int and index >= 0))
