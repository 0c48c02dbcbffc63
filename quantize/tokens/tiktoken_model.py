"""Kimi's vocabulary as a tokenizer of the `tokenizers` library.

It comes as tiktoken's ranks, beside code that holds the pattern by which text is split. That code is parsed, not run.
"""

import ast
import base64
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

_FILE, _PATTERN_NAME = "tiktoken.model", "pat_str"


def convert(folder: Path) -> Tokenizer | None:
    """Return the folder's tokenizer without its added tokens, or None if it is not of this kind."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    code = folder.glob("tokeniz*.py") if (folder / _FILE).is_file() else ()
    patterns = {pattern for pattern in map(_pattern_in, code) if pattern}
    if len(patterns) != 1:
        return None
    signs = bytes_to_unicode()
    lines = (line.split() for line in (folder / _FILE).read_bytes().splitlines() if line.strip())
    ids = {"".join(signs[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in lines}
    cuts = ((token[:cut], token[cut:]) for token in sorted(ids, key=ids.__getitem__) for cut in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(*patterns), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([split, as_bytes]), decoders.ByteLevel()
    return tokenizer


def _pattern_in(code: Path) -> str | None:
    """Return the pattern that the code assigns, if it is a literal or literals that are joined."""
    for node in ast.walk(ast.parse(code.read_bytes())):
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(str(pattern))) if name == _PATTERN_NAME:
                return pattern
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [ast.List(parts)])
            ) if name == _PATTERN_NAME and all(isinstance(part, ast.Constant) for part in parts):
                return "|".join(map(ast.literal_eval, parts))
    return None
