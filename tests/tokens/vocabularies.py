"""Small tokenizers, saved in the ways in which published models have them."""

import io
import json
from functools import cache

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer

from tests import tiny
from tests.formats import gguf_models

ROWS = 1024
TEXT = "Hello world, it's 12345 o'clock.\n\n    def f(x):\n            return  x * 2  # Привет 中文 🙂\n  7 and so on"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
HI = [{"role": "user", "content": "hi"}]


def write_json(path, content):
    path.write_text(json.dumps(content))


def bare_model(folder, name="llama", rows=ROWS):
    """A model with no tokenizer."""
    tiny.build(name, vocab_size=rows, num_hidden_layers=1).save_pretrained(folder)
    return folder


def config_alone(folder, model_type="llama"):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", {"model_type": model_type})
    return folder


def trained(splitter="llama-bpe", special=(), added=()):
    """A copy that the test may change, with 504 tokens and then those given."""
    tokenizer = Tokenizer.from_str(gguf_models.tokenizer(splitter).to_str())
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    return tokenizer


def save(folder, tokenizer, **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | SPECIAL | settings)
    return folder


@cache
def _sentencepiece_bytes(**options):
    """Like Llama 2's, it has runs of spaces with low ids and the lowest score."""
    as_llama = {"model_type": "bpe", "byte_fallback": True, "split_digits": True, "character_coverage": 0.99}
    as_llama |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in gguf_models.corpus() for line in text.splitlines()),
        model_writer=(file := io.BytesIO()),
        vocab_size=900,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        **as_llama | options,
    )
    proto = ModelProto.FromString(file.getvalue())
    for piece in proto.pieces:
        if len(piece.piece) > 1 and not piece.piece.strip("▁"):
            piece.score = -1e9
    return proto.SerializeToString()


def save_sentencepiece(folder, settings=None, **options):
    """Write tokenizer.model alone, and return SentencePiece's own tokenizer."""
    (folder / "tokenizer.model").write_bytes(content := _sentencepiece_bytes(**options))
    if settings is not None:
        write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"} | SPECIAL | settings)
    return sentencepiece.SentencePieceProcessor(model_proto=content)


def save_merges(folder, splitter, tokenizer_class):
    """Write vocab.json and merges.txt alone, and return the tokenizer that they come from."""
    (tokenizer := trained(splitter)).model.save(str(folder))
    settings = {"tokenizer_class": tokenizer_class, "unk_token": "<pad>", "pad_token": "<pad>"}
    write_json(folder / "tokenizer_config.json", settings | SPECIAL)
    return tokenizer


def plain_ids(tokenizer, text=TEXT):
    return tokenizer.encode(text, add_special_tokens=False).ids
