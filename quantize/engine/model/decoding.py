"""Decodes several prompts together with a transformers model, so that each weight is decoded once for each step."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

PROMPTS_AT_ONCE, LONGEST_ANSWER = 32, 384  # when a model writes its own calibration text


class Decoder:
    """A decoder is called with the prompts, then with each row's next token, and gives logits `[rows, vocabulary]`.

    It does not use `generate`, which would apply the penalties and processors of the model's own generation config.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None
        self._ids = self._mask = torch.empty(0, dtype=torch.long, device=model.device)
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"  # transformers renamed it

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these rows alone."""
        kept = self._ids.new_tensor(rows)
        self._ids, self._mask = self._ids[kept], self._mask[kept]
        if hasattr(self._cache, "reorder_cache"):
            self._cache.reorder_cache(kept)
        else:
            self._cache = None

    def last(self, tokens: Sequence[int], count: int) -> Tensor:
        """Return the logits `[count, vocabulary]` after the last tokens of one sequence. The rows are left alone."""
        options = {"logits_to_keep": count} if "logits_to_keep" in self._accepted else {}
        return self._model(input_ids=self._ids.new_tensor([tokens]), use_cache=False, **options).logits[0, -count:]

    def __call__(self, rows: Sequence[Sequence[int]]) -> Tensor:
        width = max(map(len, rows))
        ids = self._ids.new_tensor([[row[0]] * (width - len(row)) + list(row) for row in rows])
        mask = self._ids.new_tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
        self._ids, self._mask = torch.cat([self._ids, ids], -1), torch.cat([self._mask, mask], -1)
        ids = self._ids if self._cache is None else ids  # some recurrent models give no cache back
        optional = {"position_ids": (self._mask.cumsum(-1) - 1).clamp_(min=0)[:, -ids.shape[1] :], "logits_to_keep": 1}
        options = {name: value for name, value in optional.items() if name in self._accepted}
        options[self._cache_name] = self._cache
        output = self._model(input_ids=ids, attention_mask=self._mask, use_cache=True, **options)
        self._cache = getattr(output, self._cache_name, None)
        return output.logits[:, -1]
