"""Embedders and rerankers in llama-server, against sentence-transformers."""

import shutil
from pathlib import Path
from urllib.error import HTTPError

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import processors

import quantize
from quantize import QuantizeError
from tests import tiny
from tests.engines.llama import programs
from tests.engines.llama.test_converter import tensors_of
from tests.formats import gguf_models, vision_models
from tests.formats.gguf_edits import keys_of
from tests.tokens.vocabularies import trained, write_json

slow = pytest.mark.slow
QUERY = "What is the capital of France?"
TEXTS = ["Paris lies on the Seine.", "def f(x):\n    return 2 * x", "Привет, мир", "It is {query}."]
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
JUDGING = "<s>Judge.\n{% for m in messages %}<{{ m.role }}>: {{ m.content }}\n{% endfor %}</s>Yes?"


def base(folder, auto, name="qwen3", frame="$A <fin>", template=None, **changes):
    """Save a decoder. As Qwen3-Embedding's does, its tokenizer ends a text with a token that is not its EOS."""
    torch.manual_seed(0)
    model = auto.from_config(tiny.config(name, vocab_size=512, initializer_range=0.05, **changes))
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer = trained("qwen2", special=["<fin>", "<|endoftext|>"], added=["yes", "no"])
    pair = f"{frame} {frame.replace('$A', '$B').removeprefix('<s> ')}"
    tokenizer.post_processor = processors.TemplateProcessing(frame, pair, [("<s>", 1), ("<fin>", 504)])
    gguf_models.save_tokenizer(folder, tokenizer)
    (folder / "chat_template.jinja").write_text(template) if template else (folder / "chat_template.jinja").unlink()
    return str(folder)


def embedder(folder, *modules, prompts=None, **options):
    first = Transformer(base(folder / "base", transformers.AutoModel, **options))
    SentenceTransformer(modules=[first, *modules], prompts=prompts).save(str(folder / "source"))
    return folder / "source"


def reranker(folder, head, **options):
    if head == "score":
        return Path(base(folder / "source", transformers.AutoModelForSequenceClassification, num_labels=1, **options))
    decoder = base(folder / "base", transformers.AutoModelForCausalLM, template=JUDGING, **options)
    answers = [transformers.AutoTokenizer.from_pretrained(decoder).convert_tokens_to_ids(word) for word in head]
    first = Transformer(decoder, transformer_task="text-generation")
    CrossEncoder(modules=[first, LogitScore(*answers)]).save(str(folder / "source"))
    return folder / "source"


def loaded(kind, folder):
    return kind(str(folder), model_kwargs={"dtype": torch.float32})


def ask(result, route, body, *more):
    options = *result.manifest["run_options"], *more
    return programs.ask(route, body, "-m", result.checkpoint / "model.gguf", *options, *EXACT)


def embeddings(result, **more):
    return np.array([row["embedding"] for row in ask(result, "v1/embeddings", {"input": TEXTS} | more)["data"]])


def scores(result):
    ranked = ask(result, "v1/rerank", {"query": QUERY, "documents": TEXTS})["results"]
    return np.array([row["relevance_score"] for row in sorted(ranked, key=lambda row: row["index"])])


def said(result):
    return [warning for warning in result.manifest["warnings"] if "llama" in warning and "512 tokens" not in warning]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("lasttoken", {"tie_word_embeddings": True}),
        pytest.param("mean", {"name": "mistral", "frame": "<s> $A", "sliding_window": None}, marks=slow),
        pytest.param("cls", {"name": "llama", "frame": "$A"}, marks=slow),
        pytest.param("lasttoken", {"name": "qwen3_5_text"}, marks=slow),
    ],
)
def test_its_embeddings_are_those_of_sentence_transformers(run, plan, tmp_path, mode, options):
    source = embedder(tmp_path, Pooling(128, mode), Normalize(), **options)
    result = run("gguf_f16", source)
    np.testing.assert_allclose(embeddings(result), loaded(SentenceTransformer, source).encode(TEXTS), atol=1e-3)
    assert said(result) == []
    assert plan("gguf_f16", source).output_bytes == (result.checkpoint / "model.gguf").stat().st_size


