"""Encodes a very long row in stretches, since a tokenizer needs some 200 bytes of memory for each character."""

from quantize.data.encoder import Encoder

STRETCH_CHARACTERS = 2**16  # no more of a row than this is encoded at once
_CONTEXT_CHARACTERS = 256
_CONTEXT = b"\xff"  # In place of a role, it marks the characters around a stretch.


class LongText:
    """Gives the tokens of `text` one stretch at a time. `roles` has a byte for each character."""

    def __init__(self, text: str, roles: bytes, encoder: Encoder) -> None:
        self._text, self._roles, self._encoder = text, roles, encoder
        self._position = self._tokens_given = 0

    @property
    def is_finished(self) -> bool:
        return self._position == len(self._text)

    @property
    def tokens_left(self) -> int:
        """The number of tokens still to come, estimated from the stretches so far."""
        return round((len(self._text) - self._position) * self._tokens_given / max(1, self._position))

    def next_stretch(self) -> tuple[list[int], bytes]:
        """Return the next tokens and their roles. The text around them is encoded too, so that no seam shows."""
        start, end = self._position, min(self._position + STRETCH_CHARACTERS, len(self._text))
        first = self._text.rfind(" ", max(0, start - 2 * _CONTEXT_CHARACTERS), max(0, start - _CONTEXT_CHARACTERS))
        first = first if first >= 0 else max(0, start - _CONTEXT_CHARACTERS)
        text = self._text[first : end + _CONTEXT_CHARACTERS]
        marked = (_CONTEXT * (start - first) + self._roles[start:end]).ljust(len(text), _CONTEXT)
        tokens, roles = self._encoder.encode_roles(text, marked)
        inside = [token for token, role in zip(tokens, roles, strict=True) if role != _CONTEXT[0]]
        self._position, self._tokens_given = end, self._tokens_given + len(inside)
        return inside, roles.replace(_CONTEXT, b"")
