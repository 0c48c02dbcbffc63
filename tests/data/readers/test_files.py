import bz2
import csv
import gzip
import io
import json
import lzma
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize.config.data import DataSettings
from quantize.data import check, fingerprint
from quantize.data.readers import text_file
from quantize.data.readers.parts import ROW_LIMIT
from quantize.data.rows import clean
from quantize.data.sampling import scanning
from quantize.errors import QuantizeError
from tests.data.helpers import jsonl, pool, read, write

ROWS = ["Café, at nine", 'She said "no"; twice', "Two\nlines 一"]
CSV = 'id,text\n1,"Café, at nine"\n2,"She said ""no""; twice"\n3,"Two\nlines 一"\n'
JSONL = "".join(json.dumps({"text": row}, ensure_ascii=False) + "\n" for row in ROWS)
FRAME = pd.DataFrame({"id": [1, 2, 3], "Text": ROWS})

SAVED = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "wide.csv": CSV.encode("utf-16"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "decomposed.csv": CSV.replace("é", "e\u0301"),
    "semicolons.csv": FRAME.to_csv(sep=";"),
    "hint.csv": "sep=;\n" + FRAME.to_csv(sep=";"),
    "titled.CSV": "Text,\nExported on Monday,\n,\n\n" + CSV + ",\n\n",
    "spaced.csv": CSV.replace(',"', ', "').replace("id,text", "ID, TEXT "),
    "joined.csv": CSV + "\ufeff" + CSV,
    "tabs.tsv": FRAME.to_csv(sep="\t", index=False),
    "one-column.csv": "My notes\n" + FRAME[["Text"]].to_csv(sep=";", index=False),
    "clean.jsonl": JSONL,
    "blank.jsonl": ("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-16-be"),
    "strings.jsonl": "\n".join(map(json.dumps, ROWS)),
    "lines.json": JSONL,
    "pretty.jsonl": "\n".join(json.dumps({"text": row}, indent=2) for row in ROWS),
    "array.json": FRAME.to_json(orient="records", indent=2).encode("utf-32"),
    "pasted.json": f"```json\n{FRAME.to_json(orient='records')}\n```\n",
    "dos.json": FRAME.to_json(orient="records") + "\r\n\x1a",
    "columns.json": FRAME.to_json(),
    "wrapped.json": FRAME.to_json(orient="table"),
    "a.jsonl.gz": gzip.compress(JSONL.encode("utf-16"), mtime=0),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.json.xz": lzma.compress(FRAME.to_json(orient="records").encode()),
    "unpacked.jsonl.gz": JSONL,
    "a.parquet": FRAME.to_parquet(row_group_size=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert read(write(tmp_path / name, SAVED[name])) == ROWS


def test_plain_text_ignores_blank_lines_and_line_ends_but_keeps_indentation(tmp_path):
    messy = "\r\n\r\nif a:  \r\n\r\n    b\r\n".encode("utf-16")
    assert read(write(tmp_path / "a.txt", messy)) == ["if a:\n    b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize(
    "text", ["Élan and all that follows", "Привет, как ваши дела?", "一 is one, and 二 two", "😀 and so on"]
)
def test_the_first_character_does_not_decide_the_encoding(tmp_path, encoding, mark, text):
    path = write(tmp_path / "a.txt", (mark + text).encode(encoding))
    assert read(path) == [text]
    if mark or encoding != "utf-8":  # a named legacy encoding is for the files that show none of their own
        assert read(path, encoding="cp1252") == [text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["0123456789" * 9, "中文的句子没有空格" * 9 + "\n下一行", "hi"], ids=["digits", "Chinese", "short"]
)
def test_wide_text_that_shows_too_little_of_its_encoding_is_read_once_named(tmp_path, encoding, text):
    assert read(write(tmp_path / "a.txt", text.encode(encoding)), encoding=encoding) == [text]


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    assert read(write(tmp_path / "a.tsv", 'id\ttext\n1\t"No," he said\n2\tb\n')) == ['"No," he said', "b"]


def test_a_legacy_encoding_is_read_once_named(tmp_path):
    path = write(tmp_path / "a.csv", "text\nplain\ncafé\n".encode("cp1252"))
    with pytest.raises(QuantizeError, match=r"line 3: .*data\.encoding=cp1252"):
        read(path)
    assert read(path, encoding="cp1252") == ["café", "plain"]


def test_a_named_encoding_that_needs_a_mark_is_refused_without_one(tmp_path):
    with pytest.raises(QuantizeError, match="does not start with BOM"):
        read(write(tmp_path / "a.txt", "plain words\n"), encoding="utf-16")


def test_a_whole_file_is_read_unpacked_and_within_a_limit(tmp_path):
    file = text_file.TextFile(write(tmp_path / "a.json", gzip.compress("é\r\nb".encode("utf-16"))))
    assert file.read(3) == "é\nb"
    with pytest.raises(QuantizeError, match="over 2 characters"):
        file.read(2)


cells = st.text(st.characters(exclude_categories=["Cs", "Cc", "Cf"]) | st.sampled_from(',;\t"\n |'), min_size=1)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.lists(cells.filter(str.strip), min_size=1), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter, encoding):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([("id", "text"), *enumerate(rows)])
    path = write(tmp_path_factory.getbasetemp() / "written.csv", out.getvalue().encode(encoding))
    assert read(path) == sorted(set(map(clean, rows)))


BROKEN = {
    "syntax.jsonl": ('{"text": "a"}\n\n{"text": b}\n', "line 3: this is not valid JSON"),
    "first.jsonl": ('{"text": "a"\n{"text": "b"}\n', "line 1"),
    "number.jsonl": ('{"text": "a"}\n7\n', "line 2: this row is not text"),
    "lost.jsonl": ('{"id": 1}\n{"id": 2, "text": "a"}\n', "line 1: no column has a usual name"),
    "nested.jsonl": ('{"text": "a"}\n{"text": {"b": 1}}\n', "line 2: the column 'text' holds neither"),
    "surrogate.jsonl": ('{"text": "a"}\n{"text": "\\ud83d"}\n', "line 2: this row has half of a character"),
    "deep.jsonl": ('{"text": "a"}\n' + "[" * 100_000, "line 2: this is not valid JSON"),
    "syntax.json": ('[\n{"text": "a"},\n{"text":\n b}\n]', "line 4: .*begins on line 3"),
    "comma.json": ('[\n{"text": "a"}\n{"text": "b"}\n]', "line 3: .*comma"),
    "cut.json": ('[\n{"text": "a"},\n', "ends before its closing"),
    "wide.csv": ('id,text\n1,"a\nb"\n2,c,d\n', "line 4: this row has 3 cells"),
    "short.csv": ("id,text\n1,a\n2\n", "line 3: this row has 1 cells"),
    "quote.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: .*unclosed double quote"),
    "twice.csv": ("text,text\na,b\n", "two columns are named 'text'"),
    "headless.csv": ("The first row\nThe second row\n", "needs a header row"),
    "header.csv": ("id,text\n", "holds no text"),
    "blank.txt": ("\n \n", "holds no text"),
    "empty.txt": ("", "is empty"),
    "nul.txt": ("a\nb\0c and so on\n", "line 2: there is a NUL"),
    "cut.txt.gz": (gzip.compress(bytes(range(32, 127)) * 9, mtime=0)[:-20], "Cannot read"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "bad.parquet": ("PAR1 and no more", "download it again"),
    "book.xlsx": ("PK", "Save it as one of"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_line(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(QuantizeError, match=message) as error:
        read(write(tmp_path / name, content))
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("name", "before"),
    [("a.txt", "a\n"), ("a.jsonl", '"a"\n"'), ("a.json", '["a",\n"'), ("a.csv", 'text\n"'), ("a.txt.gz", "a\n")],
)
def test_a_row_past_the_limit_is_refused(tmp_path, name, before):
    content = (before + "x" * (ROW_LIMIT + 9)).encode()
    with pytest.raises(QuantizeError, match="line 2: this row is over the limit"):
        read(write(tmp_path / name, gzip.compress(content, 1) if name.endswith("gz") else content))


def test_a_folder_is_read_whole_and_says_what_it_skipped(tmp_path):
    files = {"a.txt": "one", "sub/b.csv": "text\ntwo", "README.md": "no", ".git/c.txt": "no", "d.pdf": "no"}
    for name, content in files.items():
        write(tmp_path / name, content)
    assert read(tmp_path) == ["one", "two"]
    assert "skipped d.pdf" in pool(tmp_path).warnings[0]


def test_a_folder_saved_by_datasets_is_read(tmp_path):
    import datasets

    datasets.Dataset.from_pandas(FRAME).save_to_disk(tmp_path)
    assert read(tmp_path) == ROWS


def test_check_finds_mistakes_with_no_tokenizer(tmp_path):
    write(tmp_path / "rows.csv", "a,b\n1,2\n")
    (tmp_path / "none").mkdir()
    for name, message in {"rws.csv": "Did you mean rows.csv", "rows.csv": "'a', 'b'", "none": "no files"}.items():
        with pytest.raises(QuantizeError, match=message):
            check(DataSettings(path=tmp_path / name))


def test_the_fingerprint_follows_content_and_settings_but_not_place(tmp_path):
    first, moved, edited = (write(tmp_path / f"{at}/a.csv", f"text\n{row}") for at, row in enumerate("xxy"))
    known = fingerprint(DataSettings(path=first))
    assert fingerprint(DataSettings(path=moved)) == known
    assert fingerprint(DataSettings(path=edited)) != known
    assert fingerprint(DataSettings(path=first, column="text")) != known


@pytest.fixture
def small_scan(monkeypatch):
    """Makes a file of a few hundred kilobytes a large one."""
    monkeypatch.setattr(scanning, "scan_size", lambda *_, **__: 200_000)
    monkeypatch.setattr(text_file, "_BLOCK_BYTES", 1024)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_blocks_give_every_line_once_with_its_number(tmp_path, small_scan, encoding, mark, end):
    # In UTF-16 the bytes of these two characters hold a line feed's, out of step.
    expected = [f"{number} \u0a05\u4e00" + "x" * (number * 37 % 1500) + "\n" for number in range(1, 80)]
    file = text_file.TextFile(write(tmp_path / "a.txt", (mark + "".join(expected)).replace("\n", end).encode(encoding)))
    found = [pair for block in file.blocks(0) for pair in block()]
    assert [line for _, line in found] == expected
    assert all(str(place).endswith(f"line {line.split()[0]}") for place, line in found)


def test_blocks_get_no_mark_that_the_file_lacks(tmp_path, small_scan):
    file = text_file.TextFile(write(tmp_path / "a.txt", "one line\n" * 999), "utf-8-sig")
    assert [line for block in file.blocks(0) for _, line in block()] == ["one line\n"] * 999


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_large_file_is_sampled_from_end_to_end(tmp_path, small_scan, name):
    frame = pd.DataFrame({"text": [f"{number} of many rows" for number in range(20_000)]})
    content = frame.to_json(orient="records", lines=True) if name == "a.jsonl" else frame.to_parquet(row_group_size=50)
    found = pool(write(tmp_path / name, content), samples=4, seq_len=64)
    assert found.counts["read"] < 3000
    assert len(found.rows) < 300
    assert len(Counter(int(row.text.split()[0]) // 5000 for row in found.rows)) == 4
    assert (found.source["read"], found.warnings) == ("part", ())


def test_a_large_file_that_allows_no_seeking_says_that_only_its_head_was_sampled(tmp_path, small_scan):
    found = pool(write(tmp_path / "a.csv", "text\n" + "".join(f"row {number}\n" for number in range(20_000))))
    assert "only the beginning of a.csv" in found.warnings[0]


def test_rows_with_no_text_are_counted(tmp_path):
    rows = [{"id": 1, "prompt": "a", "response": "b"}, {"id": 2, "prompt": None, "response": "c"}, {}]
    found = pool(jsonl(tmp_path / "a.jsonl", rows))
    assert found.counts == {"read": 1, "empty": 1, "duplicate": 0}
    assert "no text in prompt, response" in found.warnings[0]
