"""Embedders and rerankers. sentence-transformers makes the sources, loads the results and gives the figures."""

import itertools
import json
import shutil

import pandas
import pytest
import torch
import torch.nn.functional as F
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import processors

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.report.summary import print_run
from quantize.source import readout
from tests import tiny
from tests.python.conftest import SCORED
from tests.python.test_models import shards, slow
from tests.runs.test_privacy import MARK, leaks

PROMPTS = {"query": "Find: ", "document": ""}
FLOAT = {"model_kwargs": {"dtype": torch.float32}}
INT4 = SCORED | {"recipe.calibrator": "gptq", "eval.samples": 6}
PAIRS = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{% endfor %}Yes?"


def save(folder, tokenizer, auto, template=None, **changes):
    """Save a tiny Qwen3 whose tokenizer ends each text with a token, as Qwen3-Embedding's does."""
    torch.manual_seed(0)
    auto.from_config(tiny.config("qwen3", initializer_range=0.05, **changes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    own = transformers.AutoTokenizer.from_pretrained(folder)
    ending = {"single": "$A </s>", "pair": "$A </s> $B </s>", "special_tokens": [("</s>", 2)]}
    own.backend_tokenizer.post_processor, own.chat_template = processors.TemplateProcessing(**ending), template
    (folder / "chat_template.jinja").unlink()
    own.save_pretrained(folder)
    return str(folder)


def embedder(folder, tokenizer, *after, is_tied=True, template=None):
    base = save(folder, tokenizer, transformers.AutoModel, template, tie_word_embeddings=is_tied)
    modules = [Transformer(base), *(after or (Pooling(128, "lasttoken"), Normalize()))]
    return SentenceTransformer(modules=modules, prompts=PROMPTS)


@pytest.fixture
def asked(monkeypatch):
    """Return the list of each (query, document) that scoring asks about."""
    texts, ask = [], readout.Readout.ask

    def noted(self, tokenizer, query=None, document=None):
        texts.append((query, document))
        return ask(self, tokenizer, query, document)

    monkeypatch.setattr(readout.Readout, "ask", noted)
    return texts


def ranking_figures(theirs, ours):
    pairs = list(itertools.combinations(range(ours.shape[1]), 2))
    alike = [(a[i] > a[j]) == (b[i] > b[j]) for a, b in zip(theirs, ours, strict=True) for i, j in pairs]
    return {"pair_agreement": sum(alike) / len(alike), "top1_agreement": (theirs.argmax(1) == ours.argmax(1)).mean()}


@pytest.mark.parametrize(
    ("after", "options"),
    [
        (lambda: (), {}),
        (lambda: (Pooling(128, ("mean", "weightedmean"), include_prompt=False), Dense(256, 32)), {"is_tied": False}),
        slow(lambda: (Pooling(128, ("max", "cls", "mean_sqrt_len_tokens")),), {"template": PAIRS}),
    ],
)
def test_it_loads_an_embedder_and_gets_our_figures(call, tokenizer, tmp_path, asked, after, options):
    source = embedder(tmp_path, tokenizer, *after(), **options)
    done = call("int4", source, INT4)
    queries, passages = ([text for text in texts if text] for texts in zip(*asked, strict=True))
    loaded = SentenceTransformer(str(done.checkpoint), **FLOAT)
    theirs, ours = ((model.encode_query(queries), model.encode_document(passages)) for model in (source, loaded))
    cosines = torch.cat([F.cosine_similarity(*map(torch.tensor, pair)) for pair in zip(theirs, ours, strict=True)])
    scores = done.metrics["eval"]["agreement"]
    assert 0.9 < scores["cosine"] < 0.9999 and scores["queries"] == 6
    assert (scores["cosine"], scores["lowest_cosine"]) == pytest.approx(
        (cosines.mean().item(), cosines.min().item()), abs=2e-5
    )
    expected = ranking_figures(*(source.similarity(*pair).numpy() for pair in (theirs, ours)))
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("head", ["score", "tokens"])
def test_it_loads_a_reranker_and_gets_our_figures(call, tokenizer, tmp_path, asked, monkeypatch, head):
    if head == "score":
        source = CrossEncoder(save(tmp_path, tokenizer, transformers.AutoModelForSequenceClassification, num_labels=1))
    else:
        from sentence_transformers.cross_encoder.modules import LogitScore

        base = save(tmp_path, tokenizer, transformers.AutoModelForCausalLM, PAIRS)
        source = CrossEncoder(modules=[Transformer(base, transformer_task="text-generation"), LogitScore(70, 80)])
    seen, figures = [], quantize.evaluation.agreement._figures
    monkeypatch.setattr("quantize.evaluation.agreement._figures", lambda *given: seen.append(given) or figures(*given))
    done = call("int4", source, INT4)
    models = source, CrossEncoder(str(done.checkpoint), **FLOAT)
    theirs, ours = (model.predict(asked, activation_fn=torch.nn.Identity()).reshape(6, 4) for model in models)
    torch.testing.assert_close(seen[-1][:2], (torch.tensor(theirs), torch.tensor(ours)), atol=1e-3, rtol=0)
    scores, expected = done.metrics["eval"]["agreement"], ranking_figures(theirs, ours)
    assert {key: scores[key] for key in expected} == pytest.approx(expected) and scores["cosine"] is None


@pytest.fixture(scope="module")
def made(tokenizer, tmp_path_factory):
    home = tmp_path_factory.mktemp("embedder")
    source = embedder(home / "base", tokenizer)
    source.save(str(home / "saved"), create_model_card=False)
    (home / "text.txt").write_text("Account 7 owes 259 crowns, and has done so since the spring before last. " * 9)
    (home / "mix.yaml").write_text(
        json.dumps({"tasks": {MARK: {"path": str(home / "text.txt")}, "b": {"builtin": "v1/code"}}})
    )
    options = INT4 | {"recipe.calibrator": "max", "eval.data": home / "mix.yaml"}
    return source, home / "saved", options, quantize.run("int4", source, out=home / "run", overrides=options)


def test_from_memory_it_has_the_files_that_its_saved_folder_gives(made, call):
    _, saved, options, done = made
    theirs = call("int4", saved, options)
    assert shards(done) == shards(theirs) and done.manifest["files"] == theirs.manifest["files"]
    assert {"modules.json", "1_Pooling/config.json", "sentence_bert_config.json"} <= done.manifest["files"].keys()


def test_the_summary_the_card_and_the_report_show_the_agreement(made, capsys):
    *_, done = made
    print_run(done.checkpoint, *done.records)
    pages = (
        capsys.readouterr().out,
        *(path.read_text() for path in (done.checkpoint / "README.md", done.checkpoint.parent / "report.html")),
    )
    for page in pages:
        assert f"mean cosine of {done.metrics['eval']['agreement']['cosine']:.4f}" in page
        assert "pairs in the same order" in page and "FAILED" not in page and "n/a" not in page
    assert set(pandas.DataFrame(done.scores).task) == {MARK, "b"} and leaks(done.checkpoint) == []


def test_eval_scores_it_again_and_what_needs_a_next_token_is_refused(made, call, tmp_path, capsys):
    source, saved, _, done = made
    run = shutil.copytree(done.checkpoint.parent, tmp_path / "run")
    assert main(["eval", str(run), f"model={saved}", "eval.samples=3", "eval.seq_len=32"]) == 0
    assert "best of 3 passages" in capsys.readouterr().out
    with pytest.raises(QuantizeError, match=r"eval\.max_kl needs a model that predicts the next token"):
        call("int4", source, SCORED | {"eval.max_kl": 1})
    with pytest.raises(QuantizeError, match="needs a model that predicts the next token"):
        quantize.compare(run, model=saved)


def test_a_template_that_fails_is_named_before_the_work(call, tokenizer, tmp_path):
    source = embedder(tmp_path, tokenizer, template=PAIRS)
    source.tokenizer.chat_template = "{{ raise_exception('No queries here') if messages[0].role == 'system' }}" + PAIRS
    with pytest.raises(QuantizeError, match=r"No queries here.*eval=none"):
        call("int4", source, INT4)


@pytest.mark.slow
def test_the_older_files_of_qwen3_embedding_are_read_and_unknown_modules_are_not_guessed(made, call, tmp_path):
    _, saved, options, done = made
    folder = shutil.copytree(saved, tmp_path / "older")
    older = {"word_embedding_dimension": 128, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(older))
    (folder / "sentence_bert_config.json").unlink()
    assert call("int4", folder, options).scores == done.scores
    tiny.edit_json(folder / "modules.json", lambda modules: modules[2].update(type="sentence_transformers.models.LSTM"))
    unknown = call("int4", folder, SCORED | {"recipe.calibrator": "max"})
    assert unknown.scores == [] and any("It is not scored" in note for note in unknown.metrics["warnings"])


@pytest.mark.parametrize(
    "rules",
    [{"spared": {"scheme": "none", "layers": [0]}}, slow({"wide": {"scheme": "int", "bits": 8, "roles": ["mlp"]}})],
)
@pytest.mark.parametrize("has_prefix", [slow(False), True])
def test_it_loads_an_embedder_whose_layers_differ(call, tokenizer, tmp_path, rules, has_prefix):
    source = embedder(tmp_path / "base", tokenizer, is_tied=False)
    source.save(str(folder := tmp_path / "saved"), create_model_card=False)
    if has_prefix:
        tiny.edit(folder, lambda tensors: tensors.update({f"model.{name}": tensors.pop(name) for name in [*tensors]}))
    done = call({"extends": "int4", "calibrator": "max", "rules": rules}, folder)
    ours, tokens = quantize.load(done.checkpoint).model, source.tokenizer("Find: a text", return_tensors="pt")
    expected = F.normalize(ours(tokens["input_ids"]).last_hidden_state[0, -1], dim=0)
    got = SentenceTransformer(str(done.checkpoint), **FLOAT).encode_query("a text", convert_to_tensor=True)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
