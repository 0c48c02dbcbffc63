"""`quantize --help` and each command's own, made without importing torch."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import yaml

from quantize.config.hardware import DEVICES
from quantize.config.locations import CONF, RECIPES, shipped

_WIDTH, _KEY_WIDTH = 120, 21
_DIR = "DIR is a run's folder, a checkpoint's folder or a GGUF file."

# What each key of the settings means. A command's page takes those that it names.
_KEYS = {
    "recipe": "a shipped recipe's name, a YAML file's path (ours or ModelOpt's), modelopt:general/ptq/NAME, or "
    "like:FILE_OR_ID for the schemes of a published checkpoint",
    "recipe.KEY": "any key of the recipe: recipe.calibrator=mse, recipe.kv_cache=fp8, recipe.serve=[]",
    "recipe.tune": "true, auto or a number of tokens: after the fit, train scales, norms and routers",
    "recipe.size": "with auto: the least damage within that size, such as 20GB",
    "model": "a hub id or a folder (default: the recipe's demo model)",
    "revision": "the model's branch, tag or commit on the hub",
    "base_model": "if model is a LoRA folder: its base (default: the one that it names)",
    "data": "calibration text: a file, a folder, or one of {data} (default: auto, which takes the built-in text if "
    "that is enough, and else streams production from the hub)",
    "custom._target_": "a function that returns a torch module and its tasks' loops, in place of model and data",
    "calib.samples": "how many calibration samples (default: as many as the model and the recipe need)",
    "calib.seq_len": "the tokens in each (default: 256 on a CPU, 2,048 on a GPU)",
    "calib.batch_size": "the samples in one forward pass (default: 2,048 tokens' worth)",
    "calib.imatrix": "an importance matrix of llama.cpp's, in place of data: the model is then not run to calibrate",
    "calib.probe": "make the first sample a batch of its own, as awq and smooth do (default: in a sweep with those)",
    "seed": "picks the calibration samples (default: 0)",
    "export": "the files' format: {export} (default: the recipe's)",
    "export.config_style": "modelopt only: a nested or a flat config",
    "export.state": "modelopt only: whether to write quantizer_state/",
    "export.summary": "modelopt only: whether to write quant_summary.txt",
    "export.pre_tokenizer": "in files for llama.cpp: its name for a pre-tokenizer that is not recognised",
    "export.mtp": "in files for llama.cpp: whether to keep the MTP layer, with which it drafts tokens",
    "export.projector": "in files for llama.cpp: the type of a vision tower in mmproj.gguf: f16, q8_0, or none",
    "eval": "how much scoring: {eval} (default: quick)",
    "eval.data": "a file or folder of text to score on (default: the built-in scoring text)",
    "eval.samples": "how many samples to score (default: 36)",
    "eval.seq_len": "the tokens in each (default: 128)",
    "eval.tokens": "which tokens count: all, assistant, or auto (the assistant's, in your own conversations)",
    "eval.fixtures": "whether to run the eight test prompts (default: true)",
    "eval.long_answers": "whether both models write long answers, to count those that loop or never end: true, false, "
    "or auto (under 3.5 bits a weight)",
    "eval.long_tokens": "the most tokens in each of those (default: 384)",
    "eval.losses": "whether to find which matrices cause the KL, and suggest overrides (default: true)",
    "eval.prompts": "a file of your own prompts, for both models to answer",
    "eval.new_tokens": "the most tokens in each of those answers (default: 64)",
    "eval.tasks": "lm-eval's tasks or task files, to run on both models",
    "eval.limit": "the most items of each task (default: all)",
    "eval.max_kl": "withhold a checkpoint whose KL is higher (without it, a KL over 2 exits 1 and the files stay)",
    "out": "the run's folder (default: a new one under outputs/)",
    "overwrite": "whether to replace a run in that folder (default: false)",
    "hardware": "what it will be served on, as NAME, NAME:COUNT or NAME:MEMORY. The names: {devices}",
    "context": "with hardware: the longest sequence to be served, in tokens (default: the model's, up to 32,768)",
    "tp": "the tensor-parallel size: how many GPUs will share each matrix",
    "device": "where to compute: auto, cpu, cuda or cuda:N (default: auto)",
    "compute_dtype": "of calibration's forward passes: float32, tf32 or bfloat16 (default: the fastest here)",
    "memory_limit": "for activations, such as 8GB. The rest go to disk (default: half of what is free)",
    "keep_source": "false fetches a hub model shard by shard, and releases each (default: true)",
    "shard_size": "the largest file of weights (default: 5GB, and 48GB for llama.cpp)",
    "trust_remote_code": "whether transformers may run the model's own Python files (default: false)",
}
_SOURCE = {"model": "the source, as a hub id or a folder (default: the one that the checkpoint's manifest records)"}
_MODEL_KEYS = ("model", "revision", "base_model", "trust_remote_code")
_TEXT_KEYS = ("eval", "eval.data", "eval.samples", "eval.seq_len", "eval.tokens")
_ANSWER_KEYS: tuple[str, ...] = ("eval.fixtures", "eval.long_answers", "eval.long_tokens", "eval.losses")
_ANSWER_KEYS += ("eval.prompts", "eval.new_tokens", "eval.tasks", "eval.limit")


@dataclass(frozen=True)
class Page:
    """One command's help. `own` describes the keys that only it has, or that mean something else to it."""

    usage: str
    summary: str
    about: str
    examples: Sequence[str]
    keys: Sequence[str] = ()
    own: Mapping[str, str] = field(default_factory=dict)


