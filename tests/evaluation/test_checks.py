import hashlib
import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import quantize
from quantize import QuantizeError, data
from tests import tiny

Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def scored(model, run):
    return run("nvfp4", model("llama"), "recipe.kv_cache=fp8", "eval=quick", "eval.seq_len=32")


@pytest.fixture
def copy(scored, tmp_path):
    return shutil.copytree(scored.checkpoint, tmp_path / "copy")


def test_the_report_has_what_the_published_one_has(scored, shared):
    published = json.loads(shared("published/mlx_validation.json").read_text())
    ours = json.loads((scored.checkpoint / "validation.json").read_text())
    assert published.keys() - ours.keys() == {"mac_acceptance"}
    for key in ("files", "tensor_checks", "quantized_modules", "generation"):
        assert published[key][0].keys() <= ours[key][0].keys()


def test_the_report_describes_the_files(scored):
    report = json.loads((scored.checkpoint / "validation.json").read_text())
    hashes = {file["file"]: file["sha256"] for file in report["files"]} | report["tokenizer_source_files"]
    assert "tokenizer.json" in hashes
    assert hashes == {name: hashlib.sha256((scored.checkpoint / name).read_bytes()).hexdigest() for name in hashes}
    assert {check["name"]: check["shape"] for check in report["tensor_checks"]} == {
        name: list(tensor.shape) for name, tensor in tiny.tensors(scored.checkpoint).items()
    }
    assert report["strict_stock_reload"] and len(report["quantized_modules"]) == 14 and report["functional_total"] == 8


def test_scores_are_those_of_the_stock_source_and_the_loaded_checkpoint(scored, model):
    samples = data.scoring(None, data.Encoder(model("llama")), samples=36, seq_len=32)
    ids = torch.cat([batch.inputs["input_ids"] for batch in samples.batches])
    source, loaded = tiny.stock(model("llama"))(ids, labels=ids), quantize.load(scored.checkpoint)(ids, labels=ids)
    p, q = (output.logits[:, :-1].flatten(0, 1).log_softmax(-1) for output in (source, loaded))
    expected = {
        "kl": F.kl_div(q, p, reduction="batchmean", log_target=True).item(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).float().mean().item(),
        "source_perplexity": source.loss.exp().item(),
        "perplexity": loaded.loss.exp().item(),
    }
    assert {key: scored.metrics["eval"]["scores"][key] for key in expected} == pytest.approx(expected, rel=0.02)


def test_fixtures_are_greedy_and_one_that_the_source_fails_too_is_no_regression(scored, model):
    generation = {
        entry["id"]: entry for entry in json.loads((scored.checkpoint / "validation.json").read_text())["generation"]
    }
    entry, encoder = generation["recall_en"], data.Encoder(model("llama"))
    prompt = torch.tensor([encoder.prompt(entry["messages"])])
    answer = tiny.stock(model("llama")).generate(prompt, do_sample=False, max_new_tokens=24)[0, prompt.shape[1] :]
    assert entry["source_content"] == encoder.tokenizer.decode(answer, skip_special_tokens=True).strip()
    assert {(entry["passed"], entry["verdict"]) for entry in generation.values()} == {(False, "source_fails_too")}


def test_the_source_is_asked_only_what_the_checkpoint_fails(model, run, monkeypatch):
    def accepts(fixture, answer):
        asked.append(fixture.id)
        return fixture.id != "json_es" or asked.count(fixture.id) > 1

    asked = []
    monkeypatch.setattr("quantize.evaluation.fixture_prompts.Fixture.accepts", accepts)
    done = run("int4", model("llama"), "eval=quick", "eval.samples=1", "eval.seq_len=16", "eval.losses=false")
    generation = json.loads((done.checkpoint / "validation.json").read_text())["generation"]
    assert asked[8:] == ["json_es"] == [entry["id"] for entry in generation if entry["source_content"] is not None]
    assert sorted(done.metrics["eval"]["fixtures"].values()) == ["passed"] * 7 + ["regression"]


def test_scoring_on_calibration_text_is_called_out(model, run, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(str(number**3) for number in range(60)))
    done = run(
        "fp8",
        model("llama"),
        f"data={text}",
        "calib.seq_len=128",
        "eval=quick",
        f"eval.data={text}",
        "eval.fixtures=false",
    )
    assert any("also calibration text" in warning for warning in done.metrics["eval"]["warnings"])


def test_one_flipped_bit_is_found(copy):
    (shard,) = copy.glob("*.safetensors")
    content = bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)
    assert quantize.verify(copy).errors == (
        f"{shard.name} has changed since it was written: its SHA-256 is not the manifest's",
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t[f"{Q_PROJ}.weight_scale"].view(torch.uint8)[0].fill_(0x7F), f"{Q_PROJ}: it decodes to NaN"),
        (lambda t: t["model.norm.weight"][0].fill_(torch.nan), "model.norm.weight: holds NaN"),
        (lambda t: t.pop("model.norm.weight"), "no tensor fills model.norm.weight"),
        (lambda t: t.pop(f"{Q_PROJ}.weight_scale_2"), "needs weight_scale_2"),
        (lambda t: t.update({f"{Q_PROJ}.weight_scale": t[f"{Q_PROJ}.weight_scale"][:5]}), "do not fit nvfp4"),
        (lambda t: t[f"{Q_PROJ}.input_scale"].zero_(), "not one finite, positive number"),
    ],
)
def test_damage_is_found_without_a_manifest(copy, damage, message):
    (copy / "manifest.json").unlink()
    assert quantize.verify(copy).ok
    tiny.edit(copy, damage)
    assert any(message in error for error in quantize.verify(copy).errors)


def test_a_stale_shard_is_found(copy):
    shutil.copy(next(copy.glob("*.safetensors")), copy / "model-00002-of-00002.safetensors")
    assert any("not in the index" in error for error in quantize.verify(copy).errors)


def test_a_manifest_from_a_later_release_is_not_misread(copy):
    tiny.edit_json(copy / "manifest.json", lambda manifest: manifest.update(format_version=99))
    with pytest.raises(QuantizeError, match="Upgrade"):
        quantize.verify(copy)


def test_a_loaded_model_keeps_its_weights_packed_in_any_dtype(model, run):
    done = run("nvfp4_w4a16", model("granitemoe"))
    loaded, ids = quantize.load(done.checkpoint), tiny.token_ids(1, 8)
    assert sum(tensor.nbytes for tensor in loaded.state_dict().values()) < 1.6 * done.metrics["output_bytes"]
    logits = loaded(ids).logits
    assert loaded.generate(ids, do_sample=False, max_new_tokens=2)[0, 8] == logits[0, -1].argmax()
    torch.testing.assert_close(loaded.double()(ids).logits.float(), logits, atol=1e-4, rtol=0)


def test_a_templates_default_system_prompt_is_not_scored(own_model, run, tmp_path):
    source, chats, prompt = own_model("llama"), tmp_path / "chats.jsonl", "You are a tiny model. "
    chats.write_text('{"prompt": "Name a colour that is not too bright.", "response": "Slate grey, perhaps."}')
    tokens = []
    for preamble in ("", prompt):
        template = source / "chat_template.jinja"
        template.write_text(preamble + template.read_text())
        done = run("mxfp8", source, "eval=quick", f"eval.data={chats}", "eval.fixtures=false")
        tokens.append((done.metrics["eval"]["data"]["tokens"], done.metrics["eval"]["scores"]["tokens"]))
    assert tokens[1][0] == tokens[0][0] + len(prompt) and tokens[1][1] <= tokens[0][1] + 1
