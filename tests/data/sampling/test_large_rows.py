"""Rows and images that are far larger than a sample."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from quantize.data import Encoder
from quantize.data.fields import values
from quantize.data.roles import Role
from quantize.data.rows import ImageSource
from quantize.data.sampling import image_decoding, long_text
from quantize.data.sampling.image_decoding import open_images
from quantize.data.sampling.image_samples import roles_among_images
from quantize.errors import QuantizeError
from tests.data.helpers import byte_encoder, draw, jsonl, real_folder, texts

WORDS = " ".join(f"word{number * 7919 % 1009} é漢,\n" for number in range(400))


def test_a_long_conversation_is_encoded_only_as_far_as_it_is_used(tmp_path, encoder, monkeypatch):
    lengths, encode_roles = [], encoder.encode_roles
    monkeypatch.setattr(encoder, "encode_roles", lambda *given: lengths.append(len(given[0])) or encode_roles(*given))
    samples = draw(encoder, 2, 64, path=jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "response": "abc " * 2**18}]))
    assert texts(samples, encoder)[0].startswith("<s><t>user:q</t><t>assistant:abc abc")
    assert sum(lengths) < 2**17
    assert samples.record["tasks"]["data"]["tokens"]["cut"] == pytest.approx(2**20, rel=0.01)


def test_stretches_give_the_samples_of_the_whole_text(tmp_path, monkeypatch):
    """This tokenizer puts a space before each text, as SentencePiece does, which would show at a seam."""
    byte_encoder(tmp_path / "model")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = Tokenizer.from_file(str(tmp_path / "model/tokenizer.json")).decoder
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "<t>", "</t>"]
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, special_tokens=special)
    tokenizer.train_from_iterator([WORDS], trainer)
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    encoder, path = Encoder(tmp_path / "model"), jsonl(tmp_path / "a.jsonl", [{"prompt": WORDS, "response": WORDS}])
    whole = draw(encoder, 1000, 64, path=path).record
    monkeypatch.setattr(long_text, "STRETCH_CHARACTERS", 101)
    assert draw(encoder, 1000, 64, path=path).record == whole and whole["samples"] > 20


def test_image_tokens_are_found_in_a_long_text():
    text = [7, 8] * 50_000
    roles = roles_among_images([*text, 1, *text], b"\2" * 100_001 + b"\3" * 100_000, [*text, 4, 5, 5, *text])
    assert roles == b"\2" * 100_000 + bytes([Role.IMAGE]) * 3 + b"\3" * 100_000


def saved(image, kind="PNG", **options):
    image.save(out := io.BytesIO(), kind, **options)
    return ImageSource("a", out.getvalue())


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("factor", [1, 4])
def test_an_image_is_upright_and_shrunk_if_it_is_large(monkeypatch, kind, factor):
    monkeypatch.setattr(image_decoding, "_MOST_PIXELS", 128 * 64 // factor**2)
    monkeypatch.setattr(image_decoding, "_STRIP_PIXELS", 1000)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    source = saved(Image.linear_gradient("L").resize((128, 64)).convert("RGB"), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(source.content))).reduce(factor)
    (image,) = open_images([source], "here")
    assert image.size == (64 // factor, 128 // factor)
    np.testing.assert_allclose(np.array(image), np.array(expected), atol=0 if factor == 1 else 2)


def test_transparency_is_white_and_sixteen_bit_grey_is_grey():
    clear = saved(Image.new("P", (4, 4), 0), transparency=0)
    grey = saved(Image.new("I;16", (4, 4), 100 * 257))
    assert [image.getpixel((0, 0)) for image in open_images([clear, grey], "here")] == [(255,) * 3, (100,) * 3]


def test_the_images_of_a_row_share_a_limit(monkeypatch):
    monkeypatch.setattr(image_decoding, "_MOST_PIXELS_IN_A_ROW", 64 * 64)
    assert [image.size for image in open_images([saved(Image.new("L", (64, 64)))] * 4, "here")] == [(32, 32)] * 4


def test_an_image_that_cannot_be_held_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(image_decoding, "_MOST_BYTES_TO_DECODE", 100 * 100)
    monkeypatch.setattr(image_decoding, "_on_white", None)
    for source in (saved(Image.new("RGB", (60, 60))), saved(Image.new("L", (60, 60)), "JPEG", progressive=True)):
        with pytest.raises(QuantizeError, match="here: the image is too large to decode"):
            open_images([source], "here")
    with pytest.raises(QuantizeError, match="is 1 x 600 pixels"):
        open_images([saved(Image.new("L", (1, 600)))], "here")


PEAK = """
import sys
from quantize.data import Encoder
from tests.data.helpers import draw
draw(Encoder(sys.argv[1]), 8, 512, path=sys.argv[2])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_huge_rows_and_images_take_under_one_and_a_half_gibibytes(tmp_path):
    huge = WORDS * (15_000_000 // len(WORDS) // 2)
    Image.new("1", (13_000, 13_000)).save(tmp_path / "a.png")
    rows = [{"prompt": "q", "response": huge}, {"image": "a.png", "prompt": "q", "response": huge}]
    model = real_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    command = [sys.executable, "-c", PEAK, model, jsonl(tmp_path / "a.jsonl", rows)]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) < 1.5 * 2**20


def test_a_cell_in_pythons_spelling_with_very_many_items_is_not_parsed():
    assert values.parse("{'a': [" + "1," * 1000 + "]}") == {"a": [1] * 1000}
    assert values.parse("{'a': [" + "1," * 2**19 + "]}") is None
