"""Scores of the assistant's tokens, by position, on the user's prompts and on tasks. The text is model-written."""

import json
import shutil
import sys
from unittest import mock

import pytest
import torch

import quantize
from quantize import QuantizeError, data
from quantize.config.compose import scoring_settings
from quantize.data.prompts import read_prompts
from quantize.evaluation.user_prompts import _holds
from quantize.records.files import read_metrics
from quantize.report import charts, facts
from quantize.runs.scoring.evaluating import evaluate
from tests import tiny
from tests.data.helpers import jsonl, write

QUESTION, ANSWER = "Name a colour that is not too bright. " * 7, "Slate grey, perhaps."


@pytest.fixture(scope="module")
def made(model, run):
    return run("int4", model("llama")).checkpoint.parent


@pytest.fixture
def folder(made, tmp_path):
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        yield shutil.copytree(made, tmp_path / "run")


def scored(folder, *keys):
    return evaluate(str(folder), scoring_settings(["eval.fixtures=false", "eval.samples=2", *keys])).as_json()


def test_of_conversations_only_the_answers_count_and_both_results_are_kept(folder, model, tmp_path):
    keys = (f"eval.data={jsonl(tmp_path / 'a.jsonl', [{'prompt': QUESTION, 'response': ANSWER}])}", "eval.seq_len=512")
    whole, answers = scored(folder, *keys, "eval.tokens=all"), scored(folder, *keys)
    ids = torch.tensor([data.Encoder(model("llama")).encode(f"user: {QUESTION.strip()}</s>assistant: {ANSWER}</s>")])
    p, q = (one(ids).logits[0, :-1].log_softmax(-1) for one in (tiny.stock(model("llama")), quantize.load(folder)))
    kl, count = (p.exp() * (p - q)).sum(-1).detach(), len(ANSWER) + 1
    assert (answers["scored"], answers["scores"]["tokens"]) == ({"data": "assistant"}, count)
    assert answers["scores"]["kl"] == pytest.approx(kl[-count:].mean().item(), rel=1e-3)
    assert (whole["scored"], whole["scores"]["kl"]) == ({"data": "all"}, pytest.approx(kl.mean().item(), rel=1e-3))

    spans = [(1, 63), (64, 127), (128, 255), (256, len(kl))]
    assert [(one["first"], one["last"], one["kl"]) for one in whole["scores"]["positions"]] == [
        (first, last, pytest.approx(kl[first - 1 : last].mean().item(), rel=1e-3)) for first, last in spans
    ]
    texts = [facts.scoring_text(one) for one in read_metrics(folder).scorings]
    assert texts == [f"{count} tokens of a.jsonl, the assistant's only", f"{len(kl)} tokens of a.jsonl"]


def test_the_built_in_text_is_scored_whole_unless_asked(folder):
    keys = ("eval.samples=5", "eval.seq_len=256")
    assert set(scored(folder, *keys)["scored"].values()) == {"all"}
    assert list(scored(folder, *keys, "eval.tokens=assistant")["scores"]["tasks"]) == ["chat"]


def test_prompts_without_answers_are_scored_whole_and_it_is_said(folder, tmp_path):
    key = f"eval.data={jsonl(tmp_path / 'a.jsonl', [{'prompt': ANSWER}])}"
    result = scored(folder, key)
    assert result["scored"] == {"data": "all"} and "no assistant's token, so all were scored" in str(result["warnings"])
    with pytest.raises(QuantizeError, match="hold no assistant's token"):
        scored(folder, key, "eval.tokens=assistant")


