"""The patterns by which llama.cpp splits text before it looks for a byte-level vocabulary's tokens."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, pre_tokenizers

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
_NO_HAN = (word.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") for word in _CASED)
_KIMI = "|".join([r"\p{Han}+", *(f"{word}{_CONTRACTIONS}?" for word in _NO_HAN), r"\p{N}{1,3}", rf"{_SIGNS}[\r\n]*"])
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]  # applied in turn
    aliases: tuple[str, ...] = ()  # llama.cpp's other names for it
    later_aliases: tuple[str, ...] = ()  # names that mean it only in builds after 9222, and so are never chosen
    ignores_merges: bool = False  # whether a piece that is a token is taken whole
    departure: str | None = None  # what llama.cpp's form of the patterns does, and they do not

    def pre_tokenizer(self) -> Any:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_AT_MARKS = "splits words at combining marks, as in Hindi"
_AT_MARKS_EARLIER = f"{_AT_MARKS} (in build 9222; later ones do not)"
SPLITTERS = {
    "gpt-2": Splitter((_GPT2,), ("phi-2", "mpt", "olmo", "granite-docling")),
    "smollm": Splitter((r"\p{N}", _GPT2), ("refact", "starcoder", "command-r")),
    "llama-bpe": Splitter((_LLAMA3,), ("llama3", "llama-v3", "falcon3", "lfm2"), ("glm4", "glm5"), ignores_merges=True),
    "dbrx": Splitter((_LLAMA3,), ("smaug-bpe", "chatglm-bpe")),
    "qwen2": Splitter((_LLAMA3.replace("{1,3}", ""),), ("deepseek-r1-qwen", "stablelm2")),
    "qwen35": Splitter((_QWEN35,)),
    "gpt-4o": Splitter((_GPT4O,), ("llama4", "minimax-m2"), departure=_AT_MARKS_EARLIER),
    "tekken": Splitter((_TEKKEN,), (), ("pixtral",), ignores_merges=True, departure=_AT_MARKS_EARLIER),
    "deepseek-v3": Splitter(_DEEPSEEK),
    "kimi-k2": Splitter((f"{_KIMI}|{_SPACES}",), departure=f"{_AT_MARKS}, and joins the words of camelCase"),
}


def splitter_named(name: object) -> Splitter | None:
    named = (each for key, each in SPLITTERS.items() if name in (key, *each.aliases, *each.later_aliases))
    return next(named, None)


def name_of_splitter(pre_tokenizer: Any, ignores_merges: bool) -> str:
    """Return llama.cpp's name for how `pre_tokenizer` splits text, or raise ValueError.

    Tokenizers spell one pattern in many ways, so they are told apart by how they split a probe text.
    """

    def split(steps: Any) -> list[str]:
        return [piece for piece, _ in steps.pre_tokenize_str(probes.WHOLE)]

    pieces = split(pre_tokenizer)
    if alike := [name for name, splitter in SPLITTERS.items() if pieces == split(splitter.pre_tokenizer())]:
        return min(alike, key=lambda name: SPLITTERS[name].ignores_merges != ignores_merges)
    raise ValueError(
        f"its pre-tokenizer is none of those known to split as llama.cpp's do ({', '.join(SPLITTERS)}). "
        "If llama.cpp has a name for it, give that as export.pre_tokenizer"
    )
