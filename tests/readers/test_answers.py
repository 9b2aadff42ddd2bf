"""How answers are compared, and tables and columns that would be misread."""

import pyarrow
import pyarrow.parquet
import pytest

import common
import readers


@pytest.mark.parametrize(
    "said, gold, f1",
    [
        ("", "A", 0),
        ("the", "A", 0),
        ("(a).", "A", 1),
        ("vitamin", "vitamin A", 2 / 3),
        ("The old mill!", "old mill", 1),
        ("北京", "在北京。", 0.8),
        ("7", "7.0", 1),
        ("70", "7.0", 0),
        ("1,000 men", "1000 men", 1),
        ("-2", "2", 0),
        ("", "?", 0),
    ],
)
def test_a_users_answers(said, gold, f1):
    assert readers.overlap_f1(readers.answer_words(said), readers.answer_words(gold)) == pytest.approx(f1)


def test_a_whole_number_is_written_as_one():
    row = readers.Row(dict(a=12.0, b=1.5, c="12.0"), "")
    assert [row.text(name) for name in "abc"] == ["12", "1.5", "12.0"]


def rows_of(path, text, columns):
    path.write_text(text)
    return list(readers.read_rows(readers.Files([path]), columns))


def test_stray_quotes_in_a_csv_are_refused_and_real_ones_are_not(tmp_path):
    with pytest.raises(common.UserError, match="a.csv:2: a quote opens a cell"):
        rows_of(tmp_path / "a.csv", 'text,label\n"so he said,no\nfine,yes\na 5",no\n', ["text"])
    (row,) = rows_of(tmp_path / "a.csv", 'text,label\n"Well, no\nwell, yes\nthen",no\n', ["text"])
    assert row["text"] == "Well, no\nwell, yes\nthen"


def test_a_table_with_no_header_has_no_title(tmp_path):
    lines = ["One", "two, three", "four, five"]
    assert [row["0"] for row in rows_of(tmp_path / "a.tsv", "\n".join(lines), ["0"])] == lines


def test_parquet_adds_no_fields_to_a_struct(tmp_path):
    rows = [dict(calls=[dict(arguments=dict(town="Rome"))]), dict(calls=[dict(arguments=dict(count=2))])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert list(readers.read_rows(readers.Files([tmp_path / "a.parquet"]))) == rows
