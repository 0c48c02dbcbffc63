"""Reads Parquet files, and the Arrow files that `datasets` saves."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from quantize.data.columns.layout import ColumnFinder
from quantize.data.fields.names import IMAGE, leaf
from quantize.data.readers.compressed import check_expansion
from quantize.data.readers.parts import Entries, Entry, Part, size_of
from quantize.errors import QuantizeError

_BATCH_ROWS = 32
_MOST_ITEMS = 2**18
_LOOKED_AT_PER_READ = 16  # columns that are only looked at for unused text take this much less of a scan


def parquet_parts(path: Path, name: str, finder: ColumnFinder) -> list[Part]:
    """Return one part for each row group."""
    with _reading(path):
        metadata = pq.read_metadata(path)
    parts, first = [], 0
    for group in range(metadata.num_row_groups):
        read = partial(_row_group, path, metadata, group, first, finder)
        parts.append(Part(f"{name}:{group}", read, path, is_whole_file=metadata.num_row_groups == 1))
        first += metadata.row_group(group).num_rows
    return parts


def arrow_parts(path: Path, name: str, finder: ColumnFinder) -> list[Part]:
    return [Part(name, partial(_arrow, path, finder), path, is_whole_file=True)]


def _row_group(path: Path, metadata: Any, group: int, first: int, finder: ColumnFinder) -> Entries:
    # With a buffer size, pages are read as they are needed and not the whole group at once.
    with _reading(path), pq.ParquetFile(path, metadata=metadata, buffer_size=2**20, pre_buffer=False) as file:
        columns = _columns(file.schema_arrow, finder)
        _check_group(path, metadata.row_group(group), columns)
        batches = file.iter_batches(_BATCH_ROWS, row_groups=[group], columns=columns, use_threads=False)
        yield from _entries(batches, path, first, finder)


def _check_group(path: Path, group: Any, columns: Iterable[str]) -> None:
    """Refuse a row group that would unpack hugely, from the file's footer and before a page is read."""
    for chunk in map(group.column, range(group.num_columns)):
        if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns):
            check_expansion(path, chunk.total_compressed_size, chunk.total_uncompressed_size)
            if chunk.num_values > group.num_rows * _MOST_ITEMS:
                raise QuantizeError(
                    f"{path}: the rows of {chunk.path_in_schema} are lists of over {_MOST_ITEMS:,} items. "
                    "Split them, or pick another column."
                )


def _arrow(path: Path, finder: ColumnFinder) -> Entries:
    with _reading(path), pa.OSFile(str(path)) as stream:
        is_indexed = stream.read(6) == b"ARROW1"
        stream.seek(0)
        file = pa.ipc.open_file(stream) if is_indexed else pa.ipc.open_stream(stream)
        batches = map(file.get_batch, range(file.num_record_batches)) if is_indexed else file
        columns = _columns(file.schema, finder)
        yield from _entries(_slices(batches, columns, path), path, 0, finder)


def _slices(batches: Iterable[Any], columns: list[str], path: Path) -> Iterator[Any]:
    packed, size = path.stat().st_size, 0
    for batch in batches:
        check_expansion(path, packed, size := size + batch.nbytes)
        yield from (batch.select(columns).slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


def _columns(schema: Any, finder: ColumnFinder) -> list[str]:
    """Return the columns that may be read or may hold unused text. Other bytes and numbers stay on the disk."""
    wanted = [
        field.name
        for field in schema
        if finder.may_read(field.name) or ("string" in str(field.type) and "binary" not in str(field.type))
        if not (finder.task.image_column is False and leaf(field.name) in IMAGE)
    ]
    return wanted or schema.names


def _entries(batches: Iterable[Any], path: Path, first: int, finder: ColumnFinder) -> Entries:
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), first + 1):
        named = {name: value for name, value in row.items() if finder.may_read(name) or len(row) == 1}
        yield Entry(f"{path}, row {number}", row, max(size_of(named), size_of(row) // _LOOKED_AT_PER_READ))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise QuantizeError(
            f"Cannot read {path}: {error} If it is cut off or a Git LFS pointer, download it again."
        ) from None
