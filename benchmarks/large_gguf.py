"""Times `quantize plan` for GGUF on the headers of two large models, in a new process, imports included.

The sizes are model-written from the models' names and transformers' defaults, and are not the releases' own.
Each is planned with a tokenizer of bytes, and then with a made-up one of its full size: a GGUF plan checks each token.
"""

import compileall
import string
import sys
import tempfile
from itertools import chain, islice, product
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import calibrators
import quantize
from benchmarks.commands import seconds
from benchmarks.common import parser, print_table
from tests.formats.gguf_models import save_tokenizer
from tests.headers import meta_shapes, save_headers

LIMIT_SECONDS = 10
_FEWEST_TOKENS = 260
_QWEN4 = {"num_experts": 256, "num_experts_per_tok": 8, "output_gate_type": "sigmoid", "ple_layer_ids": [2]}
_QWEN4 |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048}
_QWEN4 |= {"indexer_compress_ratio": 4, "eos_token_id": 2, "partial_rotary_factor": 0.25}
_GEMMA4 = {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
MODELS = {"Qwen4-35B-A3B": ("qwen4_exp_text", _QWEN4), "Gemma 4 26B-A4B": ("gemma4_text", _GEMMA4)}
_SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 512}
MODELS["A tiny Llama, which shows the start-up"] = ("llama", _SMALL)


def tokenizer(size: int) -> Tokenizer:
    """Return a byte-level BPE whose tokens are the shortest runs of letters, each with one merge."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    runs = chain.from_iterable(product(string.ascii_lowercase, repeat=length) for length in (2, 3, 4))
    words = list(map("".join, islice(runs, size - len(tokens))))
    ids = {token: index for index, token in enumerate(tokens + words)}
    made = Tokenizer(models.BPE(ids, [(word[:-1], word[-1]) for word in words]))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return made


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--recipe", default="gguf_q4_k_m")
    command, rows, slowest = f"quantize plan recipe={options.parse_args().recipe} model=MODEL", [], 0.0
    for package in (quantize, calibrators):  # as pip does when it installs them
        compileall.compile_dir(package.__path__[0], quiet=2)
    for name, (model_type, sizes) in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            config = transformers.AutoConfig.for_model(model_type, **sizes)
            shapes = meta_shapes(config)
            integers = {tensor: "I64" for tensor in shapes if ".ple_embedding." in tensor and "shard" not in tensor}
            folder = save_headers(Path(scratch, "model"), shapes, config, integers)
            times = []
            for size in (_FEWEST_TOKENS, config.vocab_size):
                save_tokenizer(folder, tokenizer(size))
                times.append(seconds(command, str(folder), Path(scratch)))
        rows.append((name, f"{len(shapes):,}", *(f"{wall:.1f} ({cpu:.1f})" for wall, cpu in times)))
        slowest = max(slowest, *(cpu for _, cpu in times))
    print_table(("Model", "Tensors", "Seconds (and CPU seconds)", "With a full tokenizer"), rows)
    sys.exit(f"A plan of headers took over {LIMIT_SECONDS} CPU seconds." if slowest > LIMIT_SECONDS else 0)


if __name__ == "__main__":
    main()
