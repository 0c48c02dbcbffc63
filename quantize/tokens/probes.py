"""The texts on which tokenizers are checked and compared."""

from typing import Any

# Every sound tokenizer gives this back, even one that folds case or knows no other script.
SENTENCE = "the cat sat on 3 mats and then ran home"
WORDS = (
    "Word camelCaseName HTTPServer it's IT'S we'll 'tis 7 42 1234567 3.14 x2y a_b-c (x).get ... /path// é Привет "
    "中文abcかなカナ한글。 €5 🙂🙂 !! The quick brown fox, understandably, jumped over thirty internationalists."
)
SPACES = "two  and   three spaces\n\n\tTab \r\n x ...\n/path//\n    1. item\n        return  2 !!\n\n  end \n"
MARKS = "नमस्ते दुनिया"
UNNORMALIZED = "e\u0301te\u0301 ½² ﬁ， \u00a0x"
# No Unicode normal form changes this, and it neither begins with a space nor holds an added token.
PLAIN = f"{WORDS} {SPACES}{MARKS}"
WHOLE = f"{PLAIN} {UNNORMALIZED} \n"

TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "Does it.",
        "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "How often."}}},
    },
}


def encode(tokenizer: Any, text: str) -> list[int]:
    """Return the ids that a tokenizer of transformers gives `text`, with none added."""
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def round_trip(tokenizer: Any) -> str:
    """Return what is left of `SENTENCE` after encoding and decoding."""
    return tokenizer.decode(encode(tokenizer, SENTENCE), clean_up_tokenization_spaces=False).strip()


def pieces(backend: Any) -> list[str]:
    """Return the pieces of `WHOLE` within which a `tokenizers.Tokenizer` looks for tokens."""
    text = backend.normalizer.normalize_str(WHOLE) if backend.normalizer else WHOLE
    return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
