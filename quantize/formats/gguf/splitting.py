"""The patterns by which llama.cpp splits text before it looks for a byte-level vocabulary's tokens."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

from quantize.tokens import probes

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_LLAMA3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_QWEN35 = rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_GPT4O = "|".join([*(f"{word}{_CONTRACTIONS}?" for word in _CASED), r"\p{N}{1,3}", rf"{_SIGNS}[\r\n/]*", _SPACES])
_TEKKEN = "|".join([*_CASED, r"\p{N}", rf"{_SIGNS}[\r\n/]*", _SPACES])
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]  # applied in turn
    aliases: tuple[str, ...] = ()  # llama.cpp's other names for it
    ignores_merges: bool = False  # whether a piece that is a token is taken whole
    splits_at_marks: bool = False  # llama.cpp's form of the patterns does not count combining marks as letters

    def pre_tokenizer(self) -> Any:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


SPLITTERS = {
    "gpt-2": Splitter((_GPT2,), ("phi-2", "mpt", "olmo")),
    "smollm": Splitter((r"\p{N}", _GPT2), ("refact", "starcoder", "command-r")),
    "llama-bpe": Splitter((_LLAMA3,), ("llama3", "llama-v3", "falcon3"), ignores_merges=True),
    "dbrx": Splitter((_LLAMA3,), ("smaug-bpe",)),
    "qwen2": Splitter((_LLAMA3.replace("{1,3}", ""),), ("deepseek-r1-qwen", "stablelm2")),
    "qwen35": Splitter((_QWEN35,)),
    "gpt-4o": Splitter((_GPT4O,), ("llama4",), splits_at_marks=True),
    "tekken": Splitter((_TEKKEN,), ignores_merges=True, splits_at_marks=True),
    "deepseek-v3": Splitter(_DEEPSEEK),
}


def splitter_named(name: object) -> Splitter | None:
    return next((splitter for key, splitter in SPLITTERS.items() if name in (key, *splitter.aliases)), None)


def name_of_splitter(backend: Tokenizer) -> str:
    """Return llama.cpp's name for how `backend` splits text, or raise ValueError.

    Tokenizers spell one pattern in many ways, so they are told apart by how they split a probe text.
    """

    def split(pre_tokenizer: Any) -> list[str]:
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(probes.WHOLE)] if pre_tokenizer else []

    pieces = split(backend.pre_tokenizer)
    for name, splitter in SPLITTERS.items():
        # gpt-4o's vocabulary comes from tiktoken, where merging a piece that is a token always gives that token.
        merges_alike = name == "gpt-4o" or splitter.ignores_merges == backend.model.ignore_merges
        if merges_alike and pieces == split(splitter.pre_tokenizer()):
            return name
    raise ValueError(
        f"its pre-tokenizer is none of those known to split as llama.cpp's do ({', '.join(SPLITTERS)}). "
        "If llama.cpp has a name for it, give that as export.pre_tokenizer"
    )
