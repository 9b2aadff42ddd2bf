"""A run's folder, log and progress, and an export's folder and card."""

from __future__ import annotations

import importlib
import itertools
import json
import math
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict, cast

import filelock
import safetensors.torch
import torch
from torch import Tensor

import common
import options
from common import CLEANUP, EXPORT_FLAGS, EXPORT_TENSORS, PLACES, Args, Saved, UserError, blame, say, warn
from options import Parser, trains

# ---- The run: its folder, its log and how far it has come

MAX_SKIPS = 25  # non-finite updates in a row; a fresh fp16 scaler may need 16 to find its scale
SNAPSHOTS = "step_" + "[0-9]" * 8 + ".pt"
CHECKPOINTS = ["best.pt", "last.pt", SNAPSHOTS]
PREDICTIONS = [f"{split}_predictions.{kind}" for split in ("train", "val", "test") for kind in ("txt", "jsonl")]
SCORES = ["results.json", "signatures.txt", *PREDICTIONS]
WRITTEN = [*CHECKPOINTS, *SCORES, "evaluations.jsonl", "metrics.jsonl", "config.json", "export"]
LIBRARIES = ["torch", "transformers", "peft", "datasets", "bitsandbytes"]


def is_run(folder: Path) -> bool:
    """Whether one of our scripts has trained or scored there."""
    for name, start in {"config.json": b'{\n "args"', "evaluations.jsonl": b'{"command"'}.items():
        with suppress(OSError), open(folder / name, "rb") as file:
            if file.read(len(start)) == start:
                return True
    return False


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    for line in path.read_text().splitlines():
        with suppress(ValueError):  # a kill may have torn it
            yield json.loads(line)


def json_line(row: dict[str, Any]) -> str:
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None)) + "\n"  # NaN becomes null


class Notes(TypedDict, total=False):
    """Fingerprints of what a run depends on and doesn't save. Each checkpoint has them."""

    run: str  # its name, by which it is known wherever its folder is
    source: str  # the code that trained it
    base: str  # the weights of --model
    tokenizer: str
    files: str  # of the training split
    hold_out: str | None  # the validation examples, if they were drawn from those files
    filler: str  # rmt_lm.py's book


class Weights(TypedDict):
    """Which weights the model has. Each score is logged with this."""

    weights: str  # their file, or "untrained"
    step: int
    weights_id: str | None  # by which their scores are found again


def describe_weights(path: Path | None, saved: Saved) -> Weights:
    return Weights(weights=str(path or "untrained"), step=saved.get("step", 0), weights_id=saved.get("id"))


