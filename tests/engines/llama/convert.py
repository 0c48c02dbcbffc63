"""Runs llama.cpp's converter: `python convert.py CONVERTER [--mmproj] SOURCE...` writes SOURCE/upstream.gguf.

It needs a process of its own, since it comes with another version of the `gguf` package.
"""

import runpy
import sys
from pathlib import Path


def main(converter, *arguments):
    sys.path[:0] = [converter, f"{converter}/gguf-py"]
    from conversion.base import ModelBase, TextModel

    # The converter recognises a tokenizer by a hash of its tokens, so it cannot know one that was trained for a test.
    TextModel.get_vocab_base_pre = lambda *_: "smollm"
    ModelBase.no_mtp = True  # the tiny models have no such layers
    options = [word for word in arguments if word.startswith("--")]
    for source in (word for word in arguments if word not in options):
        sys.argv = ["convert", source, "--outtype", "f32", "--outfile", str(Path(source) / "upstream.gguf"), *options]
        runpy.run_path(f"{converter}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
