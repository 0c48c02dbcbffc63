import io

import pytest
import torch
from PIL import Image

from quantize.data import Encoder
from quantize.errors import QuantizeError
from tests.data.helpers import draw, jsonl, real_folder

ONE_TILE = {"do_image_splitting": False}


@pytest.fixture(scope="module")
def vlm():
    return Encoder(real_folder("HuggingFaceTB/SmolVLM-256M-Instruct"))


@pytest.fixture
def picture(tmp_path):
    image = Image.linear_gradient("L").resize((64, 48)).convert("RGB")
    image.save(tmp_path / "a.png")
    return image


def rows(tmp_path, question="What is it?", **more):
    return jsonl(tmp_path / "a.jsonl", [{"image": "a.png", "question": question, "answer": "Grey.", **more}])


@pytest.mark.real
def test_a_sample_is_what_the_processor_gives_for_the_conversation(tmp_path, vlm, picture):
    samples = draw(vlm, 1, 256, path=rows(tmp_path), processor=ONE_TILE)
    messages = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Grey."}]},
    ]
    text = vlm.processor.apply_chat_template(messages)
    expected = vlm.processor(text=text, images=[picture], return_tensors="pt", **ONE_TILE)
    torch.testing.assert_close(samples.batches[0].inputs, dict(expected), rtol=0, atol=0)
    assert samples.record["tasks"]["data"]["images"] == 1


@pytest.mark.real
@pytest.mark.parametrize("seq_len", [16, 100])
def test_only_text_after_the_image_is_cut(tmp_path, vlm, picture, seq_len):
    samples = draw(vlm, 1, seq_len, path=rows(tmp_path, "word " * 200), processor=ONE_TILE)
    inputs = samples.batches[0].inputs
    assert (inputs["input_ids"] == vlm.processor.image_token_id).sum() == vlm.processor.image_seq_len
    assert inputs["attention_mask"].shape == inputs["input_ids"].shape
    assert samples.record["tasks"]["data"]["tokens"]["cut"] > 150
    assert (samples.batches[0].tokens == seq_len) == (seq_len == 100)
    assert any("cannot be cut" in warning for warning in samples.warnings) == (seq_len == 16)


@pytest.mark.real
def test_image_cells_give_the_same_pixels_and_share_no_batch(tmp_path, vlm, picture):
    import datasets

    def cell(image):
        image.save(out := io.BytesIO(), "PNG")
        return {"bytes": out.getvalue(), "path": None}

    table = {
        "image": [cell(picture), cell(picture.rotate(90)), None],
        "question": ["What is it?"] * 3,
        "answer": ["Grey."] * 3,
    }
    datasets.Dataset.from_dict(table).cast_column("image", datasets.Image()).to_parquet(tmp_path / "a.parquet")
    batches = draw(vlm, 8, 256, batch_size=8, path=tmp_path / "a.parquet", processor=ONE_TILE).batches
    expected = draw(vlm, 1, 256, path=rows(tmp_path), processor=ONE_TILE).batches[0].inputs["pixel_values"]
    assert [len(batch.inputs["input_ids"]) for batch in batches] == [1, 1, 1]
    assert sorted(torch.equal(batch.inputs["pixel_values"], expected) for batch in batches[:2]) == [False, True]


@pytest.mark.real
def test_a_missing_image_and_an_unknown_option_are_refused(tmp_path, vlm):
    with pytest.raises(QuantizeError, match=r"line 1: cannot read .*a\.png"):
        draw(vlm, 1, 64, path=rows(tmp_path))
    with pytest.raises(QuantizeError, match="Did you mean do_image_splitting"):
        draw(vlm, 1, 64, path=rows(tmp_path), processor={"do_image_spliting": False})


def test_images_are_refused_for_a_text_model(tmp_path, encoder, picture):
    with pytest.raises(QuantizeError, match="no image processor"):
        draw(encoder, 1, 64, path=rows(tmp_path))
