"""A tiny model of each family that the gguf export takes, with tokenizers that have merges."""

from functools import cache
from importlib.resources import files

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests import tiny, variations

TEXT = (files("quantize.data.builtin") / "corpus/v1/scoring/prose.txt").read_text("utf-8")[:1500]
WORDS = 512
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": WORDS, "head_dim": 64}
_EXPERTS = _WIDE | {"moe_intermediate_size": 256}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 10000.0}
_QWEN3_5 = _EXPERTS | {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "head_dim": 32}
_NO_HEAD_SIZE = {key: value for key, value in _WIDE.items() if key != "head_dim"}
_GRANITE = _NO_HEAD_SIZE | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.06}
# By case: the architecture in `tiny`, and its changes.
CASES = {
    "llama": (
        "llama",
        _WIDE | {"rope_parameters": _LLAMA3 | {"rope_theta": 5e4, "original_max_position_embeddings": 64}},
    ),
    "mistral": ("mistral", _WIDE | {"sliding_window": None}),
    "mixtral": ("mixtral", _WIDE),
    "qwen2": ("qwen2", _NO_HEAD_SIZE | {"rope_parameters": _YARN, "tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2_moe", _NO_HEAD_SIZE | {"moe_intermediate_size": 256}),
    "qwen3": ("qwen3", _WIDE | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN3_5),
    "gemma3": ("gemma3", _WIDE | {"num_hidden_layers": 6, "query_pre_attn_scalar": 64}),
    "granite": ("granite", _GRANITE | {"logits_scaling": 2.0, "attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", _GRANITE | {"tie_word_embeddings": True}),
    "gpt_oss": ("gpt_oss", _WIDE | {"rope_parameters": _YARN}),
    "deepseek_v3": (
        "deepseek_v3",
        _NO_HEAD_SIZE
        | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "n_group": 2, "num_experts_per_tok": 2},
    ),
}
_SIZES = {"hidden_size": 256, "vocab_size": WORDS}
CASES |= {
    name: (architecture, _SIZES | usual)
    for name, (architecture, usual) in variations.FAMILIES.items()
    if name not in CASES
}
CASES["qwen4"][1].update(_QWEN3_5)
# As the families' own tokenizer.json files spell them.
_ENDS = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT4 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _ENDS
_UP, _LOW, _TAIL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = rf"[^\r\n\p{{L}}\p{{N}}]?{_UP}*{_LOW}+{_TAIL}|[^\r\n\p{{L}}\p{{N}}]?{_UP}+{_LOW}*{_TAIL}|\p{{N}}{{1,3}}"
_O200K += r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _ENDS
_QWEN = _GPT4.replace("{1,3}", "")
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
)
PATTERNS = {
    "llama-bpe": [_GPT4],
    "dbrx": [_GPT4],
    "qwen2": [_QWEN],
    "qwen35": [_QWEN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")],
    "gpt-4o": [_O200K],
    "tekken": [_O200K.replace(_TAIL, "").replace("{1,3}", "")],
    "deepseek-v3": [r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", _DEEPSEEK + _ENDS],
}
SPLITTERS = (*PATTERNS, "gpt-2", "smollm", "default", "default, no prefix")
TOKENIZERS = {"llama": "llama-bpe", "mistral": "default", "gemma3": "default, no prefix", "qwen3_5_moe": "qwen35"}
TOKENIZERS |= {
    "gpt_oss": "gpt-4o",
    "deepseek_v3": "deepseek-v3",
    "qwen2": "qwen2",
    "granite": "dbrx",
    "mixtral": "tekken",
}
_SPECIAL = ["<pad>", "<s>", "</s>"]


def corpus():
    folder = files("quantize.data.builtin") / "corpus/v1/scoring"
    return [file.read_text("utf-8") for file in sorted(folder.iterdir(), key=str)]


@cache
def tokenizer(splitter, words=WORDS - 8):
    if splitter.startswith("default"):
        return _sentencepiece(words, has_prefix=splitter == "default")
    made = Tokenizer(models.BPE(ignore_merges=splitter in ("llama-bpe", "tekken")))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS.get(splitter, ())]
    steps += [pre_tokenizers.Digits(individual_digits=True)] * (splitter == "smollm")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitter not in PATTERNS)
    # Trained without the splitting, it has merges that only the right splitting leaves unused.
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": _SPECIAL, "initial_alphabet": as_bytes.alphabet(), "show_progress": False}
    made.train_from_iterator(_lines(), trainers.BpeTrainer(vocab_size=words, max_token_length=6, **options))
    made.pre_tokenizer, made.decoder = pre_tokenizers.Sequence([*steps, as_bytes]), decoders.ByteLevel()
    return _starting(made) if splitter == "llama-bpe" else made


def _lines():
    return [line for text in corpus() for line in text.splitlines(keepends=True)]


def _sentencepiece(words, has_prefix):
    """As transformers converts one: every way to make a token is a merge, in the tokens' order."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=words - 260, limit_alphabet=70, show_progress=False)
    trained.train_from_iterator([line.strip() for line in _lines()], trainer)
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    vocabulary = {
        token: index for index, token in enumerate([*_SPECIAL, "<unk>", *(f"<0x{b:02X}>" for b in range(256)), *pieces])
    }
    merges = [(p[:cut], p[cut:]) for p in pieces for cut in range(1, len(p)) if {p[:cut], p[cut:]} <= vocabulary.keys()]
    made = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    made.add_special_tokens([*_SPECIAL, "<unk>"])
    made.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * has_prefix, normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return _starting(made)


def _starting(made):
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return made


def save_tokenizer(folder, made):
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    wrapped.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    wrapped.save_pretrained(folder)


def save(folder, case, **changes):
    name, usual = CASES[case]
    model = tiny.build(name, **usual | changes)
    # Gemma 4 leaves the scale of attention to these. At 1, noise of 0.5% in the weights moves the logits by 20%.
    for key, weight in model.named_parameters():
        if case.startswith("gemma4") and key.endswith("q_norm.weight"):
            weight.data *= len(weight) ** -0.5
    variations.save_model(model, folder, case)
    save_tokenizer(folder, tokenizer(TOKENIZERS.get(case, "smollm")))
    return folder


def save_varied(folder, family, variation):
    variations.save(folder, family, variation, vocab_size=WORDS)
    save_tokenizer(folder, tokenizer(TOKENIZERS.get(family, "smollm")))
    return folder
