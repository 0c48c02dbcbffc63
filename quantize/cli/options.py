"""Keys that belong to one command, and not to the settings."""

from quantize.errors import QuantizeError, brief


def has_key(words: list[str], key: str) -> bool:
    return any(word.lstrip("+").startswith(f"{key}=") for word in words)


def take_count(words: list[str], key: str, default: int, least: int) -> tuple[int, list[str]]:
    """The last value of `key`, and the other words."""
    given = next((word.partition("=")[2] for word in reversed(words) if has_key([word], key)), str(default))
    if not (given.isdecimal() and len(given) < 10 and int(given) >= least):
        raise QuantizeError(f"{key} is a whole number, {least} or more, not {brief(given)!r}.")
    return int(given), [word for word in words if not has_key([word], key)]
