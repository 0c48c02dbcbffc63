"""A run's warnings about what calibration missed, what was rounded twice, and which files were left out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from quantize.engine.record import KEPT, NO_DRIFT, NOT_KEPT, Record
from quantize.errors import matrix_count, some
from quantize.module_names import condense
from quantize.planning.plan import Plan
from quantize.records.public import count_of_private, public_notes
from quantize.source.adapter_files import CONFIG, WEIGHTS
from quantize.source.files import Files
from quantize.source.headers import INDEX
from quantize.source.local_paths import file_without_paths, may_hold_paths
from quantize.source.weights import Weights

FEW_TOKENS = 32


def run_warnings(
    plan: Plan, record: Record, of_export: Sequence[str], of_inputs: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return all of a run's warnings, and the public ones. None about the data or the source's folder is public."""
    of_model = [*plan.warnings, *record.warnings, *_coverage(plan, record), *_kept_codes(record), *of_export]
    warnings = [*of_model, *of_inputs, *_unused_tasks(record), *_left_out(plan.source)]
    public = public_notes((note for note in of_model if note not in plan.source.notes), plan.source.files)
    return warnings, public + count_of_private(len(warnings) - len(public))


def _unused_tasks(record: Record) -> Iterator[str]:
    reached = {task for module in record.modules.values() for task in module.tokens or ()}
    if unused := [task for task in record.tasks if task not in reached]:
        yield f"These tasks reached no quantized matrix: {some(unused)}"


def _coverage(plan: Plan, record: Record) -> Iterator[str]:
    matrices = plan.source.matrices
    idle = [name for name, module in record.modules.items() if module.tokens == {} and plan.choices[name].needs_data]
    if dense := [name for name in idle if not matrices[name].expert]:
        yield f"{matrix_count(len(dense))} saw no calibration data: {some(condense(dense), 8)}"
    fallbacks = defaultdict(list)
    for name, module in record.modules.items():
        chain = plan.choices[name].chain
        # `best` rescales only where that is possible and gains, so its solver alone is no fallback.
        expected = (chain.label, KEPT, *([chain.last.name] if plan.choices[name].is_best else []))
        if module.calibrator not in expected and module.tokens != {}:
            fallbacks[chain.label, module.calibrator, module.fallback].append(name)
    for (wanted, used, why), names in fallbacks.items():
        yield f"{matrix_count(len(names))} got {used} in place of {wanted} ({why}): {some(condense(names), 3)}"
    if unpaired := [name for name, module in record.modules.items() if NO_DRIFT in (module.fallback or "")]:
        yield f"{some(condense(unpaired), 3)}: {NO_DRIFT}"
    experts = expert_tokens(plan, record)
    if unrouted := [name for name, count in experts.items() if not count]:
        yield (
            f"{len(unrouted):,} of {len(experts):,} experts saw no tokens; the manifest says what stood in for "
            f"their statistics: {some(condense(unrouted), 3)}"
        )


def _kept_codes(record: Record) -> Iterator[str]:
    refused = defaultdict(list)
    for name, module in record.modules.items():
        if NOT_KEPT in (module.fallback or ""):
            refused[module.fallback].append(name)
    for why, names in refused.items():
        yield f"{matrix_count(len(names))} had to be rounded a second time ({why}): {some(condense(names), 3)}"
    if rounded := {name: module.rounded_blocks for name, module in record.modules.items() if module.rounded_blocks}:
        yield (
            f"{sum(rounded.values()):,} blocks have scales too small for NVFP4 and were rounded again; the rest keep "
            f"the source's codes: {some(condense(rounded), 3)}"
        )


def expert_tokens(plan: Plan, record: Record) -> dict[str, int]:
    return {
        plan.source.matrices[name].parent: sum(module.tokens.values())
        for name, module in record.modules.items()
        if module.tokens is not None and plan.source.matrices[name].expert and plan.choices[name].needs_data
    }


def left_out_files(source: Weights) -> list[str]:
    """Return the source's files that are neither copied nor turned into the checkpoint's weights and config."""
    files = source.files
    used = {*files.side_files(), *source.shards, INDEX, "config.json"}
    used |= {CONFIG, WEIGHTS} if len(files.origins) > 1 else set()
    return sorted({file for origin in files.origins for file in origin.sizes} - used)


def _left_out(source: Weights) -> Iterator[str]:
    """Yield notes for the owner of a local folder. The other files of a repository on the hub are only listed."""
    local = [origin for origin in source.files.origins if not origin.revision]
    local_files = {file for origin in local for file in origin.sizes} - {"README.md"}
    if files := [file for file in left_out_files(source) if file in local_files]:
        yield f"No loader or licence needs {some(files)}, so the checkpoint lacks them. metrics.json lists all."
    if local and (edited := _files_with_paths(source.files)):
        yield f"The checkpoint's {some(edited)} lack the paths that the source's hold."


def _files_with_paths(files: Files) -> list[str]:
    candidates = (file for file in ("config.json", *files.side_files()) if file in files.sizes and may_hold_paths(file))
    contents = {file: files.path(file).read_bytes() for file in candidates}
    return [file for file, content in contents.items() if file_without_paths(file, content) != content]
