"""Runs libmtmd on a picture: `python encode_picture.py LIBRARIES MODEL PROJECTOR PIXELS.npy OUT.npy WIDTH`.

No program of llama.cpp prints whole embeddings. This has a process of its own, since llama.cpp aborts at a fault.
"""

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np

_IMAGE_CHUNK = 1
_SPARE = ("later fields", ctypes.c_char * 256)  # a large structure is passed in memory, so more of it does no harm


def structure(*fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": [field for field in fields if field]})


def call(function, result, *arguments):
    function.restype = result
    returned = function(*arguments)
    assert result is not c_void_p or returned, f"{function.__name__} has failed"
    return c_void_p(returned) if result is c_void_p else returned


def main(libraries, model_file, projector, pixels_file, out, width):
    llama, mtmd = (ctypes.CDLL(str(Path(libraries) / f"lib{name}.so")) for name in ("llama", "mtmd"))
    is_newer = hasattr(mtmd, "mtmd_support_audio_stream")  # than build 9222
    call(llama.llama_backend_init, None)
    loading = call(llama.llama_model_default_params, structure(("first", c_void_p), _SPARE))
    model = call(llama.llama_model_load_from_file, c_void_p, model_file.encode(), loading)
    start = (("use_gpu", c_bool), is_newer and ("device", c_void_p), ("print_timings", c_bool), ("threads", c_int))
    rest = (("markers", c_char_p * 2), ("flash_attention", c_int), ("warm_up", c_bool), ("tokens", c_int * 2))
    options = call(mtmd.mtmd_context_params_default, structure(*start, *rest, _SPARE))
    options.threads, options.flash_attention, options.warm_up = 1, 0, False
    options.tokens[:] = 1, 256  # the least and the most for a picture, so that a small one is not enlarged
    context = call(mtmd.mtmd_init_from_file, c_void_p, projector.encode(), model, options)

    pixels, marker = np.load(pixels_file), call(mtmd.mtmd_default_marker, c_char_p)
    bitmap = call(mtmd.mtmd_bitmap_init, c_void_p, pixels.shape[1], pixels.shape[0], pixels.tobytes())
    text = structure(("text", c_char_p), is_newer and ("length", c_size_t), ("add", c_bool), ("parse", c_bool))()
    text.text, text.length, text.parse = marker, len(marker), True
    chunks = call(mtmd.mtmd_input_chunks_init, c_void_p)
    assert not call(mtmd.mtmd_tokenize, c_int, context, chunks, ctypes.byref(text), ctypes.byref(bitmap), c_size_t(1))
    count = call(mtmd.mtmd_input_chunks_size, c_size_t, chunks)
    parts = (call(mtmd.mtmd_input_chunks_get, c_void_p, chunks, c_size_t(index)) for index in range(count))
    # Where there are tiles, the whole picture comes last.
    *_, image = (part for part in parts if call(mtmd.mtmd_input_chunk_get_type, c_int, part) == _IMAGE_CHUNK)
    assert not call(mtmd.mtmd_encode_chunk, c_int, context, image)
    shape = call(mtmd.mtmd_input_chunk_get_n_tokens, c_size_t, image), int(width)
    np.save(out, np.ctypeslib.as_array(call(mtmd.mtmd_get_output_embd, ctypes.POINTER(ctypes.c_float), context), shape))


if __name__ == "__main__":
    main(*sys.argv[1:])
