"""`quantize --help`, made without importing torch."""

import textwrap

import yaml

from quantize.config.hardware import DEVICES
from quantize.config.locations import CONF, RECIPES, shipped

_TEXT = """\
Quantize a language model, and check what was written.

Commands
  quantize recipe=NAME [KEY=VALUE ...]       calibrate, quantize, write, verify and score
  quantize -m recipe=A,B [KEY=A,B ...]       sweep; Hydra's other flags work too (--hydra-help)
  quantize advise model=ID hardware=h100:2   which recipes fit that machine, best first; reads headers only
  quantize plan recipe=NAME [KEY=VALUE ...]  what a run would do, and its size; reads headers only
  quantize data data=FILE model=ID [show=N]  what calibration would see: samples, tokens by role, unused text
  quantize verify DIR                        check a quantized checkpoint
  quantize eval DIR [model=SOURCE]           score a checkpoint that exists
  quantize generate DIR "PROMPT" [model=SOURCE] [tokens=N]
                                             the checkpoint's answer beside the source's, and where they part
  quantize inspect FILE_OR_DIR [OTHER]       summarise a checkpoint or a published file, or show how two differ
  quantize reproduce FILE_OR_DIR [model=SOURCE] [out=DIR] [dry_run=true]
                                             make it again, and say how well the result matches
  quantize compare DIR... [out=DIR]          runs, or a sweep's folder, side by side: table, CSV and report.html
  quantize compare OURS THEIRS... model=SOURCE [eval.data=FILE]
                                             score anyone's checkpoints on the same tokens: is the first closer?
  quantize --version                         the release
  All but a run and a sweep take --json. `python -m quantize` is the same program.
  A run that was stopped resumes. Under torchrun or `accelerate launch`, the ranks share it.

Recipes
{recipes}

Keys
  recipe             a name above, a YAML file's path (ours or ModelOpt's), or modelopt:general/ptq/NAME
  recipe.KEY         any key of the recipe: recipe.calibrator=mse, recipe.kv_cache=fp8, recipe.serve=[]
  recipe.size        with auto: the least damage within that size, such as 20GB
  model, revision    a hub id or a folder (default: the recipe's demo model)
  base_model         if model is a LoRA folder: its base (default: the one that it names)
  data               a file or folder, or a preset: {data}
  custom._target_    a function that returns a torch module and its tasks' loops, in place of model and data
  calib.samples, calib.seq_len, calib.batch_size
                     calibration size (default: as much as the model and the recipe need)
  export             {export} (default: the recipe's)
  export.config_style, export.state, export.summary
                     modelopt only: nested or flat; whether to write quantizer_state/ and quant_summary.txt
  export.pre_tokenizer
                     in files for llama.cpp: its name for a pre-tokenizer that is not recognised
  eval               {eval} (default: quick)
  eval.data, eval.samples, eval.seq_len, eval.fixtures
                     the text to score on, how much of it, and whether to answer the fixtures
  eval.losses        whether to trace the KL to its layers, and suggest overrides (default: true)
  eval.tokens        which count: all, assistant, or auto (the assistant's, in your own conversations)
  eval.prompts, eval.new_tokens
                     a file of your own prompts for both models to answer, and the most tokens in an answer
  eval.tasks, eval.limit
                     lm-eval's tasks or task files, run on both models, and how many items of each
  eval.max_kl        withhold a checkpoint whose KL is higher (without it, a KL over 2 exits 1 and the files stay)
  out, overwrite     the run's folder (default: under outputs/), and whether to replace a run there
  tp                 the GPUs that it will be served on: the verdicts check each rank's share of every matrix
  hardware           NAME, NAME:COUNT or NAME:MEMORY: says how it runs each scheme, and whether the result fits
{devices}
  context            with hardware: the longest sequence to be served (default: the model's, up to 32,768)
  device             auto, cpu or cuda
  compute_dtype      of calibration's forward passes: float32, tf32 or bfloat16 (default: the fastest here)
  memory_limit       for activations, which spill to disk beyond it (default: half of what is free)
  keep_source        false fetches a hub model shard by shard, and releases each
  shard_size, seed, trust_remote_code
                     defaults: 5GB (48GB for llama.cpp), 0, false

Exit status: 0 done, 1 a check failed, 2 a mistake in the input."""


def help_text() -> str:
    descriptions = {name: yaml.safe_load(path.read_bytes())["description"] for name, path in shipped(RECIPES).items()}
    groups = {group: ", ".join(shipped(CONF / group)) for group in ("data", "export", "eval")}
    devices = textwrap.fill(", ".join(DEVICES), 120, initial_indent=" " * 21, subsequent_indent=" " * 21)
    return _TEXT.format(
        recipes="\n".join(f"  {name:18} {text}" for name, text in descriptions.items()), devices=devices, **groups
    )
