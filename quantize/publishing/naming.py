"""The names of a release's model and of its sizes, as in Model-8B-Q4_K_M.gguf."""

import re
from collections import Counter
from collections.abc import Sequence

from gguf import Keys

from quantize.config.publishing import PublishSettings
from quantize.errors import QuantizeError
from quantize.formats.gguf.type_codes import FILE_TYPE_NAMES
from quantize.publishing.selection import Finished
from quantize.report.facts import hub_repository

_UNNAMED = "model"
_SUFFIX = re.compile(r"[-_.]gguf$", re.IGNORECASE)
# llama.cpp takes a file whose name holds one of these for something other than a model.
_RESERVED = re.compile("mmproj|imatrix|^mtp(-|$)", re.IGNORECASE)


def model_name(runs: Sequence[Finished], settings: PublishSettings) -> tuple[str, list[str]]:
    """Return the model's name, and a note if it has none. A local folder's name is private, so it is not taken."""
    repository = hub_repository(runs[0].manifest) or settings.repo
    if not (name := settings.name or (repository and _SUFFIX.sub("", repository.rpartition("/")[2]))):
        return _UNNAMED, [f"The source is local, so the files are called {_UNNAMED}-*. name=NAME gives them its name."]
    if word := _RESERVED.search(name):
        raise QuantizeError(f"llama.cpp takes no file with {word[0]} in its name for a model. Give another name=.")
    return name, []


def named(runs: Sequence[Finished]) -> dict[str, Finished]:
    """Return the runs by their labels. A folder whose label another run has too also gets the name of its export."""
    labels = list(map(_label, runs))
    counts, by_label = Counter(labels), dict[str, Finished]()
    for run, label in zip(runs, labels, strict=True):
        label += f"-{run.manifest.export}" if counts[label] > 1 and not run.is_gguf else ""
        if (other := by_label.setdefault(label, run)) is not run:
            raise QuantizeError(
                f"{other.folder} and {run.folder} would both be called {label}. Name the runs one by one, with only "
                "one of those two. `quantize compare` shows which is closer to the source."
            )
    return by_label


def _label(run: Finished) -> str:
    """Return llama.cpp's name for the mix, or the recipe's. A budget has no fixed mix, and goes by its bits."""
    name, bits = run.manifest.recipe_name, f"{run.metrics.bits_per_weight:.2f}bpw"
    if name.endswith("auto") or any(rule.startswith("auto_") for rule in run.manifest.recipe.rules):
        return f"AUTO-{bits}"
    if run.is_gguf:
        return FILE_TYPE_NAMES[run.gguf_keys[Keys.General.FILE_TYPE]].upper()
    return f"CUSTOM-{bits}" if name == "custom" or not name.isidentifier() else name.upper()
