"""Decides which files a release has, and what its card says of each size."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from quantize.formats.gguf.container import IMATRIX, drafter_beside, part_names
from quantize.formats.gguf.files import manifest_beside
from quantize.publishing.folder import Entry
from quantize.publishing.modelfile import MODELFILE, modelfile
from quantize.publishing.selection import Finished
from quantize.records.files import MANIFEST, VALIDATION
from quantize.records.metrics import Scoring
from quantize.report.card import CARD
from quantize.report.release import PLOT, Item, Release
from quantize.report.release_card import release_card, size_plot
from quantize.serving.kv_cache import Cache
from quantize.source.files import STANDALONE_SUFFIX, is_drafter, is_projector
from quantize.source.licence import read_licence
from quantize.source.listed import renamed
from quantize.source.matrices import context_length

_CONTEXT = 8192  # tokens, for which the card counts memory

Files = dict[str, Entry]


def contents(name: str, runs: Mapping[str, Finished], repo: str | None) -> tuple[Release, Files, list[str]]:
    """Return the release, its files by their paths in its folder, and notes for its publisher."""
    first, files, items = next(iter(runs.values())), Files(), []
    context = min(context_length(first.checkpoint.weights.config) or _CONTEXT, _CONTEXT)
    scorings = _comparable_scorings(runs)
    for label, run in runs.items():
        weights, stem = run.checkpoint.weights, f"{name}-{label}"
        paths = _add_gguf(run, stem, files) if run.is_gguf else (_add_folder(run, stem, files), None, None)
        own = run.gguf_parts if run.is_gguf else weights.shards
        kv_format = weights.kv_format if weights.kv_scales else "none"
        memory = run.metrics.output_bytes + Cache(weights, kv_format).sequence_bytes(context)
        size = sum(run.files.sizes[file] for file in own)
        items.append(Item(label, *paths, size, memory, run.manifest, run.metrics, scorings.get(label)))
    licence = read_licence(first.files)
    files |= {file: _entry(first, file) for file in licence.files if file in first.manifest.files}
    if imatrices := {run.imatrix: _calibration_tokens(run) for run in runs.values() if run.imatrix}:
        files[IMATRIX] = Entry.of(max(imatrices, key=imatrices.__getitem__).read_bytes())
    release = Release(name, repo, tuple(items), context, licence, IMATRIX in files)
    notes = list(_notes(release, runs))
    if item := release.for_ollama:
        text, gaps = modelfile(runs[item.label], item, context)
        files[MODELFILE] = Entry.of(text.encode(), is_editable=True)
        notes += gaps
    if release.scored:
        files[PLOT] = Entry.of(size_plot(release))
    files[CARD] = Entry.of(release_card(release).encode(), is_editable=True)
    return release, files, notes


def _entry(run: Finished, file: str) -> Entry:
    return Entry.at(run.files.path(file), run.manifest.files.get(file) or run.files.sha256(file))


def _add_folder(run: Finished, folder: str, files: Files) -> tuple[str, ...]:
    """Add a checkpoint as it is, without any file that the user has put beside it."""
    own = [*run.manifest.files, *(file for file in (MANIFEST, VALIDATION, CARD) if file in run.files.sizes)]
    files |= {f"{folder}/{file}": _entry(run, file) for file in own}
    return (folder,)


def _add_gguf(run: Finished, stem: str, files: Files) -> tuple[tuple[str, ...], str | None, str | None]:
    """Add a model under its new name, with its manifest. Return the names of its parts, projector and drafter."""
    listed = {file: sha for file, sha in sorted(run.manifest.files.items()) if file.endswith(STANDALONE_SUFFIX)}
    hashes = {file: sha for file, sha in listed.items() if not (is_projector(file) or is_drafter(file))}
    parts, projector, drafter = part_names(stem, len(hashes)), None, None
    for new, old, sha in zip(parts, run.gguf_parts, hashes.values(), strict=True):
        files[new] = Entry.at(run.files.path(old), sha)
    for file in [file for file in listed if file not in hashes]:
        entry = Entry.at(run.files.path(renamed(run.files, listed).get(file, file)), listed[file])
        if is_projector(file):
            held = (name for name, other in files.items() if other.sha256 == entry.sha256)
            new = projector = next(held, f"{Path(file).stem}-{stem}{STANDALONE_SUFFIX}" if file in files else file)
        else:
            new = drafter = drafter_beside(parts[0])
        files[new], hashes[new] = entry, entry.sha256
    # The model keeps its old name there, which is the one that `reproduce` gives it.
    manifest = run.manifest.replace(files=hashes).as_json()
    files[manifest_beside(parts[0])] = Entry.of(json.dumps(manifest, indent=2).encode())
    return tuple(parts), projector, drafter


def _comparable_scorings(runs: Mapping[str, Finished]) -> dict[str, Scoring]:
    """Return the scores on the text that most runs were scored on, without the user's own prompts."""
    texts = Counter((one.data.sha256, one.scores.tokens) for run in runs.values() for one in run.metrics.scorings)
    return {
        label: scoring.with_answers_of(run.metrics.latest or scoring).replace(prompts=None)
        for text, _ in texts.most_common(1)
        for label, run in runs.items()
        for scoring in run.metrics.scorings
        if (scoring.data.sha256, scoring.scores.tokens) == text
    }


def _calibration_tokens(run: Finished) -> int:
    calibration = run.manifest.calibration
    return sum(task.tokens.used for task in calibration.tasks.values()) if calibration else 0


def _notes(release: Release, runs: Mapping[str, Finished]) -> Iterator[str]:
    for item in release.items:
        if not item.scoring:
            how = "on the text of the others" if runs[item.label].metrics.eval else "yet"
            yield f"{item.label} is not scored {how}, so the card has no figures for it. `quantize eval` adds them."
        elif better := _beaten_by(item, release.scored):
            yield f"{item.label} is larger than {better.label}, and no closer to the source."
    for path in (run.folder / IMATRIX for run in runs.values() if not run.imatrix):
        if path.exists():
            yield f"{path} is left out, since it is not as a run wrote it and may name your files."
    if release.ggufs and not release.has_imatrix:
        yield f"There is no {IMATRIX}. A GGUF run keeps one only if it reads calibration text."
    if not (release.licence.ids or release.licence.name or release.licence.files):
        yield "No licence was found in the source's card or files. Ask its owner before you share this."


def _beaten_by(item: Item, others: Sequence[Item]) -> Item | None:
    alike = (other for other in others if other.is_gguf and item.is_gguf and item in others)
    return next((other for other in alike if other.size < item.size and other.kl <= item.kl), None)
