"""The migration of stored records to the current format. No other code knows what earlier releases wrote.

Version 1 gained keys from release to release, and version 2 requires them. A key that is absent gets the value that
describes what its release did. These values are history, so they must not follow today's defaults.
"""

import copy
from collections.abc import Iterator
from typing import Any

from quantize.jsonfile import Json
from quantize.records.section import FORMAT_VERSION

_EVAL = {"tokens": "all", "losses": False, "prompts": None, "new_tokens": 64, "tasks": [], "limit": None}
# For each kind of record, the keys that its sections may lack, by the section's path. A * stands for every entry.
_ADDED_KEYS: dict[str, dict[str, Json]] = {
    "Manifest": {
        "": {"upgraded_from": 1, "resumed_layers": 0},
        "machine": {"ranks": 1},
        "recipe": {"bits": None, "size": None, "ladder": ["fp8"], "input_amax": None, "roleless": "copy"}
        | {"keep_codes": False, "share_fp8_scales": False, "power_of_two_scales": False}
        | {"keep_kv_b_proj": False, "kv_headroom": None},
        "recipe.gptq": {"follows_source": True, "shifts_rows": False},
        "settings": {"base_model": None, "tp": None, "hardware": None, "context": None},
        "settings.eval": _EVAL,
        "settings.data.tasks.*": {"written_by": None},
    },
    "Metrics": {
        "": {"hardware": None, "earlier_evals": []},
        "serving.*": {"notes": [], "tp": None, "tp_sizes": [], "arguments": []},
        "hardware": {"prompt_bytes": 0, "arguments": []},
        "eval.settings": _EVAL,
        "eval.scores": {"positions": []},
        "earlier_evals.*.settings": _EVAL,  # 0.2.0 moved earlier releases' results here
        "earlier_evals.*.scores": {"positions": []},
    },
}


def upgrade(content: Json, kind: str) -> Json:
    """Return a version 1 record, of the class named `kind`, as version 2. What is damaged is left for validation."""
    record = copy.deepcopy(content) | {"format_version": FORMAT_VERSION}
    for path, added in _ADDED_KEYS[kind].items():
        for section in _sections(record, path):
            section.update({key: copy.deepcopy(value) for key, value in added.items() if key not in section})
    for settings in _sections(record, "settings"):
        has_source_files = any(_sections(record, "source.files")) and not record.get("custom")
        settings.setdefault("compute_dtype", "float32" if has_source_files else "auto")
    for scoring in (*_sections(record, "eval"), *_sections(record, "earlier_evals.*")):
        scoring.setdefault("scored", {task: "all" for tasks in _sections(scoring, "scores.tasks") for task in tasks})
    return record


def _sections(content: Any, path: str) -> Iterator[Json]:
    """Yield the objects that lie at a dotted path."""
    key, _, rest = path.partition(".")
    if key == "*" and isinstance(content, dict | list):
        for entry in content.values() if isinstance(content, dict) else content:
            yield from _sections(entry, rest)
    elif isinstance(content, dict):
        yield from _sections(content.get(key), rest) if key else [content]
