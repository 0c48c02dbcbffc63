"""How often a run reads its source, counted in bytes where they leave the files."""

from contextvars import ContextVar
from unittest import mock

import pytest
import torch

from calibrators import numerics
from quantize.config.compose import scoring_settings
from quantize.engine.following import EXPERTS_HELD
from quantize.engine.logits import ModelPass
from quantize.formats.sources import open_source
from quantize.runs.scoring.evaluating import evaluate
from quantize.source import watch
from quantize.source.held import HeldReads
from quantize.source.some_rows import read_rows
from quantize.source.tensors import nbytes
from tests.formats import gguf_models
from tests.gpu.pretend import pretend_gpu

SCORED = ("eval=quick", "eval.samples=2", "eval.seq_len=16", "eval.fixtures=false", "eval.losses=false")
MANY_EXPERTS = {"num_local_experts": 4 * EXPERTS_HELD}


@pytest.fixture
def reads(monkeypatch):
    """Return a function that gives, by tensor, how many times over a model's bytes have been read so far."""
    spans, read_into, file_sha256 = [], watch.Watch.read_into, watch.file_sha256

    def counted(self, path, offset, buffer):
        if offset:  # a header's size is guessed, and the guess takes in a tiny model's tensors
            spans.append((path, offset, offset + len(buffer)))
        return read_into(self, path, offset, buffer)

    def hashed(path):
        spans.append((path, 0, path.stat().st_size))
        return file_sha256(path)

    def times(folder):
        def of(tensor):
            start, stop, file = tensor.offset, tensor.offset + nbytes(tensor), tensor.files.path(tensor.file)
            return sum(max(0, min(stop, b) - max(start, a)) for path, a, b in spans if path == file) / nbytes(tensor)

        return {name: of(tensor) for name, tensor in open_source(str(folder)).stored.items()}

    monkeypatch.setattr(watch.Watch, "read_into", counted)
    monkeypatch.setattr(watch, "file_sha256", hashed)
    return times


def of_matrices(times):
    return [count for name, count in times.items() if ".layers." in name and "norm" not in name]


@pytest.mark.parametrize(
    ("recipe", "family", "changes", "more"),
    [
        ("nvfp4_moe", "granitemoe", MANY_EXPERTS, ()),
        ("nvfp4_w4a16", "mixtral", MANY_EXPERTS, ("recipe.calibrator=mse",)),
        ("nvfp4", "llama", {}, ("recipe.calibrator=[awq,gptq]",)),
    ],
)
def test_one_reading_checks_the_source_and_one_serves_calibration_and_scores(
    recipe, family, changes, more, model, run, reads
):
    source = model(family, **changes)
    done = run(recipe, source, *SCORED, *more)
    times = reads(source)
    fates = {name: fate["fate"] for name, fate in done.manifest["tensors"].items()}
    assert {count for name, count in times.items() if fates[name] == "quantized"} == {2}
    assert all(count <= 3 for count in of_matrices(times))  # what is not quantized is read once more, to be copied
    assert evaluate(str(done.checkpoint), scoring_settings(SCORED)).as_json() == done.metrics["eval"]


def test_a_quantized_source_is_read_twice_too(run, reads, tmp_path):
    made = run("gguf_q8_0", gguf_models.save(tmp_path, "granitemoe"), "recipe.calibrator=max")
    (source,) = made.checkpoint.glob("*.gguf")
    before = reads(source)
    run("nvfp4_w4a16", source, *SCORED, "recipe.serve=[]")
    assert {count - before[name] for name, count in reads(source).items() if "_exps" in name} == {2}


def test_tracing_reads_a_sample_of_rows_and_fixtures_that_pass_read_nothing(model, run, reads, monkeypatch):
    monkeypatch.setattr("quantize.evaluation.fixture_prompts.Fixture.accepts", lambda *_: True)
    source = model("llama", hidden_size=256, intermediate_size=512, num_key_value_heads=4, head_dim=64)
    result = run("nvfp4", source, *SCORED[:3]).metrics["eval"]
    assert len(result["fixtures"]) == 8 and result["losses"]["groups"]
    assert all(2 < count <= 2 + 1 / 16 for count in of_matrices(reads(source)))


def test_only_a_layers_dense_matrices_and_a_few_experts_are_held(model, run, monkeypatch):
    def counted(self, *arguments):
        piece = find(self, *arguments)
        held.append((len(self._dense), len(self._experts)))
        return piece

    held, find = [], HeldReads._piece
    monkeypatch.setattr(HeldReads, "_piece", counted)
    run("nvfp4_moe", model("granitemoe", **MANY_EXPERTS), *SCORED)
    assert tuple(map(max, zip(*held, strict=True))) == (1, EXPERTS_HELD)


def test_a_failure_beside_the_calibration_costs_only_another_reading(model, run, reads, caplog):
    def run_to(self, place, whole=ModelPass.run_to):
        if place.layer == 2 and self.forwards.is_following:
            raise MemoryError
        whole(self, place)

    with mock.patch.object(ModelPass, "run_to", run_to):
        done = run("nvfp4", model("llama"), *SCORED)
    assert set(of_matrices(reads(model("llama")))) == {3} and "Scoring will read the source again" in caplog.text
    assert done.metrics["eval"] == run("nvfp4", model("llama"), *SCORED).metrics["eval"]


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gpt_oss", "gpt2"])
def test_some_rows_are_those_of_the_whole_matrix(family, model):
    source = open_source(str(model(family)))
    for matrix in source.matrices.values():
        rows = [1, matrix.shape[0] - 1]
        assert torch.equal(read_rows(source, matrix, rows), source.read(matrix)[rows])


def test_beside_a_gpu_it_is_read_twice_too(model, run, reads, monkeypatch):
    monkeypatch.setattr(numerics, "_references_only", ContextVar("references_only", default=True))
    source = model("granitemoe", **MANY_EXPERTS)
    with pretend_gpu():
        result = run("nvfp4_moe", source, *SCORED, "device=cuda").metrics["eval"]
    assert result["scores"]["kl"] > 0
    assert {count for name, count in reads(source).items() if "_proj" in name or "_linear" in name} == {2}
