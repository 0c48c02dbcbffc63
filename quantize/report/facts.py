"""What the summary, the report and the card all say of a run, as plain text."""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path, PurePath
from typing import Any

import yaml

from quantize.config.recipe import UNCORRECTED, Recipe
from quantize.evaluation.kl_limit import failure
from quantize.formats.registry import EXPORTS
from quantize.jsonfile import Json
from quantize.report.terminal import figure

ENGINES = {
    "vllm": ("vLLM", "vllm serve {}"),
    "sglang": ("SGLang", "python -m sglang.launch_server --model-path {}"),
    "tensorrt_llm": ("TensorRT-LLM", "trtllm-serve {}"),
}
SCORE_HEADER = ("scored on", "tokens", "KL", "std. error", "KL, 99th pct", "top-1 agreement", "perplexity", "source's")
IMATRIX_TIP = "calibrates anyway, so recipe.calibrator=imatrix lowers its experts' error in about the same time."
_CALIBRATOR_OPTIONS = ("awq", "gptq", "sinq")


def model_name(manifest: Json) -> str:
    """A hub id, or a folder's name without the path to it."""
    name = manifest["source"]["model"]
    return PurePath(name).name if PurePath(name).is_absolute() else name


def serve_command(manifest: Json, metrics: Json, where: str) -> str:
    """Empty if nothing is known to serve it. `where` is already quoted for a shell."""
    verdicts, fit = metrics["serving"], metrics.get("hardware")
    if fit and fit["support"] == "no":
        return ""
    if fit and verdicts.get("vllm", {}).get("status") in ("yes", "unknown"):  # the kernels that were judged are vLLM's
        stages = fit["count"] // fit["tp"]
        sizes = [f"--tensor-parallel-size {fit['tp']}"] * (fit["tp"] > 1) + [f"--pipeline-parallel-size {stages}"] * (
            stages > 1
        )
        is_amd = fit["name"].startswith("mi")
        own = (one for one in verdicts["vllm"].get("arguments", ()) if not (is_amd and "marlin" in one))
        return " ".join(
            dict.fromkeys(
                [
                    ENGINES["vllm"][1].format(where),
                    *own,
                    *fit.get("arguments", ()),
                    *sizes,
                    f"--max-model-len {fit['context']}",
                ]
            )
        )
    engine = next((name for name, verdict in verdicts.items() if verdict["status"] == "yes"), None)
    if engine is None:
        return EXPORTS[manifest["export"]].run_command(where, manifest.get("files", ()), fit and fit["context"])
    return " ".join([ENGINES[engine][1].format(where), *verdicts[engine].get("arguments", ())])


def load_call(manifest: Json, where: str) -> str:
    return f"quantize.load({where!r}{'' if manifest['source']['files'] else ', into=model'})"


def serving_rows(verdicts: Json) -> list[tuple[str, str, str]]:
    return [(ENGINES[engine][0], one["status"], "; ".join(serving_lines(one))) for engine, one in verdicts.items()]


def serving_lines(verdict: Json) -> list[str]:
    """A verdict's reasons, tensor-parallel sizes and notes. Earlier releases recorded only reasons."""
    sizes = ", ".join(map(str, verdict.get("tp_sizes", ())))
    asked = f"tp={verdict['tp']} was asked for; " if verdict.get("tp") else ""
    tp = [f"{asked}tensor-parallel sizes that fit: {sizes}"] if sizes else []
    return [*verdict["reasons"], *tp, *verdict.get("notes", ())]


def results(metrics: Json) -> list[Json]:
    """One for each text that the checkpoint was scored on, the latest first."""
    return [one for one in (metrics["eval"], *reversed(metrics.get("earlier_evals", ()))) if one]


def first_failure(scorings: Iterable[Json]) -> str | None:
    """Say why the first of these results that is past its limit is so. None if all are within theirs."""
    return next(filter(None, map(failure, scorings)), None)


def matrix_tally(manifest: Json) -> str:
    """By the calibrator that made them, which after a fallback is not the recipe's."""
    kinds = Counter((module["scheme"], module["calibrator"]) for module in manifest["modules"].values())
    return ", ".join(f"{count:,} {scheme} by {calibrator}" for (scheme, calibrator), count in kinds.most_common())


def score_rows(scores: Json) -> list[tuple[str, ...]]:
    rows = ([*scores["tasks"].items()] if len(scores["tasks"]) > 1 else []) + [("all", scores)]
    return [
        (
            *(task, f"{row['tokens']:,}", figure(row["kl"], ".4f"), figure(row["kl_stderr"], ".4f")),
            *(figure(row["kl_p99"], ".3f"), figure(row["top1_agreement"], ".1%")),
            *(figure(row["perplexity"], ",.2f"), figure(row["source_perplexity"], ",.2f")),
        )
        for task, row in rows
    ]


def scoring_text(result: Json) -> str:
    data = result["settings"]["data"]
    where = (PurePath(data).name or data) if data else "the built-in scoring text"
    kinds = set(result.get("scored", {}).values()) or {"all"}  # earlier releases scored all
    whose = "" if kinds == {"all"} else ", the assistant's only" + " in conversations" * (kinds != {"assistant"})
    return f"{result['scores']['tokens']:,} tokens of {where}{whose}"


def kl_verdict(result: Json) -> str:
    """A sentence on the KL, and on eval.max_kl if that was set."""
    kl, gate = result["scores"]["kl"], result.get("max_kl")
    measured = "KL could not be measured" if kl is None else f"KL is {kl:.4g}"
    if not gate:
        return f"{measured}."
    relation = "within" if gate["passed"] else "so it is not within" if kl is None else "above"
    return f"{measured}, {relation} eval.max_kl={gate['limit']}."


def fixture_tally(verdicts: Mapping[str, str]) -> str:
    line = f"{sum(verdict == 'passed' for verdict in verdicts.values())} of {len(verdicts)} passed"
    for verdict, words in (("regression", "regressions"), ("source_fails_too", "the source fails too")):
        if names := [name for name in verdicts if verdicts[name] == verdict]:
            line += f"; {words}: {', '.join(names)}"
    return line


def recipe(manifest: Json) -> Json:
    """The recipe as it ran, without the keys that had no say. It is valid as a recipe file."""
    whole = manifest["recipe"] | {"export": manifest["export"]}
    rules = {
        name: {key: value for key, value in rule.items() if _has_a_say(key, value)}
        for name, rule in whole["rules"].items()
    }
    used = {name for holder in (whole, *rules.values()) for name in holder.get("calibrator", ())}
    idle = {"demo_model", "rules", *(name for name in _CALIBRATOR_OPTIONS if name not in used)}
    idle |= {"ladder"} if not (whole.get("bits") or whole.get("size")) else set()
    shown = {key: value for key, value in whole.items() if key not in {*idle, *UNCORRECTED} and value not in (None, "")}
    corrections = {key: whole.get(key, earlier) for key, earlier in UNCORRECTED.items()}
    unusual = {key: value for key, value in corrections.items() if value != Recipe.model_fields[key].default}
    return shown | unusual | {"rules": rules}


def _has_a_say(key: str, value: object) -> bool:
    return (key, value) == ("symmetric", False) or (bool(value) and (key, value) != ("part", "text"))


class _Dumper(yaml.SafeDumper):
    """Lists on one line, and mappings as blocks, as in the shipped recipes."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, flow_style=True)


def as_yaml(content: Json) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120).rstrip("\n")


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def write_text(path: Path, text: str) -> None:
    """Whole or not at all."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8", newline="")
    partial.replace(path)
