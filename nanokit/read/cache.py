"""What a first start works out from the data, kept so that a restart reads no data file."""

from __future__ import annotations

import fcntl
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from common import Args, UserError, atomic, blame, gather, listening, rank, say, together
from nanokit.console import progress
from nanokit.paths import digest, files_of
from nanokit.read.records import holds_rows, is_documents
from nanokit.read.tokens import tokenizer_identity


def cached(name: str, content: Iterable[bytes], args: Args, quiet: bool = False) -> Path:
    """A file that rank 0 makes once. Its name must hold a fingerprint of all that it depends on."""
    path = Path(vars(args).get("cache_dir") or Path(args.out, "cache"), name)
    said = path.with_name(f"{name}.said")
    with together(), ExitStack() as scope:
        if rank() == 0 and not path.exists():
            with blame(f"can't write to {path.parent}"):
                path.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(scope.enter_context(open(said, "a")), fcntl.LOCK_EX)  # another run may be making it
        if rank() == 0 and not path.exists():
            if not quiet:
                say(f"tokenising into {path}")
            with listening() as heard, atomic(path) as file:
                file.writelines(progress(content, "pieces"))
                said.write_text(json.dumps(heard))
        elif rank() == 0 and said.exists():  # what reading the data found is still true
            for message in json.loads(said.read_text()):
                say(message, once=True)
    if not all(gather([path.exists()])):
        raise UserError(f"only some ranks see {path}: it must be on a disk that all nodes share")
    return path


def remembered(sources: Sequence[Any], question: Any, answer: Callable[[], Any], args: Args) -> Any:
    """`answer()` as JSON gives it back. It is asked again only when one of the files has been touched."""
    if "out" not in vars(args):
        return answer()

    def content() -> Iterator[bytes]:
        yield json.dumps(answer()).encode()

    stamps = [[*map(_stamp, files_of(source))] or digest(source) for source in sources]
    name = gather([digest(stamps, question)])[0]  # other nodes may have copies of the files
    return json.loads(cached(f"{name}.memo", content(), Args(out=args.out), quiet=True).read_text())


def _stamp(file: Path) -> list[Any]:
    with blame(f"can't read {file}"):
        status = file.stat()
    return [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def content_digest(sources: Sequence[Any], args: Args) -> str:
    return remembered(sources, "digest", lambda: digest(*sources), args)


def _name(sources: Sequence[Any], tokenizer: Any, settings: Any, args: Args) -> str:
    kinds = [(holds_rows(source), is_documents(source)) for source in sources]  # a name may change how bytes are read
    roles = tokenizer.special_tokens_map
    return digest(content_digest(sources, args), kinds, tokenizer_identity(tokenizer), roles, settings)


def cached_tokens(sources: Sequence[Any], tokenizer: Any, settings: Any, content: Iterable[bytes], args: Args) -> Any:
    """The int32 tokens in `content`, memory-mapped. They depend on the sources, the tokenizer and the `settings`."""
    path = cached(_name(sources, tokenizer, settings, args) + ".int32", content, args)
    return np.memmap(path, np.int32, "r") if path.stat().st_size else np.zeros(0, np.int32)


class Stored(Sequence[Any]):
    """Examples that stay on the disk until one is asked for. Each is JSON, from which `make` builds it."""

    def __init__(self, file: np.ndarray, places: np.ndarray, make: Callable[[Any], Any], about: dict[str, Any]) -> None:
        self.file = file
        self.places = places  # (examples, 3): where each starts, where it ends, and its tag
        self.make = make
        self.about = about

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, i: Any) -> Any:
        if isinstance(i, slice):
            return list(self.take(i))
        start, end, _ = self.places[i]
        return self.make(json.loads(self.file[start:end].tobytes()))

    def __radd__(self, other: list[Any]) -> list[Any]:  # released programs take these for lists
        return [*other, *self]

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def take(self, picks: Any) -> Stored:
        return Stored(self.file, self.places[picks], self.make, self.about)


def cached_examples(
    sources: Sequence[Any],
    tokenizer: Any,
    settings: Any,
    produce: Callable[[dict[str, Any]], Iterable[tuple[str, int, Any]]],
    make: Callable[[Any], Any],
    args: Args,
) -> dict[str, Stored]:
    """`produce(about)` yields each example's split, tag and JSON, split by split, and may leave facts in `about`."""

    def content() -> Iterator[bytes]:
        about: dict[str, Any] = dict(splits={})
        index = array("q")
        at = 0
        for count, (split, tag, example) in enumerate(produce(about)):
            line = json.dumps(example, separators=(",", ":")).encode()
            about["splits"].setdefault(split, [count, count])[1] += 1
            index.extend([at, at + len(line), tag])
            at += len(line)
            yield line
        yield index.tobytes()
        yield json.dumps(about).encode()
        yield array("q", [at, at + 8 * len(index)]).tobytes()  # where those two start

    code = digest(*sorted(Path(__file__).parent.parent.glob("prepare/*.py")))  # a hack there changes the examples
    file = np.memmap(cached(_name(sources, tokenizer, [settings, code], args) + ".examples", content(), args), mode="r")
    index_at, about_at = file[-16:].view(np.int64)
    index = file[index_at:about_at].view(np.int64).reshape(-1, 3)
    about = json.loads(file[about_at:-16].tobytes())
    return {split: Stored(file, index[slice(*rows)], make, about) for split, rows in about["splits"].items()}