class Run:
    """Finds the checkpoint that a command starts from, guards --out, and logs and saves when the loop says so.

    A script calls `check_data`, `restore` and `start`, in that order. Its loop then goes through `steps`.
    """

    # The command
    args: Args
    parser: Parser
    command: list[str]  # as it was typed, from the script's name on
    source_code: dict[str, str]  # by file name
    out: Path

    # The checkpoint that it starts from
    source: Path | None
    saved: Saved  # its content, until `start`
    resuming: bool  # false for that of --init_from
    is_same: bool  # it is of the run in --out, and not one that this run branches from
    resumed_from: str | None = None  # the last --resume, which a requeued job must not go back to
    extra: dict[str, Any]  # what rebuilds the model, beside the flags: config, tokenizer, template, table and longest
    notes: Notes
    weights: Weights

    # From `check_data`
    data: str | None = None  # a fingerprint of the training and validation examples
    scores_training_data = False

    # From `restore`
    model: Any
    tokenizer: Any
    to_save: set[str]  # the names of the weights that a checkpoint needs

    # From `start`
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    also: dict[str, Tensor]  # the loop's own state, under the keywords that it gave
    board: Any = None  # TensorBoard's writer
    is_finished = False  # there was no update left to make

    # How far the loop has come
    step = 0
    ahead = 0  # steps of the schedule that it has leapt over, so that the run ends that much sooner
    skips = 0  # updates in a row with a non-finite gradient
    best = -math.inf  # of the validation scores
    stale = 0  # validations in a row without a gain
    clock = 0.0  # when the log had its last row
    tokens = 0.0  # since then

    def __init__(self, args: Args, parser: Parser, argv: Sequence[Any] | None) -> None:
        self.args = args
        self.parser = parser
        self.command = [parser.script.name, *options.command(argv)]
        self.source_code = common.source_of(parser.script)
        self.out = Path(args.out)

        common.wait_to_see(self.out, lambda: options.find_checkpoint(args))
        self.source, self.resuming = options.find_checkpoint(args)
        self.saved = common.read_checkpoint(self.source) if self.source else {}
        self.extra = self.saved.get("extra", {})
        self.notes = self.saved.get("notes", {}).copy()
        self.weights = describe_weights(self.source, self.saved)
        if self.resuming:
            self.resumed_from = self.saved.get("resumed_from")
        if self.saved:
            self.check_checkpoint()
        if not trains(args):
            say("weights: {weights}, step {step}".format(**self.weights))

        # A run is known by a name in its checkpoints, wherever its folder is. A branch gets its own.
        self.is_same = bool(self.source and self.resuming and self.source.parent.resolve() == self.out.resolve())
        self.notes.setdefault("run", common.digest(str(self.out.resolve())))
        if trains(args) and not self.is_same:
            self.notes["run"] = common.gather([uuid.uuid4().hex])[0]
        with common.together(), blame(f"can't write to --out {self.out}"):
            if common.rank() == 0 and (trains(args) or args.eval_only):
                self.claim_folder()
        self.out = common.gather([self.out])[0]

    def check_checkpoint(self) -> None:
        args = self.args
        saved = self.saved
        self.parser.warn_of_unknown_flags(saved, self.source)
        goes_on = self.resuming and trains(args)
        if goes_on and "optimizer" not in saved:
            raise UserError(f"{self.source} holds weights only: --resume a snapshot, or use it as --init_from")
        locked = self.parser.named("model", "training" if goes_on else "") if self.resuming else options.BASE
        changes = []
        for name in [name for name in locked if name in self.parser.kinds]:
            before = saved["args"].get(name, self.parser.get_default(name))
            has_moved = name in PLACES and common.is_gone(before)
            if before != vars(args)[name] and not has_moved:
                changes.append(f"--{name} {before} (now {vars(args)[name]})")
        if changes:
            advice = "restore that, or train anew with --restart or another --out"
            raise UserError(f"{self.source} was trained with {', '.join(changes)}: {advice}")

        if self.parser.is_edited(saved) and self.resuming and not args.resume:
            problem = f"the source was edited after it trained {self.source}"
            advice = f"run the copy in {args.out}, or pass --resume {self.source} to use those weights with this code"
            if goes_on or args.export:
                raise UserError(f"{problem}: {'pass --restart to train anew, ' * goes_on}{advice}")
            warn(f"{problem}: if the method has changed, run the copy in {args.out}")

    def claim_folder(self) -> None:
        """In a run's folder the names that a run writes are its own. Elsewhere they may be someone's."""
        training = trains(self.args)
        if training and (self.out / EXPORT_FLAGS).exists():
            raise UserError(f"{self.out} is an export: choose another --out, and start from it with --init_from")
        if not (self.is_same or is_run(self.out)):
            for file in self.files([*WRITTEN, *self.source_code] if training else [*SCORES, "evaluations.jsonl"]):
                raise UserError(f"this run would replace {file}, which it didn't write: move it, or change --out")
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        except OSError:
            if training:
                raise
            say(f"{self.out} can't be written to, so the scores are only shown")
            self.out = Path(CLEANUP.enter_context(tempfile.TemporaryDirectory()))
        if training:
            lock(self.out / ".lock", f"another run is using {self.out}: stop it, or choose another --out")

    def files(self, patterns: Iterable[str]) -> list[Path]:
        return [file for pattern in patterns for file in sorted(self.out.glob(pattern))]

    def check_data(self, about: dict[str, Any]) -> None:
        """`about` has fingerprints: "examples" of training and validation, "hold_out" if one was drawn, and "files"."""
        self.data = about.get("examples")
        trained_on = self.saved.get("data")
        if self.resuming and trains(self.args) and self.data != trained_on:
            was = self.saved["args"]
            is_elsewhere = was["data"] != self.args.data and not common.is_gone(was["data"])
            has_changed = self.notes.get("files") not in (None, about["files"]["train"])
            if not self.saved.get("examples_may_differ") or is_elsewhere or has_changed:
                advice = "restore it, pass --restart, or change --out"
                raise UserError(f"--data or --val_data is not what {self.out} was trained on: {advice}")
        is_new_hold_out = about.get("hold_out") not in (None, self.notes.get("hold_out"))
        if self.resuming and self.data != trained_on and is_new_hold_out:
            problem = "the data, or how it is read, has changed, so its hold-out may have been trained on"
            raise UserError(f"{problem}: name the data to score with --val_data")
        if trains(self.args):
            self.notes["hold_out"] = about.get("hold_out")
            self.notes["files"] = about["files"]["train"]
        elif self.resuming and "val" in about["files"]:
            self.scores_training_data = about["files"]["val"] == self.notes.get("files")

    def restore(self, model: Any, tokenizer: Any) -> None:
        if self.saved:
            common.restore(model, tokenizer, self.saved, allow_new=not self.resuming)
        self.notes |= cast(Notes, common.describe_base(self.args, tokenizer))
        self.model = model
        self.tokenizer = tokenizer
        # A checkpoint has all that trains, and all else that loading the base model wouldn't bring back.
        weights = common.named_weights(model)
        ours = {name for name, w in weights.items() if w.requires_grad or w.numel() and w not in model.stock}
        self.to_save = ours | self.saved.get("model", {}).keys()

    def start(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, **also: Tensor) -> None:
        """Take up where the checkpoint left off. `also` are the loop's own tensors, which resuming fills in place."""
        args = self.args
        self.optimizer = optimizer
        self.scaler = scaler
        self.also = also
        if self.resuming:
            self.resume()
        self.is_finished = self.is_at_end or self.out_of_patience
        common.gather([None])  # all ranks have read what is about to move
        with common.together(), blame(f"can't write to {self.out} (check the free space; earlier saves are intact)"):
            if common.rank() == 0:
                self.prepare_folder()
        if not common.gather([(self.out / "best.pt").exists()])[0]:
            self.best = -math.inf
            self.stale = 0
        if self.source and self.resuming and self.source.resolve() != (self.out / "last.pt").resolve():
            self.resumed_from = os.path.abspath(self.source)  # so that the same command doesn't go back again
            self.save()
        self.saved = {}
        with common.together(), blame("--tensorboard needs `pip install tensorboard`"):
            if args.tensorboard and common.rank() == 0:
                writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
                self.board = CLEANUP.enter_context(writer(str(self.out / "tensorboard"), purge_step=self.step + 1))
        trained = sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)
        if self.is_finished:
            say(f"the run ended at step {self.step}, so nothing is trained: raise --steps, or pass --restart")
        else:
            say(f"training {trained:,} parameters for {args.steps:,} updates in {args.dtype}")

    def resume(self) -> None:
        args = self.args
        saved = self.saved
        if saved["global_batch"] != common.global_batch(args):
            was = f"--batch_size x --grad_accum x ranks was {saved['global_batch']} and is now {common.global_batch(args)}"
            raise UserError(f"{was}: restore the product, or choose another --out")
        if saved["step"] > args.steps:
            raise UserError(f"{args.out} is at step {saved['step']}, past --steps {args.steps}: raise --steps")
        # Loading its state would overwrite an optimizer's changed settings without a word.
        pairs = itertools.zip_longest(saved["optimizer"]["param_groups"], self.optimizer.state_dict()["param_groups"])
        is_same = all(old and new and all(new.get(k) == old[k] for k in old if k != "lr") for old, new in pairs)
        if not is_same or saved.get("optimizer_class") not in (None, type(self.optimizer).__name__):
            advice = "restore it, or start from these weights with --init_from and another --out"
            raise UserError(f"the optimizer is not the one that {args.out} was trained with: {advice}")

        self.optimizer.load_state_dict(saved["optimizer"])
        for name, tensor in saved["also"].items():
            self.also[name].copy_(tensor)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.step = saved["step"]
        self.ahead = saved["ahead"]
        say(f"resuming after step {self.step}, from {self.source}")
        if saved["data"] == self.data:
            self.best = saved["best"]
            self.stale = saved["stale"]
        else:
            warn(f"the examples are not those that version {saved['version']} had, so the best weights are chosen anew")

    def prepare_folder(self) -> None:
        """Make it the folder of a run at this step. What that would replace is first set aside."""
        last_kept = self.step if self.is_same else -1
        moved = []
        for file in self.files(CHECKPOINTS):
            step = math.inf
            with suppress(UserError):
                step = common.read_checkpoint(file)["step"]
            if step > last_kept or file.name == "best.pt" and self.best == -math.inf and not self.is_finished:
                moved.append(file)
        moved += self.files([*SCORES, "export"]) if moved else []  # and what was made from them
        rows = list(read_log(self.out / "metrics.jsonl"))
        kept = [row for row in rows if row["step"] <= last_kept]
        copies = self.files(self.source_code)
        is_edited = any(file.read_text(encoding="utf-8") != self.source_code[file.name] for file in copies)
        is_anothers = not self.is_same and (self.out / "config.json").exists()
        if moved or kept != rows or is_anothers or is_edited and not self.is_finished:
            self.set_aside(moved, copied=copies + self.files(["metrics.jsonl", "config.json"]))

        versions = {found.name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)}
        began = self.command
        with suppress(OSError, ValueError, KeyError):  # a later command may be no more than --out
            began = json.loads((self.out / "config.json").read_text())["command"] if self.is_same else began
        config = json.dumps(dict(args=vars(self.args), command=began, versions=versions), indent=1)
        texts = {"config.json": config, "metrics.jsonl": "".join(map(json_line, kept))} | self.source_code
        for name, text in texts.items():
            if name == "metrics.jsonl" or not (self.is_finished and (self.out / name).exists()):
                with common.atomic(self.out / name) as written:
                    written.write(text.encode())
        if not self.is_finished:
            self.notes["source"] = common.digest(self.source_code)

    def set_aside(self, moved: list[Path], copied: Sequence[Path] = ()) -> None:
        numbered = (self.out / f"earlier/{n}" for n in itertools.count(1))
        earlier = next(path for path in numbered if not path.exists())
        earlier.mkdir(parents=True)
        for file in copied:
            shutil.copy(file, earlier)
        for file in moved:
            file.rename(earlier / file.name)
        say(f"what this command would replace is set aside in {earlier}")

    def steps(self) -> Iterator[int]:
        """The updates still to make. Meanwhile SIGTERM and Ctrl-C only ask for a stop: see `common.interrupted`."""
        with common.noting_signals():
            self.restart_clock()
            for step in common.progress(range(self.step + 1, self.args.steps + 1), "training"):
                if self.is_at_end or self.is_finished:
                    return
                self.step = step
                yield step

    @property
    def is_at_end(self) -> bool:
        return self.step + self.ahead >= self.args.steps

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.args.patience <= self.stale

    def due(self, every: int) -> bool:
        return self.is_at_end or every > 0 and self.step % every == 0

    def count(self, tokens: float, finite: bool) -> None:
        self.tokens += tokens
        self.skips = 0 if finite else self.skips + 1

    def diverged(self) -> UserError:
        advice = "Lower --lr or try --dtype fp32; the last checkpoint is kept"
        return UserError(f"the gradient or the validation loss is non-finite at step {self.step}. {advice}")

    def is_best(self, score: float) -> bool:
        """Whether a validation's score is the highest yet. Otherwise it counts against --patience."""
        self.stale = 0 if score > self.best else self.stale + 1
        self.best = max(self.best, float(score))
        return self.stale == 0

    def restart_clock(self) -> None:
        self.clock = time.perf_counter()
        self.tokens = 0.0

    def log(self, **row: Any) -> None:
        """To the console, to metrics.jsonl and, if asked, to TensorBoard."""
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
        say(" | ".join([f"step {self.step}", *(f"{name} {value:.5g}" for name, value in numbers.items())]))
        self.append("metrics.jsonl", dict(step=self.step) | row)
        if self.board:
            for name, value in numbers.items():
                self.board.add_scalar(name, value, self.step)
        self.restart_clock()

    def log_training(self, loss: Tensor, lr: float, grad_norm: Tensor, **more: Any) -> None:
        row = dict(loss=common.total(loss), lr=lr, grad_norm=grad_norm.item())
        row["tokens_per_s"] = round(self.tokens / (time.perf_counter() - self.clock), 1)
        if loss.is_cuda:
            row["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 2**30
        if not math.isfinite(row["loss"]) and not self.skips:
            warn("the loss is non-finite though its gradient is finite: a term of it trains nothing")
        self.log(**row, **more)

    def append(self, name: str, row: dict[str, Any]) -> None:
        with (
            common.together(),
            blame(f"can't write to {self.out / name} (check the free space; earlier saves are intact)"),
        ):
            if common.rank() == 0:
                with open(self.out / name, "a") as file:
                    file.write(json_line(row))

    def header(self) -> Saved:
        return dict(
            format=common.FORMAT,
            version=common.VERSION,
            script=self.parser.prog,
            step=self.step,
            id=uuid.uuid4().hex,
            args=vars(self.args),
            extra=self.extra,
            notes=dict(source=common.digest(self.source_code)) | self.notes,
        )

    def checkpoint(self) -> Saved:
        weights = {
            name: weight.detach() for name, weight in common.named_weights(self.model).items() if name in self.to_save
        }
        return self.header() | dict(model=weights | common.named_buffers(self.model), data=self.data)

    def save_best(self) -> None:
        common.write(self.out / "best.pt", self.checkpoint())

    def save(self) -> None:
        """The weights, and all that resuming needs."""
        state = self.checkpoint() | dict(
            optimizer=self.optimizer.state_dict(),
            optimizer_class=type(self.optimizer).__name__,
            scaler=self.scaler.state_dict(),
            also=self.also,
            ahead=self.ahead,
            best=self.best,
            stale=self.stale,
            global_batch=common.global_batch(self.args),
            resumed_from=self.resumed_from,
        )
        if self.args.keep:
            common.write(self.out / f"step_{self.step:08}.pt", state)
        common.write(self.out / "last.pt", state)
        if self.args.keep and common.rank() == 0:
            for old in self.files([SNAPSHOTS])[: -self.args.keep]:
                old.unlink()

    def restore_best(self) -> None:
        if self.out_of_patience:
            say(f"stopped early: no gain in {self.stale} validations")
        self.optimizer.state.clear()  # evaluation may use the room
        common.wait_to_see(self.out, lambda: common.best_file(self.out) and common.read_checkpoint(self.out).get("id"))
        saved = common.read_checkpoint(self.out)
        common.restore(self.model, self.tokenizer, saved)
        self.weights = describe_weights(common.best_file(self.out), saved)
        say("weights: {weights}, step {step}".format(**self.weights))

    def report(self, results: dict[str, float]) -> dict[str, float]:
        """results.json is the latest evaluation, and evaluations.jsonl has them all."""
        if self.scores_training_data:
            say("this is the data that the run was trained on, so its scores are named train")
            results = {re.sub("^val_", "train_", name): value for name, value in results.items()}
        data = {name: vars(self.args).get(name) for name in ("data", "val_data", "datasets")}
        about = dict(command=self.command, end_of_training=trains(self.args)) | self.weights | data
        self.append("evaluations.jsonl", about | dict(results=results))
        common.write(self.out / "results.json", json_line(results))
        say(f"{self.out / 'results.json'}: " + ", ".join(f"{name} {value:.5g}" for name, value in results.items()))
        return results


def lock(path: Path, refusal: str) -> None:
    """Until the command ends."""
    try:
        CLEANUP.enter_context(filelock.FileLock(path, timeout=0))
    except filelock.Timeout:
        raise UserError(refusal) from None


# ---- Exports


@contextmanager
def exporting(run: Run) -> Iterator[Path]:
    """A new folder to fill, which then becomes --export or, without that flag, the run's own export/."""
    target = Path(run.args.export or run.out / "export").resolve()
    partial = target.with_name(f".{target.name}.partial")
    with blame(f"can't write {target} (check the free space; the checkpoints are intact)"):
        target.parent.mkdir(parents=True, exist_ok=True)
        lock(partial.with_suffix(".lock"), f"another command is exporting to {target}: name a new folder")
        ours = []
        with suppress(OSError, ValueError, KeyError):
            earlier = json.loads((target / EXPORT_FLAGS).read_text(encoding="utf-8"))
            if earlier["run"] == run.notes["run"]:  # and what scoring or importing from there has added
                ours = [*earlier["files"], *SCORES, "evaluations.jsonl", "cache", "__pycache__"]
        others = [target] if target.is_file() else [file for file in target.glob("*") if file.name not in ours]
        if others and run.args.export:
            raise UserError(f"--export would replace {others[0]}, which this run didn't write: name a new folder")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        CLEANUP.callback(shutil.rmtree, partial, ignore_errors=True)
        yield partial
        for file in partial.iterdir():
            file.chmod(partial.stat().st_mode & 0o666)  # safetensors writes for the owner alone
        old = Path(CLEANUP.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=target.parent)))
        if others:
            run.set_aside([target])
        elif target.exists():
            target.rename(old / "export")  # so that a kill never leaves half of either
        partial.rename(target)
    say(f"exported to {target}")


