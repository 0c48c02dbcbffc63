"""Checks that this checkout writes the same shards as another on this machine, after a change that should alter none.

    python -m benchmarks.same_bytes OTHER_CHECKOUT [--only REGEX] [--ranks 1]

Tiny models go through every calibrator and every export: as they are, spilled, resumed, and on two ranks. The shards'
hashes and the modules' records are compared, and in some cases the scores and their tracing too. The other checkout's
results are cached. Each checkout runs this file as a script, so it uses the public API alone.
"""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parents[1]
COMMON = ["calib.samples=12", "calib.seq_len=64", "calib.batch_size=2", "recipe.serve=[]"]
SCORED = ("eval=quick", "eval.samples=5", "eval.seq_len=32", "eval.fixtures=false")
FAMILIES = ("qwen3_5_moe_text", "deepseek_v3", "llama4", "gpt_oss", "gpt2", "glm5_next", "gemma3", "idefics3")
GGUF = "gguf_"  # before the name of a model that has a tokenizer and widths that llama.cpp takes
MODELOPT = ("nvfp4", "nvfp4_awq", "nvfp4_moe", "auto", "fp8", "mxfp8")  # their side files are slow, and are left out
TWO_RANKS = "two ranks"
EVERY_WAY = ("plain", "spilled", "resumed", TWO_RANKS)
CHAINS = {
    **dict.fromkeys(("max", "awq", "smooth", "gptq", "descent", "admm", "[awq,hessian]"), ("plain",)),
    **dict.fromkeys(("imatrix", "hessian", "best"), ("plain", TWO_RANKS)),
    **dict.fromkeys(("mse", "[awq,gptq]"), EVERY_WAY),
}


class Case(NamedTuple):
    model: str
    recipe: str
    overrides: tuple[str, ...] = ()
    ways: tuple[str, ...] = ("plain",)

    def name(self, way: str) -> str:
        return " ".join([self.model, self.recipe, *self.overrides]) + f", {way}"


def cases() -> Iterator[Case]:
    for model in ("llama", "granitemoe"):
        for chain, ways in CHAINS.items():
            yield Case(model, "nvfp4", (f"recipe.calibrator={chain}", "recipe.kv_cache=fp8"), ways)
        dense_only = () if model == "llama" else ("recipe.rules.experts=null",)
        yield Case(model, "sinq_4bit", ("recipe.calibrator=sinq", *dense_only))
        yield Case(model, "sinq_4bit", ("recipe.calibrator=[awq,sinq]", *dense_only), EVERY_WAY)
        for recipe in ("auto", "fp8", "fp8_dynamic_gptq", "mxfp8", "int4", "w4a8", "mlx_nvfp4"):
            yield Case(model, recipe)
        yield Case(model, "mlx_4bit", ("recipe.calibrator=gptq",))
        yield Case(model, "fp8_block", ("export=fp8",))
        yield Case(model, "nvfp4_awq", ("export=state_dict",))
        yield Case(model, "nvfp4_awq", ("recipe.kv_cache=fp8", *SCORED))
        for chain in ("imatrix", "best"):
            yield Case(GGUF + model, "gguf_q4_k_m", (f"recipe.calibrator={chain}",))
    yield Case(GGUF + "granitemoe", "gguf_auto", SCORED)
    yield Case("granitemoe", "nvfp4_moe", ("recipe.calibrator=gptq",), EVERY_WAY)
    for model in FAMILIES:
        for chain in ("awq", "best"):
            yield Case(model, "nvfp4", (f"recipe.calibrator={chain}",))


def selected(only: str, ranks: int) -> dict[str, tuple[Case, str]]:
    """Return each run that matches `only` and is for that many ranks, by its name."""
    runs = {case.name(way): (case, way) for case in cases() for way in case.ways if (way == TWO_RANKS) == (ranks > 1)}
    return {name: run for name, run in runs.items() if re.search(only, name)}


