"""Whether this checkout writes the shards that another does, on this machine: for a change that should alter none.

    python -m benchmarks.same_bytes OTHER_CHECKOUT

Tiny models go through every calibrator: as they are, spilled, resumed, and on two ranks. Each checkout runs this file
as a script, so it uses the public API alone.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
COMMON = ["calib.samples=12", "calib.seq_len=64", "calib.batch_size=2", "eval=none", "recipe.serve=[]"]
CHAINS = ("max", "mse", "awq", "hessian", "gptq", "[awq,hessian]", "[awq,gptq]")
FAMILIES = ("qwen3_5_moe_text", "deepseek_v3", "llama4", "gpt_oss", "gpt2", "glm5_next", "gemma3", "idefics3")
WAYS = ("plain", "spilled", "resumed")


def cases() -> Iterator[tuple[str, str, list[str], tuple[str, ...]]]:
    """The family, the recipe, its overrides, and the ways to run it on one rank."""
    for family in ("llama", "granitemoe"):
        for chain in CHAINS:
            yield family, "nvfp4", [f"recipe.calibrator={chain}", "recipe.kv_cache=fp8"], WAYS
        for chain in ("sinq", "[awq,sinq]"):
            yield (
                family,
                "sinq_4bit",
                [f"recipe.calibrator={chain}", *["recipe.rules.experts=null"] * (family != "llama")],
                WAYS,
            )
        for recipe in ("auto", "fp8", "mxfp8", "int4", "mlx_nvfp4"):
            yield family, recipe, [], WAYS[:1]
        yield family, "mlx_4bit", ["recipe.calibrator=gptq"], WAYS[:1]
    yield "granitemoe", "nvfp4_moe", ["recipe.calibrator=gptq"], WAYS
    for family in FAMILIES:
        for chain in ("mse", "awq", "[awq,gptq]"):
            yield family, "nvfp4", [f"recipe.calibrator={chain}"], WAYS[:1]


class Stop(BaseException):
    pass


def work(folder: Path, result: Path) -> None:
    import quantize

    is_one_rank, stopping, hashes = "RANK" not in os.environ, [], {}

    def stop(event: str, arguments: tuple[object, ...]) -> None:
        if stopping and event == "open" and "step-0002" in str(arguments[0]):
            raise Stop(stopping.pop())

    sys.addaudithook(stop)
    for number, (family, recipe, overrides, ways) in enumerate(cases()):
        source, out = folder / family, result.with_suffix("") / str(number)
        is_modelopt = quantize.plan(recipe, source, overrides=[*COMMON, *overrides]).export == "modelopt"
        options = [*COMMON, *overrides, *["export.state=false", "export.summary=false"] * is_modelopt]
        for way in ways if is_one_rank else ["two ranks"] * (ways == WAYS):
            chosen = {"out": out / way, "overrides": options + ["memory_limit=0"] * (way == "spilled")}
            if way == "resumed":
                stopping.append(True)
                with suppress(Stop):
                    quantize.run(recipe, source, **chosen)
            manifest = quantize.run(recipe, source, **chosen).manifest
            assert bool(manifest["resumed_layers"]) == (way == "resumed")
            found = {key: manifest[key] for key in ("files", "modules", "kv_amax", "tensors")}
            hashes[f"{family} {recipe} {' '.join(overrides)}, {way}"] = found
    if os.environ.get("RANK", "0") == "0":
        result.write_text(json.dumps(hashes))


def measure(checkout: Path, folder: Path, name: str, ranks: int) -> dict[str, object]:
    result = folder / f"{name}-{ranks}.json"
    if name == "here" or not result.exists():
        shutil.rmtree(result.with_suffix(""), ignore_errors=True)
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
        own = [place | {"WORLD_SIZE": str(ranks), "RANK": str(r), "LOCAL_RANK": str(r)} for r in range(ranks)]
        common = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", __file__, "--work", str(result), "--folder", str(folder), str(checkout)]
        processes = [subprocess.Popen(command, env=common | (one if ranks > 1 else {})) for one in own]
        if any([process.wait() for process in processes]):  # noqa: C419  # wait for all
            sys.exit(f"The runs of {checkout} failed.")
    return dict(json.loads(result.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--folder", type=Path, default=HERE / "outputs/same-bytes", help="keeps the other's results")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    folder, other = arguments.folder.resolve(), arguments.other.resolve()
    if arguments.work:
        return work(folder, arguments.work)
    from tests import tiny

    for family in {case[0] for case in cases()} - {path.name for path in folder.glob("*")}:
        tiny.save(folder / family, family, **{} if family in FAMILIES else {"num_hidden_layers": 3})
    theirs, ours = {}, {}
    for ranks in arguments.ranks:
        theirs |= measure(other, folder, other.name, ranks)
    for ranks in arguments.ranks:
        ours |= measure(HERE, folder, "here", ranks)
    differing = [case for case in theirs if theirs[case] != ours[case]]
    print(*(f"differs: {case}" for case in differing), sep="\n")
    print(f"{len(theirs) - len(differing)} of {len(theirs)} runs have the same hashes and records.")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
