"""Runs llama.cpp's converter: `python convert.py CONVERTER [--mmproj] SOURCE...` writes SOURCE/upstream.gguf.

It needs a process of its own, since it comes with another version of the `gguf` package. Words in a source's name tell
it more: `with-mtp`, `only-mtp` and `as-written`.
"""

import multiprocessing
import runpy
import sys
from pathlib import Path


def convert(converter, source, options):
    from conversion import base

    # The converter recognises a tokenizer by a hash of its tokens, so it cannot know one that was trained for a test.
    base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
    base.ModelBase.no_mtp = "with-mtp" not in source.name and "only-mtp" not in source.name
    options = [*options, *["--mtp"] * ("only-mtp" in source.name)]
    if "as-written" in source.name:
        base.AutoConfig = None  # so it reads config.json itself. It mistakes what transformers 5.21 makes of some
        as_usual = base.TextModel.prepare_metadata

        def with_plain_vocabulary(model, *given, **named):
            """Some families' vocabularies are read in ways of their own, which test_vocabularies.py has."""
            model.set_vocab = model._set_vocab_gpt2
            as_usual(model, *given, **named)

        base.TextModel.prepare_metadata = with_plain_vocabulary
    sys.argv = ["convert", str(source), "--outtype", "f32", "--outfile", str(source / "upstream.gguf"), *options]
    runpy.run_path(f"{converter}/convert_hf_to_gguf.py", run_name="__main__")


def main(converter, *arguments):
    """Give each source a fork, since one family changes the converter's tables of names for the next."""
    sys.path[:0] = [converter, f"{converter}/gguf-py"]
    from conversion import base  # noqa: F401
    from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: F401  # once, for all forks

    options, failed = [word for word in arguments if word.startswith("--")], []
    for source in (Path(word) for word in arguments if word not in options):
        fork = multiprocessing.get_context("fork").Process(target=convert, args=(converter, source, options))
        fork.start()
        fork.join()
        failed += [source.name] * bool(fork.exitcode)
    sys.exit(f"Not converted: {failed}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
