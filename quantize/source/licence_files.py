"""Tells the files that hold a licence or its notices from a user's files with similar names."""

import re
from collections.abc import Callable
from pathlib import Path

_DOCUMENT = r"(\.(txt|md|rst|pdf|html|docx))?"
_SUBJECTS = "model|weights|code|data|tokenizer|base|adapter|agreement|lesser|apache|mit|bsd|[al]?gpl|third[-_]?party"
_USUAL_NAME = re.compile(
    rf"(({_SUBJECTS})[-_ ])*(licen[cs]e|copying|notice|(acceptable_)?use_policy)"
    rf"([-_. ]({_SUBJECTS}|v?\d\b))*{_DOCUMENT}",
    re.IGNORECASE,
)
_POSSIBLE_NAME = re.compile(rf"[^/.]*(licen[cs]e|copying|notice|use_policy)[^/.]*(\.\d)*{_DOCUMENT}", re.IGNORECASE)
_NAMED_AFTER_OWNER = re.compile(r"(BASE_)?LICEN[CS]E\.\w+")
_LEGAL_WORDS = (b"copyright", b"warrant", b"liab", b"redistribut", b"hereby", b"licensor", b"licensed under")
_BYTES_READ = 2**16


def has_usual_licence_name(file: str) -> bool:
    return bool(_USUAL_NAME.fullmatch(file))


def is_licence_file(file: str, path: Callable[[str], Path]) -> bool:
    """Return whether `file` has a usual name for a licence, or has one like LICENSE-ACME and reads like a licence."""
    if has_usual_licence_name(file):
        return True
    if file.endswith(".py") or not (_POSSIBLE_NAME.fullmatch(file) or _NAMED_AFTER_OWNER.fullmatch(file)):
        return False
    with path(file).open("rb") as stream:
        text = stream.read(_BYTES_READ).replace(b"\0", b"").lower()  # Windows may save it as UTF-16
    return sum(word in text for word in _LEGAL_WORDS) > 1
