"""What people and APIs call the parts of an exchange."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
TEXT = ("text", "content", "body", "document", "article", "passage", "sentence", "code", "caption")
PROMPT = ("prompt", "question", "instruction", "problem", "query", "user")
RESPONSE = ("response", "answer", "completion", "output", "solution", "assistant")
CONTEXT = ("input", "context")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
IMAGE = ("image", "images", "image_path", "image_paths", "image_file", "img")
TOOLS = ("tools", "functions")
HISTORY = ("history", "chat_history")
TOKEN_IDS = ("input_ids", "token_ids", "ids", "tokens", "labels", "attention_mask")

# These are read only where none of the above is there, and their value looks the part.
OTHER_MESSAGES = ("contents", "input_messages")
OTHER_PROMPT = ("user_message", "user_prompt", "user_input", "prompt_text", "input_text", "inputs", "request")
CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output")
CHOICES = ("choices", "candidates")
OTHER_RESPONSE = (
    *CHOSEN,
    *CHOICES,
    *("reply", "assistant_message", "assistant_response", "model_response", "response_text", "response_body"),
    *("output_text", "generated_text", "generation", "outputs", "responses", "answers", "completions", "chunks"),
)

# Whatever text lies inside a mapping of such a name is the assistant's.
AROUND_RESPONSE = (*RESPONSE, *OTHER_RESPONSE, "result", "res", "resp")
IN_A_RESPONSE = ("message", "content", "parts", "text", "body", "result")
HTTP_BODY = ("body", "response_body")

# No part of the exchange is looked for inside a mapping of such a name.
ASIDE = ("metadata", "meta", "usage", "error", "headers", "rejected", "non_preferred_output", "response_format")

KNOWN = {
    *(*MESSAGES, *TEXT, *PROMPT, *RESPONSE, *CONTEXT, *SYSTEM, *IMAGE, *TOOLS, *HISTORY),
    *(*OTHER_MESSAGES, *OTHER_PROMPT, *OTHER_RESPONSE, "message", "result", "parts", "file_name"),
}
_LONGEST = 200


def plain_name(name: str) -> str:
    """Return a column's name without the differences that people do not see or mean."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip(" \t\n\ufeff\u200b").casefold())


def steps(name: str) -> tuple[str, ...]:
    """Return the plain names along a dotted path, in which `[0]` is another way to write `.0`."""
    return _steps(name) if len(name) < _LONGEST else ("",)


@lru_cache(4096)
def _steps(name: str) -> tuple[str, ...]:
    return tuple(map(plain_name, re.sub(r"\[(\d+)]", r".\1", name).split(".")))


def leaf(name: str) -> str:
    return steps(name)[-1]


def names_messages(name: str) -> bool:
    return leaf(name) in MESSAGES


def leads_to(name: str, path: str) -> bool:
    """Return whether the dotted `path` is `name`, or lies inside it."""
    return steps(path)[: len(steps(name))] == steps(name)


def lies_in(name: str, wrappers: Iterable[str]) -> bool:
    return not set(steps(name)[:-1]).isdisjoint(wrappers)