PAGES = {
    "-m": Page(
        "recipe=A,B [KEY=A,B ...]",
        "a sweep: one run for each combination, then their comparison",
        "Make a run for each combination of the values, and compare them. It takes every key of a run, which "
        "`quantize --help` lists, and Hydra's flags, which `quantize --hydra-help` lists. Repeating the command makes "
        "only what is unfinished.",
        ["model=ID recipe=int4,nvfp4 out=outputs/trial"],
        own={
            "out": "the one folder that holds the runs (default: outputs)",
            "hydra/launcher": "joblib, submitit_local or slurm, to make several runs at a time",
        },
    ),
    "advise": Page(
        "model=ID hardware=NAME",
        "which recipes fit that machine, best first",
        "List the recipes that fit a machine, best first, each with its command. It downloads no weights.",
        ["model=ID hardware=h100:2", "model=ID hardware=b200 goal=quality", "model=ID hardware=rtx4090 context=8192"],
        ("model", "hardware", "context", "tp", *_MODEL_KEYS, "device"),
        {
            "model": "a hub id or a folder",
            "goal": "speed puts first the formats that the hardware multiplies natively, and quality the least KL "
            "(default: speed on server GPUs, else quality)",
            "device": "where the run would be made, which sets its estimated time",
        },
    ),
    "plan": Page(
        "recipe=NAME [KEY=VALUE ...]",
        "what a run would do, and its size, memory and time",
        "Show what a run would do: which matrices each rule takes, the size, the memory, disk and time that it needs, "
        "and which engines serve the result. It downloads no weights. It takes every key of a run: `quantize --help` "
        "lists them all, and the recipes.",
        ["recipe=nvfp4 model=ID hardware=b200"],
        ("recipe", "recipe.KEY", "recipe.size", *_MODEL_KEYS, "data", "export", "hardware", "context", "tp", "device"),
    ),
    "data": Page(
        "data=FILE model=ID",
        "the text that calibration would see",
        "Draw the calibration samples that a run would. Show a few, count the tokens of each task and role, and say "
        "what text was not used. It downloads no weights.",
        ["data=logs.jsonl model=ID show=3"],
        ("data", *_MODEL_KEYS, "calib.samples", "calib.seq_len", "seed", "device"),
        {
            "model": "a hub id or a folder, for its tokenizer and chat template",
            "recipe": "sets the default amount of text (default: enough to fit every matrix)",
            "show": "how many samples of each task to print (default: 1)",
        },
    ),
    "verify": Page(
        "DIR",
        "check a quantized checkpoint's files",
        "Check anyone's checkpoint: its files have their recorded hashes, every matrix decodes to finite numbers, and "
        f"the tensors agree with the configs. Say which engines serve it. It exits 1 if a check fails. {_DIR} "
        "Given a folder that `publish` made, it checks every size.",
        ["outputs/mine"],
        ("trust_remote_code",),
    ),
    "eval": Page(
        "DIR [model=SOURCE]",
        "score a checkpoint against its source: is it good?",
        "Run a checkpoint and its source on the same text, and say how close they are. The main figure is the KL "
        "divergence of their predictions: 0 is no change, and lower is better. The scores are saved in the run's "
        f"folder, if there is one. {_DIR}",
        ["outputs/mine eval.data=held-out.jsonl", "VENDOR/MODEL-AWQ model=SOURCE"],
        (*_MODEL_KEYS, *_TEXT_KEYS, *_ANSWER_KEYS, "eval.max_kl", "device", "memory_limit", "keep_source"),
        _SOURCE | {"eval": "quick or full (default: quick)", "eval.max_kl": "exit 1 if the KL is higher (default: 2)"},
    ),
    "generate": Page(
        'DIR "PROMPT" [model=SOURCE]',
        "the checkpoint's answer beside the source's",
        "Print the checkpoint's answer to a prompt, the source's, and the first token at which they differ. Both "
        f"always pick their likeliest token. {_DIR}",
        ['outputs/mine "Why is the sky blue?" tokens=24'],
        (*_MODEL_KEYS, "device"),
        _SOURCE | {"tokens": "the most tokens in an answer (default: 64)"},
    ),
    "compare": Page(
        "DIR... [model=SOURCE]",
        "runs side by side; with model=, is the first closer to the source?",
        "Put runs side by side, from the figures that they recorded, and write a CSV file and a report. Each DIR is a "
        "run's folder or a sweep's. With model= or any eval key, it scores anyone's checkpoints afresh on the same "
        "tokens, and says whether the first is closer to the source than each of the others.",
        ["outputs/trial", "outputs/mine VENDOR/MODEL-AWQ model=SOURCE eval.data=held-out.jsonl"],
        (*_MODEL_KEYS, *_TEXT_KEYS, "device", "memory_limit"),
        {
            "model": "the source, as a hub id or a folder (default: the one that the first checkpoint records)",
            "eval": "quick or full (default: quick)",
            "out": "the folder for the results (default: a sweep's own, outputs/comparison, or outputs/scored)",
        },
    ),
    "publish": Page(
        "RUN_OR_SWEEP... out=DIR",
        "one folder of all sizes, with a card, ready for the hub",
        "Gather the runs of one model in a folder that is ready for the hub: GGUF files under llama.cpp's names, a "
        "folder for each other export, one model card, a Modelfile for Ollama and the importance matrix. It uploads "
        "nothing, and prints the command that does. Give it again to add sizes.",
        ["outputs/sizes out=outputs/release repo=me/Model-GGUF"],
        own={
            "out": "a new folder, or one that this command has filled before",
            "repo": "the hub id that it will have, so that the card's commands download from there",
            "name": "the model's name in the files' names (default: the source's on the hub, or else that of repo)",
            "link": "whether the weights are hard links to the runs' files: true, false, or auto (unless you are root, "
            "whom read-only files do not stop)",
            "overwrite": "whether to remove weights that other runs left in that folder (default: false)",
        },
    ),
    "inspect": Page(
        "FILE_OR_DIR [OTHER]",
        "how a checkpoint is quantized, or how two differ",
        "Show how a checkpoint is quantized, by kind of matrix and by layer, and what in it looks wrong. Given two, "
        "show how they differ. Each is a folder, a hub id, a GGUF file, or a file that describes a checkpoint, such "
        "as quant_summary.txt or hf_quant_config.json. It downloads no weights.",
        ["quant_summary.txt", "VENDOR/MODEL-NVFP4 outputs/mine"],
    ),
    "reproduce": Page(
        "FILE_OR_DIR [model=SOURCE]",
        "make a checkpoint again, and say how well it matches",
        "Make a checkpoint again: ours from its manifest, and another tool's from the recipe that its files imply. "
        "It exits 1 if the result differs. It takes every key of a run except recipe=, and scores only with "
        "eval=quick.",
        ["outputs/mine", "their-folder model=SOURCE dry_run=true"],
        ("model", "recipe.KEY"),
        _SOURCE
        | {
            "data": "the calibration text, if it has moved or is not recorded",
            "out": "the folder for the recipe, the report and the new run",
            "dry_run": "true compares only the plans (default: false)",
        },
    ),
}

