"""The one place that decides a model's tokenizer, chat templates and stop tokens."""

from quantize.tokens.model_tokens import ModelTokens, read_tokens
from quantize.tokens.served import corrected_files, has_tokenizer, tokenizer_warnings

__all__ = ["ModelTokens", "corrected_files", "has_tokenizer", "read_tokens", "tokenizer_warnings"]
