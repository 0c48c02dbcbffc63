import csv
import json
import shutil

import pytest

from quantize.cli import main
from quantize.report import charts
from tests.report.records import MARKUP, STORED, read, run_folder


@pytest.fixture
def compare(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(charts, "front", lambda points: "data:,")
    return lambda *words: (main(["compare", *map(str, words)]), *capsys.readouterr())


def rows(folder):
    with (folder / "comparison.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_front_holds_the_runs_that_no_other_beats(compare, tmp_path):
    points = {"small": (1, 0.4), "tie": (1, 0.4), "worse": (1, 0.5), "large": (3, 0.1), "larger": (4, 0.1)}
    for name, (size, kl) in (points | {"unscored": (1, None)}).items():
        run_folder(tmp_path / "sweep" / name, 1000 * size, kl)
    (tmp_path / "sweep/cut").mkdir()
    (tmp_path / "sweep/cut/quantize.log").touch()
    status, out, _ = compare("sweep")
    marks = {"small": "True", "tie": "True", "worse": "False", "large": "True", "larger": "False", "unscored": ""}
    assert status == 0 and {row["run"]: row["pareto"] for row in rows(tmp_path / "sweep")} == marks
    assert [line.split()[1] for line in out.splitlines() if line.startswith("*")] == ["small", "tie", "large"]
    assert "cut is unfinished" in out and "cut is unfinished" in (tmp_path / "sweep/report.html").read_text()
    assert compare("sweep")[0] == 0  # it replaces its own files


def test_other_sources_and_other_text_are_never_ranked_together(compare, tmp_path):
    source = read(STORED / "modelopt")[0]["source"]
    run_folder(tmp_path / "best", 1000, 0.1)
    run_folder(tmp_path / "moved", 2000, 0.2, source=source | {"model": "/elsewhere/copy"})
    run_folder(tmp_path / "text", 2000, 0.2, text="b")
    run_folder(tmp_path / "namesake", 2000, 0.2, source=source | {"files": {"config.json": "0"}})
    found = {run["run"]: (run["group"], run["pareto"]) for run in json.loads(compare(".", "--json")[1])["runs"]}
    assert found.pop("moved") == (found["best"][0], False)
    assert sorted(found.values()) == [(1, True), (2, True), (3, True)]
    assert "3 groups" in compare(".")[1]


def test_runs_of_one_recipe_are_named_by_what_differs(compare, tmp_path):
    recipe = read(STORED / "modelopt")[0]["recipe"]
    for name, changes in {"a": {}, "b": {"kv_cache": "none"}, "c": {"kv_cache": "none"}}.items():
        run_folder(tmp_path / name, recipe_name="mine", recipe=recipe | changes)
    compare("a", "b/checkpoint", "c", "./a", "out=here")
    labels = [row["run"] for row in rows(tmp_path / "here")]
    assert labels == ["mine kv_cache=fp8", "mine kv_cache=none (b)", "mine kv_cache=none (c)"]


def test_a_run_compares_from_inside_its_folder(compare, tmp_path, monkeypatch):
    monkeypatch.chdir(run_folder(tmp_path / "run"))
    assert compare(".")[0] == 0 and not (tmp_path / "run/report.html").exists()


def test_stored_runs_compare(compare, tmp_path):
    runs = sorted(path.parent for path in STORED.glob("*/run.json"))
    status, out, _ = compare(*runs)
    sizes = {row["export"]: int(row["size_bytes"]) for row in rows(tmp_path / "outputs/comparison")}
    assert status == 0 and "No run has scores" in out
    assert sizes == {
        run.name: sum(
            path.stat().st_size for path in run.glob("checkpoint/*") if path.suffix in (".safetensors", ".gguf")
        )
        for run in runs
    }


@pytest.mark.parametrize("name", ['=HYPERLINK("x","y")', "+1+1", "-2+3", "@SUM(A1)", " =1+1", "\t=1+1", "\r=1+1"])
def test_a_formula_stays_text_in_the_csv(compare, tmp_path, name):
    source = read(STORED / "modelopt")[0]["source"]
    run_folder(tmp_path / "=run", kl=0.25, recipe_name=name, source=source | {"model": name})
    compare("=run", "out=.")
    (row,) = rows(tmp_path)
    assert all(row[key].startswith("'") and row[key].endswith(name.strip()) for key in ("run", "recipe", "model"))
    assert (row["folder"], row["kl"]) == ("'=run", "0.25")


def test_markup_and_control_characters_stay_text_on_the_terminal(compare, tmp_path):
    run_folder(
        tmp_path / "run",
        recipe_name="[red]:smile:\x1b[2J\n2 forged\u202e",
        source={"model": MARKUP, "revision": None, "files": {}},
    )
    out = compare("run")[1]
    assert r"[red]:smile:\x1b[2J\n2 forged\u202e" in out and MARKUP in out


def test_mistakes_exit_2_and_replace_nothing(compare, tmp_path):
    run_folder(tmp_path / "run")
    shutil.copytree(STORED / "mlx/checkpoint", tmp_path / "lone")
    (run_folder(tmp_path / "damaged") / "metrics.json").write_text("{}")
    for file in ("page/report.html", "sheet/comparison.csv"):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).write_text("mine")
    for words, message in {
        (): "Name the runs",
        ("absent",): "not a folder",
        ("page",): "holds none",
        ("lone",): "no run around it",
        ("damaged",): "is damaged",
        ("run", "out=run"): "belongs to one run",
        ("run", "out=page"): "would replace",
        ("run", "out=sheet"): "would replace",
    }.items():
        status, out, error = compare(*words)
        assert (status, out) == (2, "") and message in error
    assert [path.read_text() for path in (*tmp_path.glob("*/*.html"), *tmp_path.glob("*/*.csv"))] == ["mine"] * 2