def literal(text: Any) -> str:
    """Users' text as Python would write it, which can end neither a line nor a piece of code in a card."""
    return repr(text).replace("`", r"\x60")


def public_name(place: str) -> str:
    """A Hub id as it is, and a local path without its folders."""
    return Path(place).name if os.path.isabs(place) else place


def write_card(run: Run, folder: Path, title: str, inputs: str, code: str, **hub: Any) -> None:
    """The Hub's metadata, the scores of these very weights, the input format and how to load them."""
    from huggingface_hub import ModelCardData

    args = run.args
    step = run.weights["step"]
    logs = Path(run.weights["weights"]).parent
    scores = {}
    for row in read_log(logs / "metrics.jsonl"):
        if row["step"] == step and "val_loss" in row:
            scores = row | dict(val_bleu=None)  # that one was greedy, and of a sample
    for row in read_log(logs / "evaluations.jsonl"):
        if row.get("end_of_training") and (row["step"], row.get("weights_id")) == (step, run.weights["weights_id"]):
            scores = row["results"]
    table = [f"| `{name}` | {value:.4g} |" for name, value in scores.items() if isinstance(value, float)]
    if table and args.export and args.dtype != "fp32":
        table.append(f"\nThese are from before the weights were rounded to {args.dtype}.")
    base = public_name(args.model or "none, a random start")
    data = public_name(args.data or "") or ", ".join(vars(args).get("datasets") or ["the script's demo"])
    is_on_hub = args.model and not os.path.isabs(args.model)
    card = ModelCardData(base_model=args.model if is_on_hub else None, tags=["nano-methods"], **hub)
    sections = [
        f"---\n{card.to_yaml()}\n---",
        f"# {title}",
        f"Trained by `{run.parser.script.name}` of nano-methods for {step:,} updates.",
        f"Base model: `{literal(base)[1:-1]}`. Data: `{literal(data)[1:-1]}`.",
        "## Scores",
        "\n".join(["| Score | Value |", "|---|---|", *table]) if table else "These weights were not evaluated.",
        "## Input",
        inputs,
        "## Loading",
        f"In this folder:\n\n```python\n{code.strip()}\n```\n",
    ]
    (folder / "README.md").write_text("\n\n".join(sections), encoding="utf-8")


