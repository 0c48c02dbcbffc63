"""`quantize publish`: one folder that is ready for the hub, from the runs of one model."""

from quantize.config.publishing import PublishSettings
from quantize.publishing.contents import contents
from quantize.publishing.folder import check_destination, fill
from quantize.publishing.naming import model_name, named
from quantize.publishing.selection import select
from quantize.report.release import Published


def publish(settings: PublishSettings) -> Published:
    """Make the folder, or bring it up to date. The runs' content is never changed."""
    check_destination(settings.out)
    runs, left_out = select(settings.runs)
    name, advice = model_name(runs, settings)
    by_label = named(runs)
    for run in runs:
        run.require_intact()
    release, files, notes = contents(name, by_label, settings.repo)
    placed = fill(files, [item.path for item in release.items], settings)
    return Published(settings.out, release, (*left_out, *advice, *notes, *placed))
