"""Records from any kind of file, or from a `datasets` split."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from common import UserError, warn
from nanokit.console import listing
from nanokit.paths import PACKED, Shards, files_of, split_of
from nanokit.read import text as text_files
from nanokit.read.tables import Row, read_table
from nanokit.read.text import join_lines, open_bytes, read_blocks, too_long

WRAPPERS = ["data", "rows", "records", "examples", "items", "instances"]  # as in {"data": [record, record]}


def is_json(path: Path, line: str) -> bool:
    named = re.search(r"\.jsonl?" + PACKED, path.name, re.I)
    return bool(named or re.match(r'\{\s*("|\}|$)|\[\s*(\{|\]?\s*$)', line.lstrip()))


def start_of(path: Path) -> str:
    """A glance at a file, past any blank lines. ASCII tells its format in any encoding, so the rest isn't decoded."""
    with open_bytes(path) as raw:
        return raw.read(2**16).replace(b"\0", b"").decode("latin-1").lstrip("\xef\xbb\xbf\xff\xfe \t\r\n")


def holds_rows(source: Any) -> bool:
    """Records, as against plain text. A split's first file with any text speaks for all."""
    if not files_of(source):
        return True
    path = next(filter(start_of, files_of(source)), files_of(source)[0])
    if re.search(r"\.(csv|tsv|parquet|jsonl?)" + PACKED, path.name, re.I):
        return True
    return is_json(path, start_of(path).split("\n")[0])


def is_documents(source: Any) -> bool:
    """Files of plain text are each a document, unless their names say that they are pieces of one text."""
    if not isinstance(source, Shards) or holds_rows(source):
        return False
    return not all(
        split_of(file.name) or re.search(r"(shard|part|chunk)[\W_]*\d|\d-of-\d", file.name) for file in source
    )


def read_rows(source: Any, columns: Collection[str] = (), only: Collection[str] = ()) -> Iterator[Row]:
    """Records from JSON, JSON Lines, CSV, TSV, Parquet, documents or a `datasets` split.

    `columns` are names by which a table's header is known. If they are all numbers, the table has none.
    `only` are all the columns that may be needed. Where columns are stored apart, no others are loaded.
    """
    if "text" in columns and is_documents(source):
        for path in source:
            yield Row(dict(text="".join(read_blocks(path))), str(path))
    elif files_of(source):
        for path in files_of(source):
            if len(files_of(source)) == 1 or start_of(path):  # one shard among several may be empty
                yield from read_file(path, columns, only)
    else:
        name = getattr(source, "split", None) or "data"
        if hasattr(source, "column_names"):
            source = source.select_columns(needed_columns(name, source.column_names, only))
        yield from (Row(fields, f"{name}:{number}") for number, fields in enumerate(source, 1))


def needed_columns(title: Any, names: list[str], only: Collection[str]) -> list[str]:
    wanted = {name.strip().lower() for name in only}
    needed = [name for name in names if name.strip().lower() in wanted] or names
    if needed != names:
        warn(f"{title}: left out the columns {listing(name for name in names if name not in needed)}")
    return needed


def read_file(path: Path, columns: Collection[str], only: Collection[str]) -> Iterator[Row]:
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet

        with open_bytes(path) as file:  # by name, a [ in it would be a pattern
            table = pyarrow.parquet.ParquetFile(file)
            batches = table.iter_batches(1000, columns=needed_columns(path, table.schema_arrow.names, only))
            records = (fields for batch in batches for fields in batch.to_pylist())
            yield from (Row(fields, f"{path}:{number}") for number, fields in enumerate(records, 1))
        return
    blocks = read_blocks(path)
    head = [""]
    while not head[-1].strip():
        head.append(next(blocks, "\0"))
    if head[-1] == "\0":
        raise UserError(f"{path} is empty")
    if is_json(path, head[-1]):
        yield from json_rows(path, itertools.chain(head, blocks), columns)
    else:
        lines = list(join_lines(path, itertools.chain(head[-1:], blocks), text_files.MAX_RECORD, len(head) - 1))
        yield from read_table(path, len(head) - 1, lines, columns)


def json_rows(path: Path, blocks: Iterator[str], columns: Collection[str]) -> Iterator[Row]:
    known = {name.strip().lower() for name in columns}
    for _, values in itertools.groupby(json_values(path, blocks), key=lambda value: value[0]):
        _, where, fields = next(values)
        is_turn = isinstance(fields, dict) and ({"role", "content"} <= {*fields} or {"from", "value"} <= {*fields})
        if is_turn and "messages" in known:  # a bare list of messages is one record
            yield Row(dict(messages=[fields, *(turn for _, _, turn in values)]), where)
            continue
        yield from unwrap(fields, where, known)
        for _, where, fields in values:  # noqa: B031 - the rest of the group
            yield from unwrap(fields, where, known)


def unwrap(fields: Any, where: str, known: set[str]) -> Iterator[Row]:
    """The record that a JSON value is, or the records that it holds."""
    row = Row(dict(messages=fields) if isinstance(fields, list) and "messages" in known else fields, where)
    by_column = row and all(isinstance(cells, dict) and next(iter(cells), "").isdigit() for cells in row.values())
    if by_column or row.keys() == {"columns", "index", "data"}:
        raise UserError(f'{where} holds a table by columns: save it with to_json(orient="records")')
    inside = next((fields[name] for name in WRAPPERS if name in fields), None) if not known & row.keys() else None
    if isinstance(inside, list) and inside and isinstance(inside[0], dict) and known & Row(inside[0], where).keys():
        yield from (Row(record, f"{where}, record {number}") for number, record in enumerate(inside, 1))
    else:
        yield row


def json_values(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, str, Any]]:
    """The values of a JSON text, one in memory at a time. An outer array gives its items, each with its number."""
    decode = json.JSONDecoder().raw_decode
    gap = re.compile(r"[^\s,]|\Z")
    text = ""  # what is read
    at = 0  # how far it is used
    line = 1  # and the line there
    arrays = 0
    inside = False

    def read_on() -> bool:
        """Doubles what is unused, so that a long record is parsed only a few times."""
        nonlocal text, at
        pieces = [text[at:]]
        size = len(text) - at
        if size > text_files.MAX_RECORD:
            raise too_long(f"{path}:{line}")
        goal = min(2 * size + 2**16, text_files.MAX_RECORD + 1)
        while size < goal and (piece := next(blocks, None)) is not None:
            pieces.append(piece)
            size += len(piece)
        text = "".join(pieces)
        at = 0
        return len(pieces) > 1

    def move(to: int) -> None:
        nonlocal at, line
        line += text.count("\n", at, to)
        at = to

    while True:
        move(gap.search(text, at).start())  # type: ignore[union-attr]
        if at == len(text):
            if not read_on():
                break
        elif text[at] == ("]" if inside else "["):
            inside = not inside
            arrays += 1
            move(at + 1)
        else:
            try:
                value, end = decode(text, at)
            except RecursionError:
                raise UserError(f"{path}:{line}: the record is nested too deeply") from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                found = line + text.count("\n", at, error.pos)
                if may_go_on and read_on():
                    continue
                raise UserError(f"{path}:{line}: not valid JSON ({error.msg}, line {found})") from None
            except ValueError as error:
                raise UserError(f"{path}:{line}: not valid JSON ({error})") from None
            if end - at > text_files.MAX_RECORD:
                raise too_long(f"{path}:{line}")
            yield arrays if inside else -line, f"{path}:{line}", value
            move(end)
    if inside:
        raise UserError(f"{path}:{line}: not valid JSON (the file ends inside an array)")
