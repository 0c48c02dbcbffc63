"""The tokens at which llama.cpp ends an answer: those under three keys, and those whose text it knows."""

from collections.abc import Collection, Sequence

from gguf import Keys

from quantize.jsonfile import Json

KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
KNOWN_TEXTS = {
    *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOS]", "[EOT]", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|call|>", "<|calls|>", "<|flush|>", "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>"),
    *("<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"),
}


def known_by_text(tokens: Collection[str]) -> set[str]:
    """Return those of `tokens` at which llama.cpp stops without being told."""
    known = KNOWN_TEXTS.intersection(tokens)
    if {"<|return|>", "<|call|>"} <= known or {"<|calls|>", "<|flush|>"} <= known:
        known.discard("<|end|>")  # there it ends only a part of the answer, even under one of the keys
    if "<|tool_response>" in known:
        known.discard("</s>")
    return known


def stop_keys(stop_ids: Sequence[int], tokens: Sequence[str]) -> Json:
    """Return the keys that tell llama.cpp of `stop_ids`. The first id is EOS; then come those it would not know."""
    known = known_by_text(tokens)
    others = sorted(stop_ids[1:], key=lambda index: tokens[index] in known)
    return dict(zip(KEYS, [*stop_ids[:1], *others], strict=False))


def stop_ids_in(keys: Json, tokens: Sequence[str]) -> tuple[int, ...]:
    """Return the ids at which llama.cpp stops in a file with these keys."""
    known = known_by_text(tokens)
    exempt = KNOWN_TEXTS - known
    told = [keys[key] for key in KEYS if keys.get(key) in range(len(tokens)) and tokens[keys[key]] not in exempt]
    return tuple(dict.fromkeys([*told, *(index for index, token in enumerate(tokens) if token in known)]))
