"""The ways in which llama.cpp's tokens will differ from the source's."""

from collections.abc import Iterator

from quantize.errors import some
from quantize.formats.gguf.stop_tokens import known_by_text
from quantize.tokens import ModelTokens, probes
from quantize.tokens.model_tokens import pick_template
from quantize.tokens.rendering import render

_CHAT = [{"role": role, "content": probes.SENTENCE} for role in ("user", "assistant", "user")]
_KINDS_OF_TEXT = {
    probes.WORDS: "words with capitals, digits or other scripts",
    probes.SPACES: "line ends and runs of spaces",
    probes.MARKS: "words with combining marks, as in Hindi",
    probes.UNNORMALIZED: "text that the source normalizes, such as accents that are written apart from their letters",
    f" {probes.SENTENCE}": "text that begins with a space",
}
_AROUND_ADDED_TOKEN = ("a{}a", "a {} a", "a\n{}\na")


def chat_ids(tokens: ModelTokens, has_tools: bool = False) -> list[int]:
    """Return the ids of a short conversation, or none if there is no template that takes it."""
    source = pick_template(tokens.templates, has_tools)
    tools = [probes.TOOL] if has_tools else []
    return tokens.encode((source and render(tokens.tokenizer, source, _CHAT, tools, generation=True)) or "")


def differences(source: ModelTokens, stored: ModelTokens) -> Iterator[str]:
    """Yield a sentence for each difference. `stored` is what llama.cpp makes of the file."""
    if kinds := [kind for text, kind in _KINDS_OF_TEXT.items() if source.encode(text) != stored.encode(text)]:
        yield f"llama.cpp gives other tokens than the source for {', and for '.join(kinds)}."
    yield from _around_added_tokens(source, stored)
    yield from _in_the_frame(source, stored)
    added, names = source.tokenizer.get_added_vocab(), stored.tokenizer.get_vocab()
    if ordinary := [name for name in known_by_text(names) if name not in added and names[name] not in source.stop_ids]:
        yield f"llama.cpp takes {some(sorted(ordinary))} for a stop token, though to the source it is ordinary text."


def _around_added_tokens(source: ModelTokens, stored: ModelTokens) -> Iterator[str]:
    ids = set(source.tokenizer.get_added_vocab().values())
    names = [name for name, index in stored.tokenizer.get_added_vocab().items() if index in ids]
    texts = {name: [form.format(name) for form in _AROUND_ADDED_TOKEN] for name in names}
    differing = [name for name in names if any(source.encode(text) != stored.encode(text) for text in texts[name])]

    def gains_a_space(name: str) -> bool:
        return stored.encode(f"{name}a") == source.encode(f"{name} a") != source.encode(f"{name}a")

    spaced = list(filter(gains_a_space, differing))
    if spaced:
        yield (
            f"llama.cpp adds a space after each added token ({some(spaced)}), where the source does not, so chats get "
            "other tokens. With --override-kv tokenizer.ggml.add_space_prefix=bool:false it adds none there, and none "
            "before the first word of plain text."
        )
    if others := [name for name in differing if name not in spaced]:
        yield f"llama.cpp gives other tokens than the source for {some(others)}, or for the space beside them."


def _in_the_frame(source: ModelTokens, stored: ModelTokens) -> Iterator[str]:
    def spelled(tokens: ModelTokens, side: int) -> str:
        return "".join(tokens.tokenizer.convert_ids_to_tokens(list(tokens.frame[side]))) or "nothing"

    for side, place in enumerate(("before", "after")):
        if source.frame[side] != stored.frame[side]:
            yield (
                f"llama.cpp puts {spelled(stored, side)} {place} plain text, where transformers puts "
                f"{spelled(source, side)}."
            )
    before, after = stored.frame
    if (chat := chat_ids(source)) and before and tuple(chat[:1]) != before:
        yield f"llama.cpp begins each chat with the token {spelled(stored, 0)}, which the chat template leaves out."
    if chat and after:
        yield f"llama.cpp ends each chat's prompt with the token {spelled(stored, 1)}, which the template does not."
