"""`quantize publish`: the folder, its card, and what it leaves alone."""

import json
import os
import re
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import quantize
from quantize.cli import main
from quantize.data import Encoder
from quantize.publishing import links
from quantize.publishing.modelfile import go_template
from quantize.records.files import read_metrics, write_metrics
from quantize.report.release_card import memory_rows
from tests.formats import gguf_models, vision_models
from tests.report import records
from tests.runs.test_integrity import flip
from tests.source.mock_hub import MODEL
from tests.source.test_hub import hub  # noqa: F401

SECRET = "Zsecret"
SCORED = ("eval=quick", "eval.samples=2", "eval.fixtures=false", "eval.losses=false")
Q4, Q8, PARTS = "Tiny-Q4_K_M.gguf", "Tiny-Q8_0-00001-of-00002.gguf", "Tiny-Q8_0-0000?-of-00002.gguf"


@pytest.fixture(scope="module")
def made(run, tmp_path_factory):
    """A sweep's folder, in which every name of the user's has SECRET in it."""
    home = tmp_path_factory.mktemp(SECRET)
    source = gguf_models.save(home / f"{SECRET}-model", "llama")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (source / "LICENSE").write_text("Terms")
    (source / "generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.6, "do_sample": true}')
    (text := home / f"{SECRET}.txt").write_text(f"{SECRET} {gguf_models.TEXT}")
    keys = {
        "gguf_q4_k_m": ("recipe.calibrator=imatrix", f"data={text}"),
        "gguf_q8_0": ("shard_size=800kB",),
        "gguf_auto": ("recipe.bits=6", "recipe.calibrator=mse"),
        "int4": (),
    }
    for recipe, own in keys.items():
        done = run(recipe, source, *own, *SCORED, f"eval.data={text}")
        shutil.copytree(done.checkpoint.parent, home / "sweep" / f"{SECRET}-{recipe}")
    return home / "sweep"


@pytest.fixture
def sweep(made, tmp_path):
    """Return a copy of the sweep that the test may change, with its runs by their recipes."""
    folder = shutil.copytree(made, tmp_path / "sweep")
    return SimpleNamespace(folder=folder, **{run.name.partition("-")[2]: run for run in folder.iterdir()})


@pytest.fixture
def cli(capsys):
    def call(*words):
        return main(list(map(str, words))), "".join(capsys.readouterr())

    return call


@pytest.fixture
def publish(cli, tmp_path):
    with mock.patch("quantize.publishing.contents.size_plot", return_value=b"plot"):  # drawing is slow
        yield lambda *words: cli("publish", "name=Tiny", f"out={tmp_path / 'out'}", *words)


@pytest.fixture(scope="module")
def release(made):
    (made / f"{SECRET}-int4/checkpoint/notes.txt").write_text(SECRET)
    assert main(["publish", str(made), f"out={made.parent / 'release'}", "repo=me/Tiny-GGUF"]) == 0
    return made.parent / "release"


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_folder_has_each_size_under_its_usual_name_and_nothing_private(release):
    files, auto = files_in(release), next(release.glob("*AUTO*")).name
    assert re.fullmatch(r"Tiny-AUTO-[56]\.\d\dbpw\.gguf", auto)
    assert {file.partition("/")[0] for file in files} == {
        *(Q4, Q8, "Tiny-Q8_0-00002-of-00002.gguf", auto, "Tiny-INT4", "manifests"),
        *("README.md", "sizes.png", "Modelfile", "LICENSE", "release.json", "imatrix.gguf"),
    }
    assert files["sizes.png"].startswith(b"\x89PNG") and "Tiny-INT4/config.json" in files
    assert [file for file, content in files.items() if SECRET.lower().encode() in content.lower()] == []


def test_the_card_gives_each_sizes_figures_and_commands(release, made):
    card = ModelCard.load(release / "README.md")
    assert card.data.license == "mit" and {"gguf", "quantized"} <= set(card.data.tags) and not card.data.base_model
    tokens = MarkdownIt("commonmark").enable("table").parse(card.text)
    inline = [child for token in tokens for child in token.children or ()]
    targets = {child.attrs.get("href") or child.attrs.get("src") for child in inline} - {None}
    assert {Q4, Q8, "sizes.png", "Tiny-INT4/README.md"} <= targets and all((release / one).exists() for one in targets)
    row = next(line for line in card.text.splitlines() if line.startswith("| [Q4_K_M]"))
    scores, size = read_metrics(made / f"{SECRET}-gguf_q4_k_m").eval.scores, (release / Q4).stat().st_size
    assert f"| {size / 1e3:.1f}\N{NO-BREAK SPACE}kB |" in row and row.endswith(
        f"| {scores.kl:.4f} | {scores.top1_agreement:.1%} |"
    )
    code = "".join(token.content for token in tokens if token.type == "fence")
    assert "llama-server -hf me/Tiny-GGUF:Q8_0 -c 1024\n" in code and "vllm serve ./Tiny-INT4\n" in code
    lines = (release / "Modelfile").read_text().splitlines()
    assert lines[0] == f"FROM ./{Q4}" and {'PARAMETER stop "</s>"', "PARAMETER temperature 0.6"} <= set(lines)


def test_every_size_verifies_against_its_hashes(release, cli, tmp_path):
    status, printed = cli("verify", folder := shutil.copytree(release, tmp_path / "copy"))
    assert (status, printed.count(": passed\n")) == (0, 4)
    flip(max(folder.glob(PARTS)))
    (folder / Q4).unlink()
    assert "Tiny-Q8_0-00002-of-00002.gguf has changed" in str(quantize.verify(folder / Q8).errors)
    status, printed = cli("verify", folder)
    assert (status, printed.count(": passed\n")) == (1, 2) and f"{Q4}: FAILED\n  error: it is not in the" in printed
    next(folder.glob("manifests/*AUTO*")).unlink()
    (folder / "Tiny-INT4/manifest.json").unlink()
    printed = cli("verify", folder)[1]
    assert ": passed" not in printed and printed.count(".json is missing, so its hashes cannot be checked") == 2


def test_a_size_verifies_on_the_hub_and_is_a_source(release, hub, plan, tmp_path):  # noqa: F811
    hub.folder = shutil.copytree(release, tmp_path / "copy")
    flip(hub.folder / Q4)
    assert quantize.verify(f"{MODEL}/{Q8}").ok and "has changed" in str(quantize.verify(f"{MODEL}/{Q4}").errors)
    assert plan("gguf_q4_k_m", release / Q8).choices


def test_a_model_that_is_renamed_in_its_run_verifies_and_is_published(sweep, publish, tmp_path):
    for part in sweep.gguf_q8_0.glob("checkpoint/*.gguf"):
        last = part.rename(part.with_name(part.name.replace("model", "Mine")))
    assert quantize.verify(sweep.gguf_q8_0).ok and quantize.verify(last).ok
    assert publish(sweep.gguf_q8_0)[0] == 0 and quantize.verify(tmp_path / "out" / Q8).ok


def test_runs_share_a_projector_unless_theirs_differ(run, publish, cli, tmp_path):
    source, out = vision_models.save(tmp_path / "source", "smolvlm"), tmp_path / "out"
    keys = {"gguf_q8_0": "f16", "gguf_q6_k": "f16", "gguf_f16": "q8_0"}
    runs = [run(recipe, source, f"export.projector={kind}").checkpoint for recipe, kind in keys.items()]
    assert publish(*runs)[0] == 0 == cli("verify", out)[0]
    assert sorted(path.name for path in out.glob("mmproj*")) == ["mmproj-Tiny-F16.gguf", "mmproj.gguf"]
    assert "-m Tiny-Q8_0.gguf --mmproj mmproj.gguf" in (out / "README.md").read_text()
    assert "\nFROM ./mmproj.gguf\n" in (out / "Modelfile").read_text()
    flip(out / "mmproj.gguf")
    assert not quantize.verify(out / "Tiny-Q8_0.gguf").ok and quantize.verify(out / "Tiny-F16.gguf").ok


@pytest.mark.parametrize("is_root", [False, True])
def test_no_edit_of_the_folder_reaches_a_run(sweep, publish, tmp_path, monkeypatch, is_root):
    monkeypatch.setattr(os, "geteuid", lambda: 0 if is_root else 1000)
    monkeypatch.setattr(links, "_clone", lambda source, target: False)
    before, (status, printed) = files_in(sweep.folder), publish(sweep.folder)
    assert status == 0 and ("link=true links them anyway" in printed) == is_root
    paths = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    linked = [path for path in paths if path.stat().st_nlink > 1]
    assert len(linked) == (0 if is_root else 5) and not any(path.is_symlink() for path in paths)
    for path in paths:
        if is_root or path.stat().st_mode & stat.S_IWUSR:
            with path.open("r+b") as file:
                file.write(b"edited")
    assert files_in(sweep.folder) == before


def test_links_can_be_asked_for_and_a_full_disk_is_refused_first(sweep, publish, tmp_path, monkeypatch):
    monkeypatch.setattr(links, "_clone", lambda source, target: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    status, printed = publish(sweep.gguf_q4_k_m, "link=false")
    assert status == 2 and "1.0 kB are free" in printed and files_in(tmp_path / "out") == {}
    assert publish(sweep.gguf_q4_k_m, "link=true")[0] == 0
    assert (tmp_path / "out" / Q4).samefile(sweep.gguf_q4_k_m / "checkpoint/model.gguf")


def test_publishing_again_adds_sizes_and_loses_nothing(sweep, publish, tmp_path):
    out = tmp_path / "out"
    assert f"Upload    hf upload Tiny-GGUF {out} ." in publish(sweep.gguf_q4_k_m)[1]
    (out / "Modelfile").write_text("mine")
    (out / "logo.png").write_text("mine")
    status, printed = publish(sweep.folder)
    assert status == 0 and "Modelfile has your edits" in printed and "also holds logo.png" in printed
    assert "[Q8_0]" in (out / "README.md").read_text()
    before, (status, printed) = files_in(out), publish(sweep.gguf_q8_0)
    assert status == 2 and "overwrite=true" in printed and files_in(out) == before
    assert publish(sweep.gguf_q8_0, "overwrite=true")[0] == 0
    assert not (out / Q4).exists() and not (out / "Tiny-INT4").exists()
    assert (out / "Modelfile").read_text() == (out / "logo.png").read_text() == "mine"
    (out / Q4).write_text("mine")
    status, printed = publish(sweep.folder, "overwrite=true")
    assert status == 2 and f"holds {Q4}, not as `publish` wrote it" in printed


def test_another_importance_matrix_or_name_needs_no_overwrite(sweep, publish, tmp_path):
    assert publish(sweep.gguf_q4_k_m)[0] == 0
    flip(imatrix := sweep.gguf_q4_k_m / "imatrix.gguf")
    assert publish(sweep.gguf_q4_k_m, "name=Other")[0] == 0
    files = files_in(tmp_path / "out")
    assert files["imatrix.gguf"] == imatrix.read_bytes() and "Other-Q4_K_M.gguf" in files and Q4 not in files


def test_an_importance_matrix_that_the_user_put_in_a_run_is_left_out(sweep, publish, tmp_path):
    ours = shutil.copy(imatrix := sweep.gguf_q4_k_m / "imatrix.gguf", sweep.gguf_q8_0)
    imatrix.write_bytes(Path(ours).read_bytes().replace(b"calibration text", f"/{SECRET}/text.txt"[:16].encode()))
    status, printed = publish(sweep.gguf_q4_k_m, sweep.gguf_q8_0)
    assert (status, printed.count("not as a run wrote it")) == (0, 2) and not (tmp_path / "out/imatrix.gguf").exists()


def rescore(run, **changes):
    metrics = read_metrics(run)
    write_metrics(run, metrics.replace(eval=metrics.eval.replace(scores=metrics.eval.scores.replace(**changes))))


def test_runs_that_are_ruined_beaten_or_scored_on_other_text_are_named(sweep, publish):
    rescore(sweep.int4, kl=3.0)
    rescore(sweep.gguf_q8_0, kl=0.5)
    rescore(sweep.gguf_auto, tokens=7)
    (sweep.folder / "cut-short").mkdir()
    (sweep.folder / "cut-short/quantize.log").touch()
    result = json.loads(publish(sweep.folder, "--json")[1].rpartition("\n}")[0] + "\n}")
    assert [one["kl"] is None for one in result["checkpoints"]] == [False, True, False]
    for note in (
        "cut-short is unfinished",
        "int4 is left out. FAILED",
        "Q8_0 is larger than Q4_K_M",
        "bpw is not scored on",
    ):
        assert note in str(result["notes"])


def test_mistakes_are_refused_before_anything_is_written(sweep, publish, cli, run, model, tmp_path):
    def refused(*words, status=2):
        found, printed = publish(*words)
        assert found == status and not (tmp_path / "out").exists()
        return printed

    assert "Name the runs" in refused() and "Name the runs" in cli("publish", sweep.folder)[1]
    assert "Did you mean repo?" in refused(sweep.folder, "rep=a/b")
    assert "repo takes a hub id" in refused(sweep.folder, "repo=a") and "name takes" in refused(
        sweep.folder, "name=../a"
    )
    assert "with imatrix in its name" in refused(sweep.folder, "name=Tiny-imatrix")
    assert "is not a folder" in refused(tmp_path / "nothing")
    assert "has private files" in refused(sweep.folder, f"out={sweep.int4 / 'release'}")
    assert "which would be uploaded" in refused(sweep.folder, f"out={sweep.folder}")
    assert "hold your paths" in refused(records.STORED / "gguf")
    assert "different models" in refused(sweep.folder, records.STORED.with_name("v2") / "gguf")
    source = json.loads((sweep.int4 / "private_manifest.json").read_text())["source"]["model"]
    assert "both be called Q8_0" in refused(sweep.folder, run("gguf_q8_0", Path(source)).checkpoint)
    flip(sweep.gguf_q4_k_m / "checkpoint/model.gguf")
    assert "model.gguf in" in refused(sweep.folder, status=1)


def test_each_amount_of_memory_gets_the_closest_size_that_fits():
    sizes = {"small": (3.0, 0.3), "worse": (5.0, 0.4), "middle": (7.0, 0.1), "large": (13.0, 0.01)}
    items = [SimpleNamespace(label=label, memory=gb * 1e9, size=gb, kl=kl) for label, (gb, kl) in sizes.items()]
    assert memory_rows(SimpleNamespace(ggufs=items)) == [
        ["4 GB", "small", "small"],
        ["8 GB", "middle", "small"],
        ["12 GB", "middle", "middle"],
        ["16 GB", "large", "middle"],
        ["24 GB or more", "large", "large"],
    ]


@pytest.mark.parametrize(
    ("turn", "is_regular"),
    [
        ("<{{ m.role }}>{{ m.content }}", True),
        ("{{ loop.index }}. {{ m.content }}", False),
        ('"""{{ m.content }}', False),
    ],
)
def test_only_a_regular_chat_template_is_put_in_a_modelfile(own_model, turn, is_regular):
    folder = own_model("llama")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}<assistant>")
    template = go_template(Encoder(folder))
    start = "{{ if .System }}<system>{{ .System }}<user>{{ else }}<user>{{ end }}{{ range"
    assert template.startswith(start) if is_regular else template is None
