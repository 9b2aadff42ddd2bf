"""The readers of text and of records."""

import csv
import gzip
import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import common
import readers
from readers import read_lines

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
LINE = st.text(st.sampled_from("ab ,;\t\"'é中\u2028\x0c\x85\\{["), max_size=12)


def read_rows(path, columns=()):
    return readers.read_rows(readers.Files([path]), columns)


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def write(content, name="file.txt"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return write


@seeded
@given(st.lists(LINE, min_size=1), ENCODINGS, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans())
def test_lines_survive_any_way_of_saving(save, lines, encoding, end, zipped):
    content = "".join(line + end for line in lines).encode(encoding)
    assert list(read_lines(save(gzip.compress(content) if zipped else content))) == lines


def test_stray_returns_old_encodings_and_damage(save, capsys):
    common.WARNED.clear()
    assert list(read_lines(save("a\rb\nc"))) == ["a\rb", "c"]
    assert list(read_lines(save("café\n“ok”\n".encode("cp1252")))) == ["café", "“ok”"]
    assert "Windows-1252" in capsys.readouterr().err
    for content, message in [
        ("é\n".encode() + b"caf\xe9\n", "file.txt:2: damaged utf-8"),
        (b"PK\x03\x04\0\0", "not text"),
    ]:
        with pytest.raises(common.UserError, match=message):
            list(read_lines(save(content)))


@seeded
@given(
    st.lists(st.tuples(LINE | st.sampled_from(["NA", "None", "007", "two\nlines"]), LINE), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from(["", "My data, 2024\r\n\r\n", "sep=;\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ENCODINGS,
)
def test_tables_survive_any_way_of_saving(save, rows, separator, title, quoting, encoding):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerows([[" Text", "LABEL ", "n"], *([*row, "1"] for row in rows), ["", "", ""], []])
    read = read_rows(save((title + text.getvalue()).encode(encoding)), ["text", "label"])
    assert [(row["text"].strip(), row["label"].strip()) for row in read] == [(a.strip(), b.strip()) for a, b in rows]


@seeded
@given(
    st.lists(st.fixed_dictionaries(dict(text=LINE, n=st.integers())), min_size=1), st.sampled_from([None, 1, "lines"])
)
def test_json_is_known_by_its_content(save, rows, style):
    lines = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert list(read_rows(save(lines if style == "lines" else json.dumps(rows, indent=style), "a.csv"))) == rows


@pytest.mark.parametrize("cells", [['"Go', "on", 'now"'], ['"Go," he said', "b"], ['a "b" c', '"'], ["a\rb", "c"]])
def test_bare_quotes_in_a_tsv_are_text(save, cells):
    rows = read_rows(save("text\tlabel\n" + "".join(f"{cell}\t1\n" for cell in cells)), ["label"])
    assert [row["text"] for row in rows] == cells


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"text": 1}\n\n{"txt": 2}\n', "file.txt:3: no field 'text'; found: txt"),
        ('[\n{"text": 1},\n\n{"txt": 2}\n]', "file.txt:4: no field 'text'"),
        ('{"text": 1}\n{"text": \n', "file.txt:2: not valid JSON"),
        ('[\n{"text": 1},\n{"text": 2}', "not valid JSON"),
        ('{"text": 1}\n7\n', "file.txt:2: expected a record"),
        ('{"text": "\\ud83d"}\n', "file.txt:1: 'text' should be valid text"),
        ('{"text": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested too deeply"),
        ("Title\ntext,label\na,1\nb, c,2\n", "file.txt:4: 3 cells under 2 columns"),
        ('text,label\n"a,1\nb,2\n', "file.txt:2: a badly quoted"),
        ("text,Text\na,b\n", "two columns are named 'text'"),
        ("\n \n", "is empty"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_named(save, content, message):
    with pytest.raises(common.UserError, match=re.escape(message)):
        [row.text("text") for row in read_rows(save(content), ["text"])]


def test_the_record_limit(save, monkeypatch):
    monkeypatch.setattr("readers.MAX_RECORD", 50)
    for content in (json.dumps(dict(text="a" * 60)), "text,label\n" + "a" * 60 + ",1\n"):
        with pytest.raises(common.UserError, match="at most|oversized"):
            list(read_rows(save(content), ["text"]))
