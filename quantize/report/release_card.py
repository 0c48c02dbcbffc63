"""A release's README.md: one model card for all its sizes."""

from collections.abc import Iterator

from quantize.config.hardware import Hardware
from quantize.formats.gguf.drafter import DRAFTING
from quantize.formats.gguf.drafter import OPTION as DRAFTER_OPTION
from quantize.report import facts, markdown, serving
from quantize.report.card import front_matter, licence_links
from quantize.report.release import PLOT, Item, Release
from quantize.serving.deployment import usable_bytes

_GIB = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
_MEMORY_HEADER = ("memory", "on a graphics card", "on a Mac, or with no GPU")
_KINDS_OF_MACHINE = ("rtx4090", "cpu")  # any of its kind leaves the same share of its memory


def release_card(release: Release) -> str:
    first = release.items[0]
    tags = [*dict.fromkeys(item.manifest.export for item in release.items), *["imatrix"] * release.has_imatrix]
    header, rows = release.score_table()
    linked = [[_link(item), *map(_unbroken, row[1:])] for item, row in zip(release.items, rows, strict=True)]
    scorings = [item.scoring for item in release.scored if item.scoring]
    return markdown.render(
        "release",
        release=release,
        manifest=first.manifest,
        source_bytes=first.metrics.source_bytes,
        front_matter=front_matter(first.manifest, release.licence, tags),
        sizes=markdown.table(linked, header),
        plot=PLOT,
        scoring=scorings[0] if scorings else None,
        long=next((scoring.long_answers for scoring in scorings if scoring.long_answers), None),
        memory=markdown.table(memory_rows(release), _MEMORY_HEADER) if release.ggufs else None,
        llama_cpp="\n".join(_llama_cpp(release, item) for item in release.ggufs),
        folders=[(item, "\n".join(_folder_commands(release, item))) for item in release.items if not item.is_gguf],
        licence=release.licence,
        links=licence_links(release.licence),
    )


def size_plot(release: Release) -> bytes:
    from quantize.report import charts  # matplotlib takes a while to import

    scored = ((item, item.scoring.scores) for item in release.scored if item.scoring)
    return charts.sizes([(item.label, item.size, item.kl, one.kl_stderr or 0.0, item.is_gguf) for item, one in scored])


def memory_rows(release: Release) -> list[list[str]]:
    """Return, for usual amounts of memory, the GGUF model that fits and is closest to the source.

    An amount gets a row only if it brings another model than the one before.
    """
    rows, before = [], ["none fits"] * len(_KINDS_OF_MACHINE)
    for gib in _GIB:
        room = (usable_bytes(Hardware(kind, 1, gib * 2**30)) for kind in _KINDS_OF_MACHINE)
        fitting = ([item for item in release.ggufs if item.memory <= usable] for usable in room)
        best = (min(items, key=lambda item: (item.kl, -item.size), default=None) for items in fitting)
        if (labels := [item.label if item else "none fits" for item in best]) != before:
            rows.append([f"{gib:,} GB", *(before := labels)])
    for last in rows[-1:]:
        last[0] += " or more"
    return rows


def _unbroken(cell: str) -> str:
    return cell.replace(" ", "\N{NO-BREAK SPACE}")


def _link(item: Item) -> markdown.Markup:
    link = markdown.link(item.label, item.path)
    return markdown.Markup(f"{link}, in {len(item.parts)} parts") if len(item.parts) > 1 else link


def _llama_cpp(release: Release, item: Item) -> str:
    options = " ".join([f"-c {release.context}", *item.manifest.run_options])
    if release.repo:  # llama.cpp then fetches all parts, the projector, and the drafter if it is to draft
        drafting = f" {DRAFTING}" if item.drafter else ""
        return f"llama-server -hf {release.repo}:{item.label}{drafting} {options}"
    projector = f" --mmproj {item.projector}" if item.projector else ""
    drafter = f" {DRAFTER_OPTION} {item.drafter}" if item.drafter else ""
    return f"llama-server -m {item.path}{projector}{drafter} {options}"


def _folder_commands(release: Release, item: Item) -> Iterator[str]:
    if release.repo:
        yield f'hf download {release.repo} --include "{item.path}/*" --local-dir .'
    command = serving.serve_command(item.manifest, item.metrics, f"./{item.path}")
    yield command or f'python -c "import quantize; {facts.load_call(item.manifest, item.path)}"'
