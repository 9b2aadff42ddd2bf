"""Text files, in pieces of bounded size."""

import bz2
import codecs
import gzip
import io
import lzma
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from common import UserError, blame, warn
from nanokit.paths import Shards, files_of

MAX_RECORD = 2**27  # characters
BLOCK = 2**20
BAD_BYTE = re.compile("[\ud800-\udfff]")  # a surrogate: what a byte that can't be decoded becomes


@contextmanager
def open_bytes(path: Path, piped: bytes | None = None) -> Iterator[Any]:
    """A file's bytes, decompressed. A pipe can be read only once, so its bytes are handed in."""
    with blame(f"can't read {path}"), open(path, "rb") if piped is None else io.BytesIO(piped) as file:
        start = file.read(64)
        file.seek(0)
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull` in its repo")
        if start.startswith(b"\x28\xb5\x2f\xfd"):
            import pyarrow

            yield pyarrow.CompressedInputStream(file, "zstd")
            return
        openers: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
        yield next((opener(file) for magic, opener in openers.items() if re.match(magic, start)), file)


def find_encoding(path: Path, raw: IO[bytes]) -> tuple[str, str]:
    """The encoding and the line end. Valid UTF-8 is UTF-8; otherwise charset-normalizer sees the first bad block."""
    utf8 = codecs.getincrementaldecoder("utf-8")()
    end = "\r"
    try:
        while block := raw.read(BLOCK):
            end = "\n" if b"\n" in block else end
            utf8.decode(block)
        utf8.decode(b"", final=True)
        return "utf-8", end
    except UnicodeDecodeError as error:
        sample = error.object
    from charset_normalizer import from_bytes

    if len(sample) >= BLOCK and b"\n\0" in sample:  # don't end inside a character of UTF-16
        sample = sample[: sample.rfind(b"\n\0") // 2 * 2]
    match = from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    encoding = match.encoding if match else "utf-8"  # reading it then fails, and names the line
    if encoding == "cp1252":
        as_utf8 = sample.decode("utf-8", "replace")
        if len(re.findall("[^\0-\x7f\ufffd]", as_utf8)) > as_utf8.count("\ufffd"):
            return "utf-8", end  # with a few damaged bytes: all of its other accents would be garbled
        warn(f"{path} is not UTF-8; reading it as Windows-1252")
    return encoding, end


def read_blocks(path: Path) -> Iterator[str]:
    """A text file in pieces of bounded size, none longer than a line. Every line ends in a plain \\n."""
    with blame(f"can't read {path}"):
        piped = None if path.is_file() else path.read_bytes()
    with open_bytes(path, piped) as raw:
        encoding, end = find_encoding(path, raw)
    with open_bytes(path, piped) as raw:
        text = io.TextIOWrapper(raw, encoding, "surrogateescape", newline=end)
        number = 1
        starts_line = True
        while piece := text.readline(BLOCK):
            if piece.endswith("\r") and end == "\n":  # don't part a \r\n
                piece += text.read(1)
            if "\0" in piece:
                raise UserError(f"{path} is not text: unpack it, or save it as UTF-8 text, CSV or JSON")
            if not piece.isascii() and BAD_BYTE.search(piece):
                problem = "damaged utf-8, or an encoding other than UTF-8, UTF-16 and Windows-1252"
                raise UserError(f"{path}:{number}: {problem}; mend the line, or save it as UTF-8")
            if starts_line:
                piece = piece.removeprefix("\ufeff")
            starts_line = piece.endswith(end)
            if starts_line:
                number += 1
                piece = piece.removesuffix("\n").removesuffix("\r") + "\n"
            yield piece


def join_lines(path: Path, blocks: Iterable[str], limit: float = math.inf, number: int = 1) -> Iterator[str]:
    pieces: list[str] = []
    size = 0
    for piece in blocks:
        pieces.append(piece)
        size += len(piece)
        if size > limit + 1:
            raise too_long(f"{path}:{number}")
        if piece.endswith("\n"):
            yield "".join(pieces)[:-1]
            pieces = []
            size = 0
            number += 1
    if size:
        yield "".join(pieces).removesuffix("\r")


def read_lines(path: str | Path | Shards) -> Iterator[str]:
    """The lines of a text file, or of a split's files, without their ends."""
    for file in files_of(path):
        yield from join_lines(file, read_blocks(file))


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a record may have at most {MAX_RECORD:,} characters; split it")
