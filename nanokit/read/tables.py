"""A record with named fields, and tables of them, as spreadsheets and people save them."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from common import UserError, blame, warn
from nanokit.console import listing
from nanokit.read import text as text_files
from nanokit.read.text import BAD_BYTE

STRAY_RETURN = "\udc0d"  # hides a \r from the csv module, which would end the row there


class Row(dict[str, Any]):
    """One record, with its place in the file. Field names ignore case and outer spaces. Null and NaN are no value."""

    def __init__(self, fields: Any, where: str) -> None:
        if not isinstance(fields, dict):
            raise UserError(f"{where}: expected a record with named fields, found {str(fields)[:60]}")
        present = {name: value for name, value in fields.items() if value is not None and value == value}
        super().__init__({name.strip().lower(): value for name, value in present.items()})
        self.where = where
        self.used: set[str] = set()
        self.blanks_above = 0  # blank rows of a table, between this and the row before

    def __missing__(self, name: str) -> NoReturn:
        raise UserError(f"{self.where}: no field {name!r}; found: {', '.join(self) or 'none'}")

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def text(self, *names: str) -> str:
        """The first of these fields that the row has."""
        keys = [name.strip().lower() for name in names]
        value = self[next((key for key in keys if key in self), names[0])]
        if isinstance(value, list | dict) or BAD_BYTE.search(str(value)):
            raise UserError(f"{self.where}: {names[0]!r} should be valid text, found {value!a:.60}")
        return str(value)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def naming_columns(title: Any, rows: Iterable[Row]) -> Iterator[Row]:
    """The rows. Once they have been gone through, the columns that nobody read are named."""
    seen: dict[str, None] = {}
    used: set[str] = set()
    for row in rows:
        yield row
        seen |= dict.fromkeys(row)
        used |= row.used
    if seen.keys() - used:
        left = listing(name for name in seen if name not in used)
        warn(f"{title}: read the columns {listing(name for name in seen if name in used)}, and left out {left}")


def split_cells(lines: Iterable[str], separator: str, strict: bool = False, spaced: bool = True) -> Any:
    """In a `spaced` table, the spaces after a separator belong to no cell."""
    csv.field_size_limit(text_files.MAX_RECORD)
    hidden = (line.replace("\r", STRAY_RETURN) + "\n" for line in lines)
    return csv.reader(hidden, delimiter=separator, strict=strict, skipinitialspace=spaced and separator != "\t")


def numbered(reader: Any) -> Iterator[tuple[int, list[str]]]:
    """Rows with the line, from 0, on which each starts. Blank ones are passed over."""
    start = 0
    for cells in reader:
        if "".join(cells).strip():
            yield start, [cell.replace(STRAY_RETURN, "\r") for cell in cells]
        start = reader.line_num


def find_header(lines: list[str], separator: str, known: set[str]) -> tuple[tuple[int, bool, int], int, list[str]]:
    """How well this separator explains the top of a table, and the header's line and names under it.

    The best separator finds the most `known` names, then more than one column, then the most rows of one width.
    """
    rows = {i: [cell.strip().lower() for cell in cells] for i, cells in numbered(split_cells(lines, separator))}
    rows = rows or {0: []}
    width, agreeing = Counter(map(len, rows.values())).most_common(1)[0]
    if separator == "\t" and all(len(cells) > 1 for cells in rows.values()):
        agreeing = len(lines)  # prose may have a comma on every line, but never a tab
    full = [i for i, cells in rows.items() if len(cells) == width and sum(map(bool, cells)) >= min(width, 2)]
    candidates = full[:2] + [i for i in rows if not full or i < full[0]]  # a title may stand above, even a wide one
    top = max(candidates, key=lambda i: len(known & set(rows[i])))
    return (len(known & set(rows[top])), len(rows[top]) > 1, agreeing), top, rows[top]


def table_rows(path: Path, first: int, lines: list[str], separator: str, width: int) -> dict[int, list[str]]:
    """The cells of each row, by its line."""
    # In GLUE's TSVs quotes are only text. That shows when every line has the right width, and quoting would spoil it.
    filled = {i: line for i, line in enumerate(lines) if line.replace('""', "").strip()} if separator == "\t" else {}
    bare = {i: line.split("\t") for i, line in filled.items()}
    bare_fits = bool(bare) and all(len(cells) >= width and not any(cells[width:]) for cells in bare.values())
    spaced = lines[0].count(separator + " ") == lines[0].count(separator)
    reader = split_cells(lines, separator, strict=True, spaced=spaced)
    rows = {}
    read = 0
    try:
        for i, cells in numbered(reader):
            rows[i] = cells
            read = reader.line_num
    except csv.Error as error:
        if not bare_fits:
            raise UserError(f"{path}:{first + read}: a badly quoted or oversized cell ({error})") from None
        return bare
    if bare_fits and width > 1 and [*map(len, rows.values())] != [*map(len, bare.values())]:
        return bare
    for i, cells in rows.items() if separator == "\t" and width > 1 else []:
        swallowed = [line.split("\t") for cell in cells for line in cell.split("\n")[1:-1]]
        if any(len(row) == width and all(row) for row in swallowed):
            raise UserError(f"{path}:{first + i}: a quote opens a cell that takes in the rows below; remove it")
    return rows


def read_table(path: Path, first: int, lines: list[str], columns: Collection[str]) -> Iterator[Row]:
    """`first` is the number of the first of these lines in the file."""
    known = {name.strip().lower() for name in columns}
    headless = bool(known) and all(name.isdigit() for name in known)
    with blame(f"{path}: an oversized cell"):
        headers = {mark: find_header(lines[:100], mark, set() if headless else known) for mark in "\t;,|"}
    separator = max(headers, key=lambda mark: headers[mark][0])
    _, top, names = headers[separator]
    if top:
        warn(f"{path}: taking what stands above line {first + top} for a title")
    first += top
    if len(names) == 1 and not known & {*names} and (known - {"0"} if headless else known & {*names[0].split()}):
        raise UserError(f"{path}:{first}: only one column; part the cells by tabs or commas, since a space doesn't")
    if headless:
        names = [str(i) for i in range(len(names))]
    twice = [name for name in names if name and names.count(name) > 1]
    if twice:
        raise UserError(f"{path}:{first}: two columns are named {twice[0]!r}; is the header missing?")

    headings = below = 0
    for i, cells in table_rows(path, first, lines[top:], separator, len(names)).items():
        if not headless and (i == 0 or len(names) > 1 and [cell.strip().lower() for cell in cells] == names):
            headings += 1
        elif "".join(cells[len(names) :]).strip():
            raise UserError(f"{path}:{first + i}: {len(cells)} cells under {len(names)} columns; quote the text")
        else:
            row = Row({name: cell for name, cell in zip(names, cells, strict=False) if name}, f"{path}:{first + i}")
            row.blanks_above = i - below
            yield row
        below = i + 1 + "".join(cells).count("\n")
    if headings > 1:
        warn(f"{path}: dropped {headings - 1:,} repeats of the header")
