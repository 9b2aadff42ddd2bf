"""The guards of a run's folder."""

import fcntl
import itertools
import json
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import common
from common import (
    EXPORT_FLAGS,
    Args,
    UserError,
    atomic,
    blame,
    gather,
    rank,
    read_checkpoint,
    say,
    together,
    warn,
    write,
)
from nanokit import released
from nanokit.console import CLEANUP, listing
from nanokit.origin import checkpoint_notes, origin, trains
from nanokit.paths import LEDGER, written_by_runs

SNAPSHOTS = "step_" + "[0-9]" * 8 + ".pt"
CHECKPOINTS = ["best.pt", "last.pt", SNAPSHOTS]
PREDICTIONS = [f"{split}_predictions.{kind}" for split in ("val", "test") for kind in ("txt", "jsonl")]
SCORES = ["results.json", "signatures.txt", *PREDICTIONS]
LIBRARIES = ["torch", "transformers", "peft", "datasets", "bitsandbytes"]


def saved_step(path: Path) -> float:
    """Infinite for a file that is no checkpoint."""
    with suppress(UserError):
        return read_checkpoint(path, None)["step"]
    return math.inf


def source_files(script: Path, out: Path) -> dict[str, str]:
    """The text of the script, common.py and nanokit/, under the names that they get in a run's folder."""
    kit = Path(__file__).parent
    files = {script.name: script, "common.py": Path(common.__file__)}
    files |= {str(file.relative_to(kit.parent)): file for file in sorted(kit.rglob("*.py"))}
    in_place = any((out / name).resolve() == file.resolve() for name, file in files.items())
    beside = "source/" if in_place else ""
    return {beside + name: file.read_text(encoding="utf-8") for name, file in files.items()}


