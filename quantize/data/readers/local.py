"""Lists the files under a task's `path`, and picks the reader for each."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from quantize.config.text import user_path
from quantize.data.columns.layout import ColumnFinder
from quantize.data.readers import json_rows, tables
from quantize.data.readers.compressed import COMPRESSIONS
from quantize.data.readers.parts import ROW_LIMIT, Entries, Entry, Part, too_long
from quantize.data.readers.text_file import Lines, TextFile
from quantize.errors import QuantizeError, some, suggest

_PLAIN = (".txt", ".text", ".md")
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_ARROW = (".parquet", ".arrow")
_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_FORMS = f"{', '.join(_PLAIN + _JSON + _TABLES)} (also as {', '.join(COMPRESSIONS)}), {', '.join(_ARROW)} and images"
_SPLITS = "dataset_dict.json"
_NOT_DATA = {
    *("readme.md", "readme.txt", "license", "license.md", "license.txt", "thumbs.db", "desktop.ini", "__macosx"),
    *("state.json", "dataset_info.json", "dataset_infos.json", _SPLITS),
}


@dataclass(frozen=True)
class Listing:
    """The `files` are read as rows. The `attached` are reached through rows: images that they name, and captions."""

    root: Path
    files: tuple[Path, ...]
    attached: tuple[Path, ...] = ()
    skipped: tuple[Path, ...] = ()

    @property
    def is_split(self) -> bool:
        """Whether the root is a saved `DatasetDict`, of which only `train` is read."""
        return (self.root / _SPLITS).is_file()

    def name(self, path: Path) -> str:
        return path.name if path == self.root else path.relative_to(self.root).as_posix()


def listing(path: str) -> Listing:
    """Return what there is to read at `path`, and refuse a path with nothing."""
    root = user_path(path)
    try:
        if root.is_dir():
            return _folder(root)
        if not root.exists():
            near = suggest(root.name, (entry.name for entry in root.parent.iterdir())) if root.parent.is_dir() else ""
            raise QuantizeError(f"There is no file or folder {path}.{near} For a dataset on the Hub, use data.hub=ID.")
        if not root.is_file():
            raise QuantizeError(f"{path} is a pipe or a device, which cannot be read twice. Save the data in a file.")
        if not _is_known(root):
            raise QuantizeError(f"{path} is not of a kind that can be read. Save it as one of {_FORMS}.")
        if not root.stat().st_size:
            raise QuantizeError(f"{path} is empty. Give a file that holds text.")
    except OSError as error:
        raise QuantizeError(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from None
    return Listing(root, (root,))


def parts(listed: Listing, finder: ColumnFinder, scan: int = 2**62) -> list[Part]:
    """Return the parts of all the files. One of over `scan` bytes is divided where its form allows it."""
    captions = {path.with_suffix(""): path for path in listed.attached if _suffix(path) == ".txt"}
    result = []
    for path in listed.files:
        name, suffix = listed.name(path), _suffix(path)
        if suffix in _PLAIN:
            result += _text_file(path, finder).parts(name, scan, _line_entries, is_text=True)
        elif suffix in _JSON:
            result += json_rows.parts(_text_file(path, finder), name, scan)
        elif suffix in _TABLES:
            result += tables.parts(_text_file(path, finder), name, finder)
        elif suffix in _ARROW:
            from quantize.data.readers import arrow  # pyarrow takes time and memory to import

            result += (arrow.parquet_parts if suffix == ".parquet" else arrow.arrow_parts)(path, name, finder)
        else:
            result.append(Part(name, partial(_image, path, captions.get(path.with_suffix("")), finder), path))
    return result


def _line_entries(lines: Callable[[], Lines]) -> Entries:
    return (Entry(place, line, len(line)) for place, line in lines())


def _training_split(root: Path) -> Path:
    """Return the `train` folder of a saved `DatasetDict`."""
    if not (root / "train").is_dir():
        splits = sorted(path.name for path in root.iterdir() if path.is_dir() and _may_be_data(path.name))
        raise QuantizeError(
            f"{root} is a saved DatasetDict with no train split. It has {some(splits) or 'no splits'}. "
            f"To read one, give its folder, as in {root / next(iter(splits), 'NAME')}."
        )
    return root / "train"


def _folder(root: Path) -> Listing:
    def fail(error: OSError) -> None:
        raise error

    paths = []
    for folder, subfolders, names in os.walk(root, onerror=fail):
        is_split = _SPLITS in names
        subfolders[:] = [_training_split(Path(folder)).name] if is_split else filter(_may_be_data, subfolders)
        paths += [Path(folder, name) for name in names if _may_be_data(name)]
    paths.sort()
    known = [path for path in paths if _is_known(path) and path.is_file() and path.stat().st_size]
    images = [path for path in known if _suffix(path) in _IMAGES]
    stems = {path.with_suffix("") for path in images}
    captions = [path for path in known if _suffix(path) == ".txt" and path.with_suffix("") in stems]
    rest = sorted(set(known) - {*images, *captions})
    # Beside files of rows, images are there for those rows to name.
    has_rows = any(_suffix(path) not in _PLAIN for path in rest)
    files, attached = (rest, images + captions) if has_rows else (rest + images, captions)
    skipped = sorted(set(paths) - set(known))
    if not files:
        held = f"only {some(path.name for path in skipped)}" if skipped else "no files"
        raise QuantizeError(f"The folder {root} holds {held}, and so no data. These are read, if not empty: {_FORMS}.")
    return Listing(root, tuple(files), tuple(attached), tuple(skipped))


def _may_be_data(name: str) -> bool:
    """Return False for hidden files, a dataset's paperwork, and the `~$` lock file of an open spreadsheet."""
    return not name.startswith((".", "~$")) and name.lower() not in _NOT_DATA


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _is_known(path: Path) -> bool:
    return _suffix(path) in _PLAIN + _JSON + _TABLES or path.suffix.lower() in _ARROW + _IMAGES


def _text_file(path: Path, finder: ColumnFinder) -> TextFile:
    remedy = f"Save the file as UTF-8, or name its encoding, as in {finder.key('encoding', 'cp1252')}"
    return TextFile(path, finder.task.encoding or "utf-8", remedy)


def _image(path: Path, caption: Path | None, finder: ColumnFinder) -> Entries:
    text = ""
    for place, line in _text_file(caption, finder).lines() if caption else ():
        text += line
        if len(text) > ROW_LIMIT:
            raise too_long(place)
    content = [{"type": "image", "image": path.name}, {"type": "text", "text": text.strip() or "Describe this image."}]
    yield Entry(path, [{"role": "user", "content": content}], len(text) + 1)
