"""Packs one task's rows into samples of `seq_len` tokens in which no text occurs twice."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from quantize.data.chat.transcript import transcribe
from quantize.data.encoder import Encoder
from quantize.data.roles import Role, run_of
from quantize.data.rows import Row
from quantize.data.sampling import image_samples
from quantize.data.sampling.long_text import LongText
from quantize.data.sampling.samples import Sample

_PREAMBLE_SHARE = 0.1  # the most of a task's tokens that go to a default system prompt, after its first occurrence
_MIN_TOKENS = 2  # a sample of one token predicts nothing

_SAME_START = (
    "rows that begin alike gave identical samples, which were dropped; raise the sequence length to reach past "
    "their shared beginning"
)
_LONG_IMAGES = (
    "images took up the whole sequence length and cannot be cut, so their samples are longer than it; "
    "the task's `processor` key can make them smaller, as with do_image_splitting: false"
)


@dataclass(frozen=True)
class _Piece:
    """A row's tokens, and what goes before them at the start of a sample or after another piece."""

    tokens: list[int]
    roles: bytes
    start: Sequence[int]
    gap: Sequence[int] = ()
    preamble: Sequence[int] = ()  # replaces `start` while there is room for it
    is_tail: bool = False
    rest: LongText | None = None  # the row's text after `tokens`, which is encoded only when a sample needs it

    def with_more_than(self, count: int) -> "_Piece":
        """Return this piece with more than `count` tokens encoded, or else with all."""
        tokens, roles = self.tokens, self.roles
        while len(tokens) <= count and self.rest and not self.rest.is_finished:
            more_tokens, more_roles = self.rest.next_stretch()
            tokens, roles = tokens + more_tokens, roles + more_roles
        return replace(self, tokens=tokens, roles=roles)

    def after(self, count: int) -> "_Piece":
        return replace(self, tokens=self.tokens[count:], roles=self.roles[count:])