class Folder:
    """A run replaces only what it wrote, and sets aside what was trained before it replaces that."""

    def __init__(self, args: Args, script: Path) -> None:
        self.args = args
        self.path = Path(args.out)
        self.sources = source_files(script, self.path)
        self.of_scoring = [*SCORES, "evaluations.jsonl"]
        self.of_training = [*self.of_scoring, *CHECKPOINTS, "metrics.jsonl", "config.json", *self.sources]
        with together(), blame(f"can't write to --out {self.path}"):
            if trains(args) and rank() == 0:
                self.refuse_others([*self.of_training, "export", "export/**/*"])
                self.path.mkdir(parents=True, exist_ok=True)
                self.lock()
                self.claim(self.of_training)

    def lock(self) -> None:
        """Until the command ends, the lock says what it is. So that is still known after a kill."""
        file = CLEANUP.enter_context(open(self.path / ".lock", "a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is using {self.path}: stop it, or choose another --out") from None
        file.truncate(0)
        print(json.dumps(dict(args=vars(self.args), command=origin(self.args).command)), file=file, flush=True)
        CLEANUP.callback(file.truncate, 0)

    def files(self, patterns: Iterable[str]) -> list[Path]:
        return [file for pattern in patterns for file in sorted(self.path.glob(pattern)) if file.is_file()]

    def owned(self) -> set[str]:
        if (self.path / LEDGER).is_file():
            return set((self.path / LEDGER).read_text(encoding="utf-8").splitlines())
        return released.owned_without_ledger(self)

    def refuse_others(self, patterns: list[str]) -> None:
        owned = self.owned() | {f"export/{name}" for name in _export_files(self.path / "export")}
        for file in self.files(pattern for pattern in patterns if pattern not in owned):
            is_checkpoint = file.suffix == ".pt" and file.parent == self.path and saved_step(file) < math.inf
            if str(file.relative_to(self.path)) not in owned and not is_checkpoint:
                raise UserError(f"this run would replace {file}, which it didn't write: move it, or change --out")

    def claim(self, names: Iterable[str]) -> None:
        lines = "".join(name + "\n" for name in sorted({*self.owned(), *names}))
        with atomic(self.path / LEDGER) as file:
            file.write(lines.encode())

    def open_for_scores(self) -> Path:
        """Where an evaluation writes: the run folder or, if that is read-only, one that is thrown away."""
        place = str(self.path)
        with together():
            if rank() == 0:
                self.refuse_others(self.of_scoring)
                try:
                    self.claim(self.of_scoring)
                    self.keep_unlisted_results()
                except UserError:
                    place = CLEANUP.enter_context(tempfile.TemporaryDirectory())
        self.args.out = gather([place])[0]
        return Path(self.args.out)

    def keep_unlisted_results(self) -> None:
        released.list_results(self.path)

    def prepare(self, snapshot: Path | None, step: int, finished: bool) -> None:
        """Make the folder that of a run at `step`, which came from `snapshot` or starts afresh."""
        gather([None])  # all ranks have read what is about to move
        with together(), blame(f"can't write to {self.path} (check the free space; earlier saves are intact)"):
            if rank() == 0:
                self.keep_unlisted_results()
                self.go_back(snapshot, step, finished)
        if finished and self.files(["config.json"]):
            return
        versions = {p.name: p.version for name in LIBRARIES for p in metadata.distributions(name=name)}
        config = dict(args=vars(self.args), command=origin(self.args).command, versions=versions)
        write(self.path / "config.json", json.dumps(config, indent=1))
        if not finished:
            for name, text in self.sources.items():
                write(self.path / name, text)

    def go_back(self, snapshot: Path | None, step: int, finished: bool) -> None:
        same_run = snapshot is not None and snapshot.parent.resolve() == self.path.resolve()
        last_kept = step if same_run else -1
        moved = [file for file in self.files(CHECKPOINTS) if saved_step(file) > last_kept]
        if moved:  # and what was made from them
            moved += self.files([*SCORES, "export/**/*"])

        log = self.path / "metrics.jsonl"
        rows = log.read_text().split("\n")[:-1] if log.exists() else []  # a kill may have torn the last line
        kept = [row for row in rows if json.loads(row)["step"] <= last_kept]
        saved = {name: (self.path / name).read_text(encoding="utf-8") for name in self.sources if self.files([name])}
        edited = [name for name, text in saved.items() if text != self.sources[name]]
        if edited and same_run:
            warn(f"{listing(edited)} changed after the first {step:,} updates were made")

        if moved or kept != rows or edited and not finished:
            numbered = (self.path / f"earlier/{n}" for n in itertools.count(1))
            earlier = next(path for path in numbered if not path.exists())
            for file in [*self.files(["metrics.jsonl", "config.json", *saved]), *moved]:
                target = earlier / file.relative_to(self.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                if file in moved:
                    file.rename(target)
                else:
                    shutil.copy(file, target)
            say(f"what this command would replace is set aside in {earlier}")
        with atomic(log) as cut_back:
            cut_back.write("".join(row + "\n" for row in kept).encode())

    @contextmanager
    def export(self) -> Iterator[Path]:
        asked = vars(self.args).get("export")
        target = Path(asked or self.path / "export").resolve()
        partial = target.with_name(f".{target.name}.{checkpoint_notes(self.args)['run']}.partial")
        if not asked:
            self.refuse_others(["export", "export/**/*"])
        with blame(f"can't write {target} (check the free space; the checkpoints are intact)"):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            CLEANUP.callback(shutil.rmtree, partial, ignore_errors=True)
            yield partial
            files = [file for file in partial.rglob("*") if file.is_file()]
            for file in files:
                file.chmod(partial.stat().st_mode & 0o666)  # safetensors writes for the owner alone
            if asked:
                self.refuse_other_export(target)  # another run may have taken it meanwhile
            else:
                self.claim(f"export/{file.relative_to(partial)}" for file in files)
            _replace_folder(partial, target)
        say(f"exported to {target}")

    def refuse_other_export(self, target: Path) -> None:
        """--export takes a new or empty folder, or replaces this same run's export."""
        ours: set[str] = set()
        with suppress(OSError, ValueError, KeyError):
            if json.loads((target / EXPORT_FLAGS).read_text())["run"] == checkpoint_notes(self.args).get("run"):
                ours = _export_files(target)
        for file in [target] if target.is_file() else sorted(target.rglob("*")):
            if not file.is_dir() and str(file.relative_to(target)) not in ours:
                raise UserError(f"--export would replace {file}, which this run didn't write: name a new folder")


def _export_files(export: Path) -> set[str]:
    """What --export wrote in a folder, and what scoring or importing from there has added."""
    with suppress(OSError, ValueError, KeyError):
        listed = json.loads((export / EXPORT_FLAGS).read_text())["files"]
        added = [*written_by_runs(export), *export.glob("__pycache__/*")]
        return {*listed, LEDGER, *(str(file.relative_to(export)) for file in added)}
    return set()


def _replace_folder(new: Path, target: Path) -> None:
    """By renaming, so that a kill never leaves half of either. It fails if another writer fills `target` first."""
    old = new.with_suffix(".old")
    shutil.rmtree(old, ignore_errors=True)
    if any(target.glob("*")):
        target.rename(old)
    new.rename(target)
    shutil.rmtree(old, ignore_errors=True)