_OVERVIEW = """\
Quantize a language model, and check what was written.

Commands
{commands}

  `quantize COMMAND --help` explains one command. All but a run and a sweep take --json.
  A run that was stopped resumes. Under torchrun or `accelerate launch`, the ranks share it.
  `python -m quantize` is the same program.

Recipes
{recipes}

Keys of a run
{keys}

Exit status: 0 done, 1 a check failed, 2 a mistake in the input."""


def help_text(arguments: Sequence[str]) -> str:
    """Return the help of the command that `arguments` name, or else the overview, which is also a run's help."""
    is_sweep = {"-m", "--multirun"} & set(arguments)
    command = next((word for word in arguments if not word.startswith("-")), "")
    if command in PAGES or is_sweep:
        return _page(command if command in PAGES else "-m")
    commands = {"quantize recipe=NAME [KEY=VALUE ...]": "a run: calibrate, quantize, write, check and score"}
    commands |= {f"quantize {name} {page.usage}": page.summary for name, page in PAGES.items()}
    commands["quantize --version"] = "the release"
    recipes = {name: yaml.safe_load(path.read_bytes())["description"] for name, path in shipped(RECIPES).items()}
    return _OVERVIEW.format(
        commands=_columns(commands.items(), max(map(len, commands)) + 1),
        recipes=_columns(recipes.items(), _KEY_WIDTH),
        keys=_keys(_KEYS),
    )


def _page(command: str) -> str:
    page = PAGES[command]
    keys = {key: _KEYS[key] for key in page.keys} | dict(page.own)
    sections = [f"Usage: quantize {command} {page.usage}", textwrap.fill(page.about, _WIDTH, break_on_hyphens=False)]
    sections.append("\n".join(["Examples", *(f"  quantize {command} {words}" for words in page.examples)]))
    if keys:
        sections.append(f"Keys, each given as KEY=VALUE\n{_keys(keys)}")
    if command != "-m":
        sections.append("--json prints the result as JSON.")
    return "\n\n".join(sections)


def _keys(meanings: Mapping[str, str]) -> str:
    choices = {group: ", ".join(shipped(CONF / group)) for group in ("data", "export", "eval")}
    choices["devices"] = ", ".join(DEVICES)
    return _columns(((key, meaning.format(**choices)) for key, meaning in meanings.items()), _KEY_WIDTH)


def _columns(rows: Iterable[tuple[str, str]], width: int) -> str:
    return "\n".join(
        textwrap.fill(text, _WIDTH, initial_indent=f"  {name:{width}} ", subsequent_indent=" " * (width + 3))
        for name, text in rows
    )
