"""Runs llama.cpp's converter on tiny models: `python convert.py CONVERTER SOURCE...` writes SOURCE/upstream.gguf.

It needs a process of its own, since it comes with another version of the `gguf` package.
"""

import runpy
import sys
from pathlib import Path


def main(converter, *sources):
    sys.path[:0] = [converter, f"{converter}/gguf-py"]
    from conversion.base import ModelBase, TextModel

    # The converter recognises a tokenizer by a hash of its tokens, so it cannot know one that was trained for a test.
    TextModel.get_vocab_base_pre = lambda *_: "smollm"
    ModelBase.no_mtp = True  # the tiny models have no such layers
    for source in sources:
        sys.argv = ["convert", source, "--outtype", "f32", "--outfile", str(Path(source) / "upstream.gguf")]
        runpy.run_path(f"{converter}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