def test_own_prompts_are_reported_as_text_and_stay_out_of_the_checkpoint(made, tmp_path, monkeypatch):
    for chart in ("error_map", "run_scores"):
        monkeypatch.setattr(charts, chart, lambda *_: "data:,")
    folder, secret = shutil.copytree(made, tmp_path / "run"), "<b>Zanzibar</b>?"
    path = write(tmp_path / "p.csv", f"Prompt;Expected\r\n{secret};\r\nWhat is 6 x 7?;42\r\n".encode("utf-16"))
    first, second = scored(folder, f"eval.prompts={path}", "eval.new_tokens=4", "eval.seq_len=16")["prompts"]
    assert (first["prompt"], first["expected"], second["verdict"]) == (secret, None, "source_fails_too")
    assert "&lt;b&gt;Zanzibar" in (folder / "report.html").read_text()
    assert not [file for file in (folder / "checkpoint").iterdir() if b"Zanzibar" in file.read_bytes()]
    scored(folder, "eval.seq_len=16")
    assert json.loads((folder / "metrics.json").read_text())["eval"]["prompts"] == [first, second]


def test_a_logged_conversation_is_a_prompt_without_its_last_answer(model, tmp_path):
    encoder, row = data.Encoder(model("llama")), {"system": "s", "prompt": "q", "response": "a"}
    (prompt,) = read_prompts(str(jsonl(tmp_path / "a.jsonl", [row])), encoder)
    assert encoder.spelling(prompt.tokens) == "system: s</s>user: q</s>assistant: "
    assert [one.text for one in read_prompts(str(write(tmp_path / "a.txt", "b\r\n\r\na\r\n")), encoder)] == ["b", "a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("\n", "holds no prompts"), ("q\n" * 201, "over 200"), ("q" * 1000, "line 1 has 1,018 tokens")],
    ids=["none", "many", "long"],
)
def test_bad_prompts_are_refused_before_any_scoring(folder, tmp_path, monkeypatch, content, message):
    monkeypatch.delattr("quantize.runs.scoring.scorer.measure")
    with pytest.raises(QuantizeError, match=message):
        scored(folder, f"eval.prompts={write(tmp_path / 'a.txt', content)}")


def test_an_expected_answer_is_matched_whole():
    answers = ["It is 42.", "**42**", "答案是42。", "420", "3.42", "42.5", "x42", "\x02\ufffd 42"]
    assert [answer for answer in answers if _holds(answer, "42")] == answers[:3]


def test_tasks_without_lm_eval_name_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    with pytest.raises(QuantizeError, match=r"needs lm-eval.*\[lm-eval]"):
        scored(folder, "eval.tasks=gsm8k")


def test_a_local_task_gives_each_models_own_accuracy(folder, model, tmp_path):
    pytest.importorskip("lm_eval")
    items = [{"question": f"Item {at * 7919}:", "options": ["a", "b", "c"], "right": at % 3} for at in range(40)]
    task = {
        **{"task": "mine", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"},
        "dataset_kwargs": {"data_files": {"test": str(jsonl(tmp_path / "a.jsonl", items))}, "cache_dir": str(tmp_path)},
        **{"doc_to_text": "question", "doc_to_choice": "options", "doc_to_target": "right"},
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    key = f"eval.tasks={write(tmp_path / 'mine.yaml', json.dumps(task))}"
    (row,) = scored(folder, key, "eval.limit=30", "eval.seq_len=16")["task_scores"]["rows"]
    encoder = data.Encoder(model("llama"))

    def accuracy(one):
        logits = (one(torch.tensor([encoder.encode(item["question"] + " ")])).logits[0, -1] for item in items[:30])
        return sum(int(own[encoder.encode("abc")].argmax()) == at % 3 for at, own in enumerate(logits)) / 30

    expected = accuracy(tiny.stock(model("llama"))), accuracy(quantize.load(folder))
    assert (row["task"], row["metric"], row["items"]) == ("mine", "acc", 30)
    assert (row["source"], row["checkpoint"]) == pytest.approx(expected)
    assert row["difference"]["mean"] == pytest.approx(expected[1] - expected[0])
    with pytest.raises(QuantizeError, match="lm-eval cannot load"):
        scored(folder, f"eval.tasks={write(tmp_path / 'bad.yaml', 'task: bad')}")