class Packer:
    """Gives samples [1, length] one at a time, and keeps count of what it did not use.

    It takes the beginning of every row, at most `excerpt` tokens of a plain text, before it goes back for what it cut
    off, so that a few samples draw on many rows. Only the last text sample is shorter than `seq_len`.
    """

    def __init__(
        self, rows: Sequence[Row], encoder: Encoder, seq_len: int, *, excerpt: int, processor: Mapping[str, Any]
    ) -> None:
        self.rows_used = self.images = self.dropped = 0
        self.notes: Counter[str] = Counter()
        self._rows = deque(rows)
        self._encoder, self._seq_len, self._excerpt, self._options = encoder, seq_len, excerpt, processor
        self._gap = encoder.encode("\n\n")
        self._tails: deque[_Piece] = deque()
        self._seen: set[tuple[int, ...]] = set()
        self._cut_for_good = self._preamble_tokens = 0

    @property
    def cut(self) -> int:
        """The number of tokens that are in a row used but in no sample, estimated for text never encoded."""
        unencoded = sum(piece.rest.tokens_left for piece in self._tails if piece.rest)
        return sum(len(piece.tokens) for piece in self._tails) + unencoded + self._cut_for_good

    def put_back(self, sample: Sample) -> None:
        """Count a sample that found no place as cut."""
        self._cut_for_good += len(sample.roles)

    def next_sample(self) -> Sample | None:
        while self._rows or self._tails:
            if self._rows and self._rows[0].images:
                return self._image_sample(self._rows.popleft())
            tokens, roles = self._fill()
            if len(tokens) >= _MIN_TOKENS and tokens not in self._seen:
                self._seen.add(tokens)
                return Sample({"input_ids": torch.tensor([tokens], dtype=torch.int64)}, roles)
            self.dropped += len(tokens)
            if tokens in self._seen:
                self.notes[_SAME_START] += 1
        return None

    def _fill(self) -> tuple[tuple[int, ...], bytes]:
        sample: list[int] = []
        roles = b""
        while len(sample) < self._seq_len and (piece := self._next_piece()):
            sample += (piece.gap if sample else self._opening(piece))[: self._seq_len - len(sample) - 1]
            space = self._seq_len - len(sample)
            if piece.gap and not piece.is_tail:
                space = min(space, self._excerpt)
            piece = piece.with_more_than(space)
            roles += run_of(Role.TEMPLATE, len(sample) - len(roles)) + piece.roles[:space]
            sample += piece.tokens[:space]
            if len(piece.tokens) > space:
                self._tails.append(replace(piece.after(space), gap=self._gap, preamble=(), is_tail=True))
        return tuple(sample), roles

    def _opening(self, piece: _Piece) -> Sequence[int]:
        allowance = _PREAMBLE_SHARE * self._seq_len * (len(self._seen) + 1)
        affordable = self._preamble_tokens + len(piece.preamble) <= allowance
        if 0 < len(piece.preamble) <= self._seq_len // 2 and (affordable or not self._preamble_tokens):
            self._preamble_tokens += len(piece.preamble)
            return piece.preamble
        return piece.start

    def _next_piece(self) -> _Piece | None:
        at = next((at for at, row in enumerate(self._rows) if not row.images), None)
        if at is None:
            return self._tails.popleft() if self._tails else None
        row = self._rows[at]
        del self._rows[at]
        self.rows_used += 1
        piece = self._conversation(row) if row.messages else self._document(row)
        # Templates, and text that was rendered beforehand, bring a BOS of their own.
        if piece.tokens[: len(piece.start)] == list(piece.start):
            return piece.after(len(piece.start))
        return piece

    def _document(self, row: Row) -> _Piece:
        tokens = self._encoder.encode(row.text)
        return _Piece(tokens, run_of(Role.TEXT, len(tokens)), self._encoder.bos, self._gap)

    def _conversation(self, row: Row) -> _Piece:
        encoder, template = self._encoder, self._encoder.template
        transcript = transcribe(template, row.messages, row.tools)
        text, roles = transcript.text, transcript.roles
        self.notes += transcript.notes
        if template.preamble and text.startswith(template.preamble):
            body = text.removeprefix(template.preamble)
            preamble = encoder.encode(template.preamble)
            # A preamble with no words in it is the model's start of sequence, which every sample needs.
            if not encoder.words(preamble):
                return self._begun(text, roles, preamble).after(len(preamble))
            piece = self._begun(body, roles[len(template.preamble) :], self._start(preamble, body))
            return replace(piece, preamble=preamble)
        return self._begun(text, roles, encoder.bos)

    def _begun(self, text: str, roles: bytes, start: Sequence[int]) -> _Piece:
        rest = LongText(text, roles, self._encoder)
        return _Piece(*rest.next_stretch(), start, rest=None if rest.is_finished else rest)

    def _start(self, preamble: list[int], body: str) -> Sequence[int]:
        """Return what remains of a preamble without its system prompt: the BOS, unless each turn begins with it."""
        tokenizer = self._encoder.tokenizer
        if preamble[0] == tokenizer.bos_token_id and not body.startswith(tokenizer.bos_token):
            return preamble[:1]
        return self._encoder.bos

    def _image_sample(self, row: Row) -> Sample:
        transcript = transcribe(self._encoder.image_template, row.messages, row.tools)
        self.notes += transcript.notes
        text = transcript.text[: image_samples.usable_length(row, transcript.text, self._encoder, self._seq_len)]
        whole = image_samples.process(row, text, self._encoder, self._options)
        sample = image_samples.shorten(whole, self._encoder, self._seq_len)
        length = sample["input_ids"].shape[1]
        if length > self._seq_len:
            self.notes[_LONG_IMAGES] += 1
        bare_tokens, bare_roles = self._encoder.encode_roles(text, transcript.roles[: len(text)])
        unencoded = round((len(transcript.text) - len(text)) * len(bare_tokens) / max(1, len(text)))
        self._cut_for_good += whole["input_ids"].shape[1] - length + unencoded
        self.rows_used += 1
        self.images += len(row.images)
        roles = image_samples.roles_among_images(bare_tokens, bare_roles, whole["input_ids"][0].tolist())
        return Sample(sample, roles[:length])