def read_results(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


class Stop(BaseException):
    pass


def run_cases(folder: Path, path: Path, runs: dict[str, tuple[Case, str]]) -> None:
    """Do the runs with whichever `quantize` is on the path, and add their results to the file at `path`."""
    import quantize

    stops_pending, results = [], read_results(path)

    def stop_at_third_layer(event: str, arguments: tuple[object, ...]) -> None:
        if stops_pending and event == "open" and "step-0002" in str(arguments[0]):
            raise Stop(stops_pending.pop())

    sys.addaudithook(stop_at_third_layer)
    with suppress(ImportError):  # a commit without it saves after every layer anyway
        from quantize.engine.store import schedule

        vars(schedule).update(clock=lambda: 0.0, LEAST_SECONDS=0)
    for number, (name, (case, way)) in enumerate(runs.items()):
        source, out = folder / case.model, path.with_suffix("") / str(number)
        overrides = [*COMMON, *case.overrides]
        if SCORED[0] not in overrides:
            overrides.append("eval=none")
        if case.recipe in MODELOPT and not any(override.startswith("export=") for override in overrides):
            overrides += ["export.state=false", "export.summary=false"]
        if way == "spilled":
            overrides.append("memory_limit=0")
        if way == "resumed":
            stops_pending.append(True)
            with suppress(Stop):
                quantize.run(case.recipe, source, out=out, overrides=overrides)
        done = quantize.run(case.recipe, source, out=out, overrides=overrides)
        manifest, evaluation = done.manifest, done.metrics.get("eval") or {}
        assert bool(manifest["resumed_layers"]) == (way == "resumed")
        results[name] = {
            "shards": {
                file: sha for file, sha in manifest["files"].items() if file.endswith((".safetensors", ".gguf"))
            },
            **{key: manifest[key] for key in ("modules", "kv_amax", "tensors")},
            **{key: evaluation.get(key) for key in ("scores", "losses")},
        }
        if os.environ.get("RANK", "0") == "0":
            path.write_text(json.dumps(results))


def measure(checkout: Path, folder: Path, path: Path, only: str, ranks: int) -> dict[str, Any]:
    """Return a checkout's results. Only the runs that the file at `path` lacks are done."""
    wanted = selected(only, ranks)
    if missing := wanted.keys() - read_results(path).keys():
        shutil.rmtree(path.with_suffix(""), ignore_errors=True)
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
        cache = path.with_suffix("") / "cache"  # so that neither checkout takes over what the other has measured
        common = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1", "QUANTIZE_CACHE": str(cache)}
        command = [sys.executable, "-P", __file__, str(checkout), "--write", str(path), "--folder", str(folder)]
        command += ["--ranks", str(ranks), "--only", "|".join(f"^{re.escape(name)}$" for name in missing)]
        processes = []
        for rank in range(ranks):
            place = group | {"WORLD_SIZE": str(ranks), "RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            processes.append(subprocess.Popen(command, env=common | place))
        if any([process.wait() for process in processes]):  # noqa: C419  # wait for all
            sys.exit(f"The runs of {checkout} failed.")
    return {name: result for name, result in read_results(path).items() if name in wanted}


def save_models(folder: Path) -> None:
    for model in {case.model for case in cases()} - {path.name for path in folder.glob("*")}:
        from tests import tiny
        from tests.formats import gguf_models

        if model.startswith(GGUF):
            gguf_models.save(folder / model, model.removeprefix(GGUF))
        else:
            tiny.save(folder / model, model, **{} if model in FAMILIES else {"num_hidden_layers": 3})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--folder", type=Path, default=HERE / "outputs/same-bytes", help="keeps the other's results")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], choices=[1, 2])
    parser.add_argument("--only", default="", help="a regular expression, such as 'llama nvfp4.*gptq.*plain'")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    folder, other, only = arguments.folder.resolve(), arguments.other.resolve(), arguments.only
    if arguments.write:
        return run_cases(folder, arguments.write, selected(only, *arguments.ranks))
    save_models(folder)
    theirs, ours = {}, {}
    for ranks in arguments.ranks:
        theirs |= measure(other, folder, folder / f"{other.name}-{ranks}.json", only, ranks)
    for ranks in arguments.ranks:
        (path := folder / f"here-{ranks}.json").unlink(missing_ok=True)
        ours |= measure(HERE, folder, path, only, ranks)
    differing = [name for name in theirs if theirs[name] != ours[name]]
    for name in differing:
        print(f"{name}: {', '.join(key for key, value in theirs[name].items() if value != ours[name][key])} differ")
    print(f"{len(theirs) - len(differing)} of {len(theirs)} runs have the same hashes and records.")
    sys.exit(bool(differing) or not theirs)


if __name__ == "__main__":
    main()