@slow
def test_a_fitted_embedder_is_served_as_it_was_scored_and_the_remedy_for_its_length_works(run, tmp_path):
    source = embedder(tmp_path, Pooling(128, "lasttoken"), prompts={"query": "Find: "}, tie_word_embeddings=True)
    result = run("gguf_q4_k_m", source, "eval=quick", "eval.samples=4")
    assert 0.9 < result.metrics["eval"]["agreement"]["cosine"] < 0.9999
    assert result.manifest["modules"]["model.embed_tokens"]["calibrator"] == "mse"
    assert "with the prompt" in " ".join(said(result)) and '"embd_normalize": -1' in " ".join(said(result))
    decoder, tokenizer = quantize.load(result.checkpoint).model, transformers.AutoTokenizer.from_pretrained(source)
    with torch.no_grad():
        ours = np.array([decoder(torch.tensor([tokenizer.encode(text)]))[0][0, -1].float() for text in TEXTS])
    to_ours = np.linalg.norm(embeddings(result, embd_normalize=-1) - ours)
    assert to_ours < 0.3 * np.linalg.norm(loaded(SentenceTransformer, source).encode(TEXTS) - ours)


@pytest.mark.parametrize(
    ("head", "options"),
    [
        (("yes", "no"), {}),
        pytest.param(("yes",), {"tie_word_embeddings": True, "frame": "$A"}, marks=slow),
        pytest.param("score", {}, marks=slow),
        pytest.param("score", {"frame": "$A"}, marks=slow),
        pytest.param("score", {"frame": "<s> $A <fin>", "pad_token_id": 504}, marks=slow),
    ],
)
def test_its_scores_are_those_of_sentence_transformers(run, plan, tmp_path, head, options):
    source = reranker(tmp_path, head, **options)
    result, model = run("gguf_f16", source, "eval=quick", "eval.samples=2"), loaded(CrossEncoder, source)
    expected = [model.predict((QUERY, text), activation_fn=torch.nn.Sigmoid()) for text in TEXTS]
    assert np.ptp(expected) > 0.02
    np.testing.assert_allclose(scores(result), expected, atol=1e-3)
    assert said(result) == [] and result.metrics["eval"]["agreement"]["pair_agreement"] == 1
    assert "output.weight" not in tensors_of(file := result.checkpoint / "model.gguf")
    assert plan("gguf_f16", source).output_bytes == file.stat().st_size


@slow
def test_qwen3_vl_ranks_texts_as_transformers_does(run, tmp_path):
    source = vision_models.save(tmp_path, "qwen3_vl")
    (source / "chat_template.jinja").write_text(JUDGING)
    (source / "1_LogitScore").mkdir()
    write_json(source / "1_LogitScore/config.json", {"true_token_id": 300, "false_token_id": 301})
    write_json(source / "modules.json", [{"type": "LogitScore", "path": "1_LogitScore"}])
    write_json(source / "sentence_bert_config.json", {"modality_config": {"message": {"format": "flat"}}})
    model, tokenizer = tiny.stock(source), transformers.AutoTokenizer.from_pretrained(source)
    prompts = (f"<s>Judge.\n<query>: {QUERY}\n<document>: {text}\n</s>Yes?" for text in TEXTS)
    with torch.no_grad():
        logits = [model(torch.tensor([tokenizer.encode(p, add_special_tokens=False)])).logits[0, -1] for p in prompts]
    expected = [(row[300] - row[301]).sigmoid().item() for row in logits]
    assert np.ptp(expected) > 0.02
    np.testing.assert_allclose(scores(run("gguf_f16", source)), expected, atol=1e-3)


@slow
@pytest.mark.parametrize("kind", ["mean", "lasttoken", "rank"])
def test_long_texts_are_refused_only_where_that_is_said_and_the_remedy_works(run, tmp_path, kind):
    long, text = {"max_position_embeddings": 2048}, "x y " * 300
    if kind == "rank":
        source, request = reranker(tmp_path, "score", **long), ("v1/rerank", {"query": QUERY, "documents": [text]})
    else:
        source, request = embedder(tmp_path, Pooling(128, kind), **long), ("v1/embeddings", {"input": text})
    result, remedy = run("gguf_f16", source), ()
    note = next((warning for warning in result.manifest["warnings"] if "512 tokens" in warning), None)
    if note and (programs.is_9222() or "9222" not in note):
        remedy = note.removesuffix(".").split()[-4:]
        with pytest.raises(HTTPError):
            ask(result, *request)
    assert ask(result, *request, *remedy)["usage"]["prompt_tokens"] > 512


