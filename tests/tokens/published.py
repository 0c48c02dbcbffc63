"""Small vocabularies, each saved in the form in which one family's is published. Each returns its true tokenizer."""

import base64
import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from quantize.tokens import read_tokens
from tests.formats import gguf_models
from tests.formats.gguf_models import PATTERNS
from tests.tokens.vocabularies import save, trained, write_json

_UP, _LOW = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _TAIL = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI = [r"[\p{Han}]+", f"{_LEAD}{_UP}*{_LOW}+{_TAIL}", f"{_LEAD}{_UP}+{_LOW}*{_TAIL}", r"\p{N}{1,3}"]
KIMI += [r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
GEMMA_4_TOKENS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>"]
_AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def _saved(folder, tokenizer, **settings):
    save(folder, tokenizer, **settings)
    return tokenizer


def _unframed(tokenizer):
    tokenizer.post_processor = processors.ByteLevel()
    return tokenizer


def _inverted(splitter, **options):
    """The pattern names what is kept, as in the vocabularies that were converted from tiktoken's by others."""
    tokenizer = trained(splitter, **options)
    split = pre_tokenizers.Split(Regex(*PATTERNS[splitter]), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, _AS_BYTES])
    return tokenizer


def _ranked(pattern):
    """Return a tokenizer with no added tokens and the bytes first, and each token's bytes in base 64."""
    signs, model = bytes_to_unicode(), json.loads(gguf_models.tokenizer("qwen2").to_str())["model"]
    tokens = [*(signs[byte] for byte in range(256)), *dict.fromkeys("".join(pair) for pair in model["merges"])]
    ids, byte_of = {token: index for index, token in enumerate(tokens)}, {sign: byte for byte, sign in signs.items()}
    merges = [(t[:cut], t[cut:]) for t in tokens for cut in range(1, len(t)) if t[:cut] in ids and t[cut:] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), _AS_BYTES])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, [base64.b64encode(bytes(byte_of[sign] for sign in token)).decode() for token in tokens]


def gemma_4(folder):
    tokenizer = trained("default, no prefix", special=GEMMA_4_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return _saved(folder, tokenizer, tokenizer_class="GemmaTokenizer")


def kimi(folder):
    tokenizer, ranks = _ranked("|".join(KIMI))
    (folder / "tiktoken.model").write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(ranks)))
    code = f"raise SystemExit('it was run')\n\nclass TikTokenTokenizer:\n    pat_str = '|'.join({KIMI!r})\n"
    (folder / "tokenization_kimi.py").write_text(code)
    added = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 5: "<|im_user|>"}  # it leaves gaps
    tokenizer.add_special_tokens([added.get(offset, f"<|reserved_{offset}|>") for offset in range(6)])
    settings = {"bos_token": "[BOS]", "eos_token": "[EOS]", "tokenizer_class": "TikTokenTokenizer"}
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    listed = {str(len(ranks) + offset): {"content": text, "special": True} for offset, text in added.items()}
    write_json(folder / "tokenizer_config.json", settings | {"added_tokens_decoder": listed})
    return tokenizer


def minimax_m2(folder):
    tokenizer = _inverted("gpt-4o", special=["[e~["])
    tokenizer.normalizer = normalizers.NFC()
    return _saved(folder, tokenizer, tokenizer_class="GPT2Tokenizer", eos_token="[e~[")


def llama_4(folder):
    tokenizer = trained("gpt-4o", special=["<|eot|>"])
    tokenizer.model.ignore_merges = True
    return _saved(folder, tokenizer, eos_token="<|eot|>")


def phi_3(folder):
    stripping = [AddedToken(text, rstrip=True, special=True) for text in ("</s>", "<|user|>", "<|end|>")]
    return _saved(folder, trained("default", special=["<|endoftext|>", *stripping]))


def phi_4(folder):
    """Its added tokens strip spaces too, but it lacks the tokens that llama.cpp needs in a model called Phi-3."""
    marks = [AddedToken(text, rstrip=True, lstrip=True, special=True) for text in ("<|im_start|>", "<|im_end|>")]
    return _saved(folder, _inverted("dbrx", special=marks), tokenizer_class="GPT2Tokenizer")


def _plain(splitter, is_framed=True, **settings):
    return lambda folder: _saved(folder, trained(splitter) if is_framed else _unframed(trained(splitter)), **settings)


# By family: how its tokenizer is saved, and the tokenizer and pre-tokenizer that the file must name.
FAMILIES = {
    "Gemma 4": (gemma_4, "gemma4 default"),
    "Qwen4": (_plain("qwen35", tokenizer_class="Qwen2Tokenizer"), "gpt2 qwen35"),
    "Qwen3-Next, Qwen3-VL": (_plain("qwen2", tokenizer_class="Qwen2Tokenizer"), "gpt2 qwen2"),
    "GLM, SmolLM3": (_plain("llama-bpe", is_framed=False), "gpt2 llama-bpe"),
    "Mistral 3, Nemotron-H": (_plain("tekken", tokenizer_class="LlamaTokenizerFast"), "gpt2 tekken"),
    "DeepSeek V3.2 and V4": (_plain("deepseek-v3", tokenizer_class="LlamaTokenizerFast"), "gpt2 deepseek-v3"),
    "Kimi K2.5": (kimi, "gpt2 kimi-k2"),
    "MiniMax M2": (minimax_m2, "gpt2 gpt-4o"),
    "Llama 4": (llama_4, "gpt2 gpt-4o"),
    "Granite 4, OLMo": (lambda to: _saved(to, _inverted("dbrx"), tokenizer_class="GPT2Tokenizer"), "gpt2 dbrx"),
    "Phi-3": (phi_3, "llama default"),
    "Phi-4": (phi_4, "gpt2 dbrx"),
    "LFM2": (_plain("dbrx"), "gpt2 dbrx"),
}


def tekken_alone(folder):
    """Mistral Small 3.2 has only this file. Its ids begin with those of the special tokens."""
    tokenizer, ranks = _ranked(*PATTERNS["tekken"])
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    sizes = {"num_vocab_tokens": len(ranks), "default_vocab_size": len(ranks) + 6, "default_num_special_tokens": 6}
    content = {
        "config": {"pattern": PATTERNS["tekken"][0], "version": "v11", **sizes},
        "vocab": [{"rank": rank, "token_bytes": token, "token_str": None} for rank, token in enumerate(ranks)],
        "special_tokens": [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)],
    }
    write_json(folder / "tekken.json", content)
    return lambda text: [1, *(index + len(names) for index in tokenizer.encode(text).ids)]


def tekken_beside_another_pattern(folder):
    """Mistral Small 3.1 also has a tokenizer.json, which has the same tokens and Llama 3's pattern."""
    encode = tekken_alone(folder)
    tokenizer = read_tokens(folder).tokenizer.backend_tokenizer
    tokenizer.pre_tokenizer = trained("llama-bpe").pre_tokenizer
    save(folder, tokenizer)
    return encode