def write_run_json(run: Run, folder: Path, tensors: dict[str, Tensor], flags: dict, **more: Any) -> None:
    """What lets our scripts open an export. `tensors` are what its stock files lack. `flags` replace the run's.

    "./" stands for the export. What --export writes names no path of this machine.
    """
    header = run.header()
    args = {name: value for name, value in header["args"].items() if run.parser.kinds.get(name) != "once"}
    if run.args.export:
        for name in PLACES:
            if os.path.isabs(args.get(name) or ""):
                args[name] = f"./{Path(args[name]).name}"
        for name, text in run.source_code.items():
            (folder / name).write_text(text, encoding="utf-8")
    if "model" in flags:  # the base is now the export itself
        header["extra"] = {name: value for name, value in run.extra.items() if name not in ("config", "tokenizer")}
        header["notes"] = {name: value for name, value in header["notes"].items() if name not in ("base", "tokenizer")}
        header["stock_prefix"] = "lm."
    if tensors:
        copies = {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}
        safetensors.torch.save_file(copies, folder / EXPORT_TENSORS)
    files = sorted({EXPORT_FLAGS, *(file.name for file in folder.iterdir())})
    header["args"] = args | dict(init_from=None) | flags
    header |= dict(step=run.weights["step"], run=run.notes["run"], files=files)
    (folder / EXPORT_FLAGS).write_text(json.dumps(header | more, indent=1), encoding="utf-8")
