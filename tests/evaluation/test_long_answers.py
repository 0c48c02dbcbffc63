"""Long answers: which of them loop or never end, when they are written, and what is said of them."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

from calibrators.formats import SCHEMES
from quantize import data
from quantize.config.compose import scoring_settings
from quantize.config.settings import EvalSettings
from quantize.data.prompts import typed_prompt
from quantize.evaluation.generation import Answer, TextGenerator
from quantize.evaluation.long_answers import PROMPTS, answer_at_length, long_prompts
from quantize.evaluation.loops import LoopFinder
from quantize.evaluation.user_prompts import answer_prompts
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from quantize.planning.low_bits import LONG_PROMPTS, wants_long_answers
from quantize.records.files import read_metrics, read_records
from quantize.report import verdict
from quantize.report.run_page import write_report
from quantize.report.summary import print_eval
from quantize.runs.scoring import answering
from quantize.runs.scoring.evaluating import evaluate
from quantize.runs.workspace.shared_results import Shared
from tests import tiny
from tests.report import records

SHORT = ("eval.samples=2", "eval.losses=false", "eval.long_tokens=64", "eval.max_kl=100")
STORY = "The tide left the harbour at noon, and the boats lay on their sides until the evening came. "


def spelling(tokens):
    return bytes(tokens).decode()


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        (STORY + "and so on " * 5, True),
        (STORY + "and so on " * 4, False),  # under 48 tokens
        (STORY * 3, True),
        (STORY * 2 + STORY[:-2], False),
        (STORY * 3 + "The end.", False),
        (STORY + "".join(f"{number}. Buy a larger boat.\n" for number in (8, 9, 10)), True),
        (STORY + "1. Buy a larger boat.\n2. Buy a larger sail.\n3. Buy a larger crew.\n", False),
        (STORY + "0" * 48, True),
        (STORY + "-" * 40, False),
        ("", False),
    ],
)
def test_a_loop_is_the_same_thing_three_times_in_a_row(text, loops):
    assert LoopFinder(spelling)(list(text.encode())) == loops


def test_the_answers_are_those_that_transformers_gives_one_by_one(model):
    folder, limit = model("llama"), 64
    encoder, stock = data.Encoder(folder), tiny.stock(folder)
    prompts, loops = long_prompts(encoder), LoopFinder(encoder.spelling)
    encoder.stop_ids = (int(stock.generate(torch.tensor(prompts[:1]), max_new_tokens=9)[0, -1]),)  # so that some end
    generator = TextGenerator(open_source(str(folder)), encoder, torch.device("cpu"), False, has_room=True)
    answers = answer_at_length("", generator, encoder, limit)
    by_ending = {answer["ending"]: at for at, answer in enumerate(answers)}
    assert {"ends", "never_ends"} <= by_ending.keys()
    for ending, at in by_ending.items():
        options = {"max_new_tokens": limit, "do_sample": False, "eos_token_id": list(encoder.stop_ids)}
        theirs = stock.generate(torch.tensor([prompts[at]]), **options)[0, len(prompts[at]) :].tolist()
        length = next((n for n in range(len(theirs)) if loops(theirs[:n])), len(theirs))
        assert (answers[at]["tokens"], answers[at]["content"]) == (length, encoder.words(theirs[:length])), ending


def test_a_prompt_of_the_users_is_broken_if_only_the_checkpoint_loops(model):
    encoder = data.Encoder(model("llama"))
    answers = {"loops": encoder.encode("and so on " * 6), "goes on": encoder.encode(STORY)}

    def load(name):
        answer = Answer(answers[name], [-1.0] * len(answers[name]), finite_steps=len(answers[name]))
        return mock.Mock(answer=lambda *args: [answer], log_probabilities=lambda prompt, tokens: [-1.0] * len(tokens))

    def judged(source, checkpoint):
        return answer_prompts(source, checkpoint, [typed_prompt("Go on.", encoder)], encoder, 64, load)[0]["verdict"]

    assert [judged("goes on", "loops"), judged("loops", "loops"), judged("loops", "goes on")] == [
        "loops",
        "same",
        "differs",
    ]


def test_an_answer_that_loops_leaves_the_batch(model):
    encoder, steps = data.Encoder(model("llama")), []
    generator = TextGenerator(open_source(str(model("llama"))), encoder, torch.device("cpu"), False)

    def stuck(rows):
        steps.append(len(rows))
        return torch.eye(tiny.VOCAB)[[100] * len(rows)]

    with mock.patch("quantize.evaluation.generation.Decoder", return_value=stuck):
        answers = answer_at_length("", generator, encoder, 384)
    assert {(answer["ending"], answer["tokens"]) for answer in answers} == {("loops", 48)}
    assert steps == [len(PROMPTS)] * 48


@pytest.fixture(scope="module")
def made(model, run):
    rules = "export: gguf\ncalibrator: max\nrules: {all: {roles: [attention, mlp], scheme: %s}}"
    source = model("llama", hidden_size=256, intermediate_size=256)
    return {scheme: run(rules % scheme, source).checkpoint.parent for scheme in ("q3_k", "q4_0")}


@pytest.fixture
def scored(made, tmp_path):
    def score(scheme, *keys):
        folder = shutil.copytree(made[scheme], tmp_path / scheme, dirs_exist_ok=True)
        with mock.patch("quantize.runs.workspace.reporting.write_report"):
            return evaluate(str(folder), scoring_settings([*SHORT, *keys]))

    return score


@pytest.fixture
def asked():
    """Stand in for the writing, and list whose answers were asked for."""
    labels = []

    def answers(label, *others):
        labels.append(label.split()[-1])
        return [{"content": "", "tokens": 1, "ending": "ends"}] * len(PROMPTS)

    with mock.patch.object(answering, "answer_at_length", answers):
        yield labels


def test_they_are_written_under_three_and_a_half_bits_and_kept(scored, tmp_path):
    long = scored("q3_k").long_answers
    assert [pair.prompt for pair in long.answers] == list(PROMPTS) and len(PROMPTS) == LONG_PROMPTS
    assert any(pair.source.content != pair.checkpoint.content for pair in long.answers)
    assert "Long answers: of 24, it loops in " in (tmp_path / "q3_k/checkpoint/README.md").read_text()
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        evaluate(str(tmp_path / "q3_k"), scoring_settings([*SHORT, "eval.samples=3", "eval.fixtures=false"]))
    metrics = read_metrics(tmp_path / "q3_k")
    assert metrics.eval.long_answers is None and metrics.latest.long_answers == long


@pytest.mark.parametrize(
    ("scheme", "keys", "are_written"),
    [
        ("q4_0", [], False),
        ("q4_0", ["eval.long_answers=true", "eval.fixtures=false"], True),
        ("q3_k", ["eval.long_answers=false"], False),
    ],
)
def test_the_key_decides_otherwise(scored, asked, scheme, keys, are_written):
    scoring = scored(scheme, *keys)
    assert bool(asked) == bool(scoring.long_answers) == are_written and "skipped" not in str(scoring.warnings)


def test_a_lookup_table_does_not_hide_the_layers_bits(model):
    matrices = open_source(str(model("qwen4"))).matrices.values()
    table, expert = next(m for m in matrices if m.is_lookup_table), next(m for m in matrices if m.expert)
    stored = [
        (replace(table, shape=(2**20, 256)), SCHEMES["iq4_xs"]),
        (replace(expert, shape=(256, 256)), SCHEMES["iq2_xs"]),
    ]
    assert table.layer is not None and wants_long_answers(EvalSettings(), stored)


def answers_for(run, *keys, shared=None):
    quantized, source = open_checkpoint(run).weights, open_source(read_records(run).manifest.source.model)
    settings, encoder = scoring_settings([*SHORT, *keys]), data.Encoder(source.files.folder())
    return answering.LongAnswering(settings, source, encoder, torch.device("cpu")).run(quantized, shared or Shared(), 1)


def test_a_sweep_asks_the_source_once(made, asked, tmp_path):
    for run in made.values():
        answers_for(run, "eval.long_answers=true", shared=Shared(tmp_path))
    assert asked == ["source", "checkpoint", "checkpoint"]


def test_it_is_said_when_they_are_skipped(made, scored, asked, tmp_path):
    assert "the model takes 1,024. Lower eval.long_tokens" in answers_for(made["q3_k"], "eval.long_tokens=1000")[1][0]
    assert "fetched again" in answers_for(made["q3_k"], "keep_source=false")[1][0]
    with mock.patch.object(answering.machine, "has_room_to_decode", return_value=False):
        assert "eval.long_answers=true runs them" in answers_for(made["q3_k"])[1][0]
        assert not asked and answers_for(made["q3_k"], "eval.long_answers=true")[0]
    with mock.patch.object(answering.machine, "bytes_to_hold", return_value=1e15):
        assert scored("q3_k").long_answers is None
    card = (tmp_path / "q3_k/checkpoint/README.md").read_text()
    assert "The long answers were skipped, so loops would go unseen: they hold the whole source" in card


def with_losses(ours, theirs):
    """Return the records of a run with a very good KL, whose models loop in so many of their long answers."""

    def answer(is_lost):
        return {"content": f"{STORY * 4}{records.MARKUP}", "tokens": 99, "ending": "loops" if is_lost else "ends"}

    pairs = [{"prompt": p, "source": answer(n < theirs), "checkpoint": answer(n < ours)} for n, p in enumerate(PROMPTS)]
    manifest, metrics, validation = records.read(records.STORED / "modelopt")
    scoring = records.scores(0.001) | {"long_answers": {"max_tokens": 384, "answers": pairs}}
    return records.typed(manifest, metrics | {"eval": scoring}, validation)


@pytest.mark.parametrize(
    ("ours", "theirs", "start"),
    [
        (1, 0, "Very good: it predicts"),
        (2, 0, "Good: it loops or never ends in 2 of 24 long answers, and the source in 0."),
        (4, 0, "Fair: it loops"),
        (5, 0, "Poor: it loops"),
        (6, 9, "Very good"),
    ],
)
def test_the_grade_counts_what_the_checkpoint_loses_beyond_its_source(ours, theirs, start):
    assert verdict.headline(with_losses(ours, theirs)[1].eval).startswith(start)


def test_the_summary_and_the_report_show_a_lost_answer(tmp_path, capsys):
    manifest, metrics, validation = with_losses(20, 13)
    print_eval(metrics.eval)
    printed = capsys.readouterr().out
    assert "of 24, it loops in 20 and runs past 384 tokens in 0. The source loops in 13 and" in printed
    assert f"It loops.\n       prompt | {PROMPTS[13]}\n" in printed and "they say little" in printed
    write_report(tmp_path, manifest, metrics, validation)
    page = (tmp_path / "report.html").read_text()
    assert page.count("It loops.") == 33 and "<script" not in page
    assert page.index(PROMPTS[13]) < page.index(PROMPTS[0])