def test_a_models_own_code_is_said_not_to_run(plan, tmp_path):
    source = Path(base(tmp_path / "source", transformers.AutoModelForCausalLM))
    (source / "1_Pooling").mkdir()
    write_json(source / "1_Pooling/config.json", {"pooling_mode_lasttoken": True})
    write_json(source / "modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}])
    assert "own code" not in " ".join(plan("gguf_f16", source).warnings)
    tiny.edit_json(source / "config.json", lambda config: config.update(auto_map={"AutoModel": "modeling.Model"}))
    assert "not the model's own code" in " ".join(plan("gguf_f16", source).warnings)


def test_a_reranker_by_name_alone_is_said_to_stay_a_language_model(plan, tmp_path):
    source = Path(base(tmp_path / "Qwen3-0.6B", transformers.AutoModelForCausalLM))
    assert "CrossEncoder" not in " ".join(plan("gguf_f16", source).warnings)
    assert "CrossEncoder" in " ".join(plan("gguf_f16", source.rename(tmp_path / "Qwen3-Reranker-0.6B")).warnings)


@slow
def test_a_lone_file_keeps_its_pooling_as_a_source_and_is_not_taken_for_a_language_model(run, tmp_path):
    first = run("gguf_f16", reranker(tmp_path, ("yes", "no")))
    file = shutil.copy(first.checkpoint / "model.gguf", tmp_path)
    np.testing.assert_allclose(scores(run("gguf_q8_0", file)), scores(first), atol=0.02)
    with pytest.raises(QuantizeError, match="its GGUF keys pool its hidden states"):
        run("gguf_q8_0", file, "eval=quick", "eval.max_kl=1")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda to: embedder(to, Pooling(128, "max")), "it pools by max"),
        (lambda to: embedder(to, Pooling(128, "mean"), Dense(128, 32)), "a Dense module"),
        (lambda to: embedder(to, Pooling(128, "mean", include_prompt=False), prompts={"query": "Q"}), "its prompt out"),
        (lambda to: embedder(to, Pooling(128, "mean"), is_causal=False), "not causal"),
        (lambda to: embedder(to, Pooling(128, "mean"), use_bidirectional_attention=True), "not causal"),
        (lambda to: embedder(to, Pooling(128, "mean"), frame="$A <fin> <fin>"), "where transformers puts <fin><fin>"),
        (lambda to: reranker(to, "score", name="llama"), "ranks only with qwen3"),
    ],
)
def test_what_llama_cpp_would_answer_otherwise_is_refused(plan, tmp_path, make, cause):
    with pytest.raises(QuantizeError, match=cause):
        plan("gguf_f16", make(tmp_path))


@slow
def test_a_reranker_of_another_family_stays_a_language_model_and_that_is_said(plan, tmp_path):
    planned = plan("gguf_f16", reranker(tmp_path, ("yes", "no"), name="llama"))
    assert "The file is a language model" in " ".join(planned.warnings) and not planned.invocation.options


@slow
@programs.needs_converter
def test_the_tensors_and_pooling_are_the_converters_and_its_files_verify(run, tmp_path):
    """The converter knows a reranker by its folder's name, and an embedder only under a language model's class."""
    pooled = embedder(tmp_path / "a", Pooling(128, "lasttoken"), tie_word_embeddings=True)
    tiny.edit_json(pooled / "config.json", lambda config: config.update(architectures=["Qwen3ForCausalLM"]))
    sources = pooled, reranker(tmp_path / "b", ("yes", "no")).rename(tmp_path / "qwen3-reranker")
    programs.convert(*sources)
    for source in sources:
        files = run("gguf_f16", source).checkpoint / "model.gguf", source / "upstream.gguf"
        ours, theirs = map(tensors_of, files)
        assert ours.keys() == theirs.keys()
        for name, values in theirs.items():
            np.testing.assert_allclose(ours[name], values, rtol=1e-6, atol=6e-8, err_msg=name)
        our_keys, their_keys = map(keys_of, files)
        assert all(
            our_keys.get(key) == their_keys.get(key) for key in ("qwen3.pooling_type", "qwen3.classifier.output_labels")
        )
        assert [error for error in quantize.verify(files[1]).errors if "no quantized module" not in error] == []
