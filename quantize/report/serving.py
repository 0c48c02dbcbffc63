"""Says which engines serve a checkpoint, how it fits its hardware, and which command runs it."""

from collections.abc import Iterable, Mapping
from typing import Any

from quantize.formats.registry import EXPORTS
from quantize.jsonfile import Json
from quantize.records.manifest import Manifest
from quantize.records.metrics import HardwareFit, Metrics, ServingVerdict
from quantize.report.terminal import counted, say, size
from quantize.serving.kernels import WORDS

Verdicts = Mapping[Any, ServingVerdict]  # by engine

_TITLES = {"vllm": "vLLM", "sglang": "SGLang", "tensorrt_llm": "TensorRT-LLM"}
_COMMANDS = {
    "vllm": "vllm serve",
    "sglang": "python -m sglang.launch_server --model-path",
    "tensorrt_llm": "trtllm-serve",
}


def as_verdicts(content: Json) -> Verdicts:
    return {engine: ServingVerdict(**verdict) for engine, verdict in content.items()}


def serve_command(manifest: Manifest, metrics: Metrics, where: str) -> str:
    command = command_for(manifest.export, manifest.files, metrics.serving, metrics.hardware, where)
    return command and " ".join([command, *manifest.run_options])


def command_for(export: str, files: Iterable[str], verdicts: Verdicts, fit: HardwareFit | None, where: str) -> str:
    """Return the command that serves a checkpoint, or "" if none is known. `where` is already quoted for a shell."""
    if fit and fit.support == "no":
        return ""
    if fit and (vllm := verdicts.get("vllm")) and vllm.status != "no":  # the kernels that were judged are vLLM's
        is_amd = fit.name.startswith("mi")
        arguments = [argument for argument in vllm.arguments if not (is_amd and "marlin" in argument)] + fit.arguments
        sizes = {"tensor": fit.tp, "pipeline": fit.count // fit.tp}
        arguments += [f"--{kind}-parallel-size {count}" for kind, count in sizes.items() if count > 1]
        return " ".join([_COMMANDS["vllm"], where, *dict.fromkeys(arguments), f"--max-model-len {fit.context}"])
    for engine, verdict in verdicts.items():
        if verdict.status == "yes":
            return " ".join([_COMMANDS[engine], where, *verdict.arguments])
    return EXPORTS[export].run_command(where, files, fit.context if fit else None)


def verdict_rows(verdicts: Verdicts) -> list[tuple[str, str, str]]:
    return [(_TITLES[engine], verdict.status, "; ".join(_details(verdict))) for engine, verdict in verdicts.items()]


def print_verdicts(verdicts: Verdicts) -> None:
    if verdicts:
        say("", "Serving, by each engine's rules")
    for engine, verdict in verdicts.items():
        first, *rest = _details(verdict) or [""]
        say(f"  {_TITLES[engine]:13} {verdict.status:8} {first}".rstrip(), *(f"{'':25}{line}" for line in rest))


def _details(verdict: ServingVerdict) -> list[str]:
    asked = f"tp={verdict.tp} was asked for; " if verdict.tp else ""
    sizes = f"{asked}tensor-parallel sizes that fit: {', '.join(map(str, verdict.tp_sizes))}"
    return [*verdict.reasons, *([sizes] if verdict.tp_sizes else []), *verdict.notes]


def machine(name: str, count: int, memory_bytes: int) -> str:
    return f"{count} x {name} ({memory_bytes / 1e9:,.0f} GB)"


def print_fit(fit: HardwareFit) -> None:
    more = f", with room for {counted(fit.sequences, 'such sequence')}" if fit.sequences else ""
    prompt = f" ({size(fit.prompt_bytes)} more to read a prompt)" if fit.prompt_bytes else ""
    say("", f"On {machine(fit.name, fit.count, fit.memory_bytes)}")
    say(*(f"  {scheme:18} {WORDS[support]}" for scheme, support in fit.kernels.items()))
    say(
        f"  {'memory':18} {'fits' if fit.fits else 'DOES NOT FIT'}: {size(fit.weight_bytes)} of weights and "
        f"{size(fit.cache_bytes)} of cache for {fit.context:,} tokens{prompt}, in {size(fit.usable_bytes)} usable{more}"
    )
