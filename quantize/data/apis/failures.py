"""Recognises what a server, a proxy or a client library gives in place of an answer when a request fails."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from quantize.data.fields.names import plain_name
from quantize.jsonfile import Json

_STATUS_KEYS = re.compile(r"(http|response|res|resp)?_?status_?(code)?|(http|response)_?code")
_FAILED_STATUS = re.compile(r"[345]\d\d(\.0)?( .*)?|error|errored|failed|failure|timeout", re.IGNORECASE)
_ERROR_KEYS = re.compile(r"errors?|error_?(message|code|type)|\w*exception|block_?reason|_type")
# The keys that an error object of any API has beside its error.
_AROUND_AN_ERROR = re.compile(r"type|object|message|detail|code|param|id|request_?id|user_?id|success|ok|model|done")
_NO_ERROR = ("", "none", "null", "nan", "false", "0", "{}", "[]")

_FAILURES = {str(status.value): status.phrase.casefold() for status in HTTPStatus if status >= 400}
_PHRASES = "|".join(map(re.escape, _FAILURES.values())).replace("timeout", "time-?out")
_PAGE = re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|h1)\b", re.IGNORECASE)
_HEADING = re.compile(r"<(?:title|h1)\b[^<>]*>([^<]*)", re.IGNORECASE)
_FAILURE_IN_A_HEADING = re.compile(rf"\b[45]\d\d\b.*(error|{_PHRASES})|error.*\b[45]\d\d\b|^\s*({_PHRASES})\s*$")
_ERROR_TEXT = re.compile(
    rf"(http/[\d.]+ |http |error:? )?[45]\d\d:? ({_PHRASES}|service temporarily unavailable)\.?\s*(\n|$)"
    r"|(internal server error|bad gateway|service unavailable|gateway time-?out|too many requests)\.?$"
    r"|(\w+[.:] ?){0,3}error code: [45]\d\d\b"  # OpenAI's and Anthropic's libraries, and Cloudflare
    r"|an error occurred \(\w+\) when calling the "  # boto3
    r"|upstream connect error or |upstream request timeout$|no healthy upstream$"  # Envoy
)
_ASKS_ABOUT_ERRORS = re.compile(r"\b(html|http|status code|error page|[45]\d\d (error|page))\b", re.IGNORECASE)
_HEAD_CHARACTERS = 4096


def is_failed_status(key: str, value: Any) -> bool:
    """Return whether a field with the plain name `key` is a failed status. A table holds a number as text."""
    is_scalar = isinstance(value, str | int | float)
    return is_scalar and bool(_STATUS_KEYS.fullmatch(key) and _FAILED_STATUS.fullmatch(str(value).strip()))


def is_error_field(key: str, value: Any) -> bool:
    """Return whether this key of a response says that the response is an error."""
    if key in ("type", "object"):
        return value in ("error", "errored")
    if isinstance(value, dict):  # Parquet gives every row all the keys that any has.
        value = [inner for inner in value.values() if inner is not None]
    return bool(_ERROR_KEYS.fullmatch(key) and value) and str(value).strip().lower() not in _NO_ERROR


def is_error_object(mapping: Json) -> bool:
    """Return whether `mapping` tells of an error and nothing else. An answer in JSON may have an `error` key too."""
    fields = {plain_name(str(key)): value for key, value in mapping.items() if value is not None}
    if len(fields) == 1 and isinstance(text := fields.get("message") or fields.get("detail"), str):
        return bool(re.match(rf"({_PHRASES})\b", text.casefold()))
    if not any(is_error_field(*field) or is_failed_status(*field) for field in fields.items()):
        return False
    return all(any(keys.fullmatch(key) for keys in (_ERROR_KEYS, _STATUS_KEYS, _AROUND_AN_ERROR)) for key in fields)


def is_error_text(text: str, *, is_http_body: bool, request: Callable[[], str]) -> bool:
    """Return whether `text` is an error page or a client library's message.

    No API's body is a web page. Elsewhere, such a text is a real answer if the request was about HTTP or HTML.
    """
    head = text[:_HEAD_CHARACTERS].strip().casefold()
    if _PAGE.match(head):
        if is_http_body:
            return True
        headings = _HEADING.findall(head) or [re.sub(r"<[^<>]*>", "", head)]
        is_error = any(_FAILURE_IN_A_HEADING.search(heading[:200]) for heading in headings)
    else:
        is_error = bool(_ERROR_TEXT.match(head))
    return is_error and (is_http_body or not _ASKS_ABOUT_ERRORS.search(request()))
