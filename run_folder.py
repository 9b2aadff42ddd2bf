"""What a command writes: a run's folder, with its log, saves and progress, and an export's folder and model card."""

from __future__ import annotations

import functools
import hashlib
import importlib
import itertools
import json
import math
import os
import re
import shlex
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict, cast

import filelock
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

import common
import options
from common import CLEANUP, EXPORT_FLAGS, EXPORT_TENSORS, PLACES, Args, Saved, State, UserError, blame, say, warn
from options import Parser, trains

# ---- The run: its folder, its log and how far it has come

MAX_SKIPS = 25  # non-finite steps in a row; a fresh fp16 scaler may need 16 to find its scale
LOG = "metrics.jsonl"
SNAPSHOTS = "step_" + "[0-9]" * 8 + ".pt"
EARLIER_BESTS = "best_" + "[0-9]" * 8 + ".pt"  # what best.pt was, each time that the run had ended
CHECKPOINTS = ["best.pt", "last.pt", SNAPSHOTS, EARLIER_BESTS]
PREDICTIONS = [f"{split}_predictions.{kind}" for split in ("train", "val", "test") for kind in ("txt", "jsonl")]
SCORES = ["results.json", "signatures.txt", *PREDICTIONS]
WRITTEN = [*CHECKPOINTS, *SCORES, "evaluations.jsonl", LOG, "config.json", "export", common.STATE_FILE]
DATA_PLACES = ["data", "val_data", "filler"]
BASELINES = dict(_untrained="base model", _no_memory="memory reset")  # see `results_table`
LIBRARIES = ["torch", "transformers", "peft", "datasets", "bitsandbytes"]


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError, KeyError):  # a kill may have torn it
            row = json.loads(line)
            yield row | dict(step=int(row["step"]))


def fingerprint(path: Path) -> str:
    """Of a file, or of all that a folder holds."""
    if path.is_dir():
        return common.digest([(part.name, fingerprint(part)) for part in sorted(path.iterdir())])
    if not path.is_file():
        return ""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def export_around(path: str | Path) -> Path | None:
    """The export that a path is, or lies in."""
    path = Path(path).resolve()
    for folder in [path, *path.parents]:
        with suppress(OSError, ValueError, TypeError, KeyError):  # a user's file may have that name
            if json.loads((folder / EXPORT_FLAGS).read_bytes())["format"]:
                return folder
    return None


def paths_in(value: Any) -> list[Path]:
    """The local paths in a flag's value. The parser has made them absolute."""
    values = value if isinstance(value, list) else [value]
    return [Path(one) for one in values if isinstance(one, str) and os.path.isabs(one)]


def json_line(row: dict[str, Any]) -> str:
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None)) + "\n"  # NaN becomes null


class Inputs(TypedDict):
    """Numbers that stand for inputs of the training data: see `readers.divide`."""

    keys: list[int]
    is_whole: bool  # false if they are only a sample


class Notes(TypedDict, total=False):
    """Fingerprints of what a run depends on and doesn't save. Each checkpoint has them."""

    source: str  # the code that trained it
    base: str  # the weights of --model
    tokenizer: str
    settings: dict[str, Any]  # of its config.json
    start: str  # the weights of --init_from
    files: str  # of the training split
    hold_out: str | None  # the validation examples, if they were drawn from those files
    filler: str  # a second text that the examples are made from
    inputs: Inputs  # that it has trained on, and the runs that it started from too
    ranks: int  # that it began on


class Weights(TypedDict):
    """Which weights the model has. Each score is logged with this."""

    weights: str  # their file, or "untrained"
    step: int
    weights_id: str | None  # by which their scores are found again


def with_earlier(inputs: Inputs, earlier: Inputs | None) -> Inputs:
    """A long chain of runs keeps only so many."""
    if not earlier:
        return inputs
    keys = list(dict.fromkeys(inputs["keys"] + earlier["keys"]))
    is_whole = inputs["is_whole"] and earlier["is_whole"] and len(keys) <= 2**15
    return Inputs(keys=keys[: 2**15], is_whole=is_whole)


def copy_whole(source: Path, target: Path) -> None:
    with open(source, "rb") as original, common.atomic(target) as copy:
        shutil.copyfileobj(original, copy)


def can_write_to(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return True
    return False


def describe_weights(path: Path | None, saved: Saved) -> Weights:
    return Weights(weights=str(path or "untrained"), step=saved.get("step", 0), weights_id=saved.get("id"))


class Run:
    """Finds the checkpoint that a command starts from, guards --out, and logs and saves when the loop says so.

    A script calls `check_data`, `restore` and `start`, in that order. Its loop then goes through `steps`, and
    `end` comes last. `restore` loads a checkpoint's weights, and `resume` loads the rest of what `save` wrote.
    """

    # The command
    args: Args
    parser: Parser
    command: list[str]  # as it was typed, from the script's name on
    typed: dict[str, Any]  # the flags in it
    source_code: dict[str, str]  # by file name
    code: str  # its fingerprint
    out: Path
    state: State  # of that folder. Only rank 0 keeps it up to date

    # The checkpoint that it starts from
    loaded_from: Path | None
    saved: Saved  # its content, until `start`
    resuming: bool  # false for that of --init_from
    is_same = False  # it is one that the run in --out saved, and not one that this run branches from
    resumed_from: str | None = None  # the last --resume, which a requeued job must not go back to
    extra: dict[str, Any]  # what rebuilds the model beside the flags, such as a "config". No export gets its "rows"
    notes: Notes
    weights: Weights

    # From `check_data`
    data: str | None = None  # a fingerprint of the training and validation examples
    sizes: dict[str, str]  # of the splits that are evaluated, in words
    rows: dict[str, str]  # and their fingerprints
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
    has_started = False
    is_finished = False  # there was no step left to make

    # How far the loop has come
    step = 0
    ahead = 0  # steps of the schedule that it has leapt over, so that the run ends that much sooner
    skips = 0  # steps in a row with a non-finite gradient
    is_interrupted = False  # by SIGTERM or Ctrl-C
    best = -math.inf  # of the validation scores
    stale = 0  # validations in a row without a gain
    clock = 0.0  # when the log had its last row
    tokens: Any = 0.0  # that all ranks have read since then

    def __init__(self, args: Args, parser: Parser, argv: Sequence[Any] | None) -> None:
        self.args = args
        self.parser = parser
        self.command = [parser.script.name, *parser.words(argv)]
        self.typed = parser.typed(argv)
        self.source_code = options.source_of(parser.script)
        self.code = options.code_digest(parser.script)
        self.out = Path(args.out)
        self.sizes = {}
        self.rows = {}

        # The parser has found and read it too, but only for its flags.
        common.wait_to_see(self.out, lambda: options.find_checkpoint(args))
        self.loaded_from, self.resuming = options.find_checkpoint(args)
        self.saved = common.read_checkpoint(self.loaded_from) if self.loaded_from else {}
        if self.loaded_from and self.resuming:
            self.is_same = self.loaded_from.resolve() in [file.resolve() for file in self.files(CHECKPOINTS)]
        self.extra = self.saved.get("extra", {})
        self.notes = self.saved.get("notes", {}).copy()
        self.weights = describe_weights(self.loaded_from, self.saved)
        if self.resuming:
            self.resumed_from = self.saved.get("resumed_from")
        else:
            self.notes["ranks"] = common.world()
        if self.saved:
            self.check_flags()
            self.check_code()
            self.check_start()
        if not trains(args):
            say("weights: {weights}, step {step}".format(**self.weights))

        with common.together(), blame(f"can't write to --out {self.out}"):
            if common.rank() == 0:
                self.check_places()
                self.state = common.read_state(self.out)
                if trains(args):
                    self.claim_for_training()
                elif args.eval_only:
                    self.claim_for_scores()
        self.out = common.gather([self.out])[0]
        args.out = str(self.out)  # a temporary folder, if --out can't take the scores

    # ---- Before anything is written

    @property
    def how_to_start_anew(self) -> str:
        if self.typed.get("restart") and self.resuming:  # so it was taken for a requeued job's
            return "train from the start with another --out"
        return "train from the start: give all of the run's flags, with --restart or another --out"

    def check_flags(self) -> None:
        self.parser.warn_of_unknown_flags(self.saved, self.loaded_from)
        locked = [name for name in options.BASE if name in self.parser.kinds]
        if self.resuming:
            locked = self.parser.named("model")
        if self.resuming and not trains(self.args) and "init_from" in self.typed:  # --out's weights come first
            locked.append("init_from")
        if self.resuming and trains(self.args):
            locked += self.parser.named("training")
            if "optimizer" not in self.saved:
                raise UserError(f"{self.loaded_from} holds weights only: --resume a snapshot, or use it as --init_from")
        changes = []
        for name in locked:
            before = self.saved["args"].get(name, self.parser.get_default(name))
            now = vars(self.args)[name]
            has_moved = name in PLACES and common.is_gone(before)
            if before != now and not has_moved:
                changes.append(f"--{name} {before} (now {now})")
        if changes:
            advice = f"restore that, or {self.how_to_start_anew}" if self.resuming else "restore that"
            raise UserError(f"{self.loaded_from} was trained with {', '.join(changes)}: {advice}")

    def check_code(self) -> None:
        """Edited code takes up a run's weights only if they are named."""
        if not self.resuming or self.args.resume or not self.parser.is_edited(self.saved):
            return
        problem = f"the source was edited after it trained {self.loaded_from}"
        advice = f"run the copy in {self.out}, or pass --resume {self.loaded_from} to use those weights with this code"
        if trains(self.args):
            raise UserError(f"{problem}: {advice}, or {self.how_to_start_anew}")
        if self.args.export:
            raise UserError(f"{problem}: {advice}")
        warn(f"{problem}: if the method has changed, run the copy in {self.out}")

    def check_start(self) -> None:
        """A command that names --init_from must find the weights there that its run began with."""
        path = common.best_file(self.typed.get("init_from") or "")
        if not (self.typed.get("init_from") and path and trains(self.args)):
            return
        found = common.describe_checkpoint(common.read_checkpoint(path), path)
        if not self.resuming:
            self.notes["start"] = found
        elif self.notes.get("start", found) != found:
            raise self.input_changed("init_from")

    def input_changed(self, flag: str) -> common.InputChanged:
        problem = f"--{flag} has other weights than it had when the run in {self.out} began"
        return common.InputChanged(
            f"{problem}: add --restart to train from the start, or leave --{flag} out to continue that run"
        )

    def check_places(self) -> None:
        """No command writes into an export, or sets aside what it starts from."""
        args = self.args
        caches = vars(args).get("token_cache"), vars(args).get("hub_cache")
        for folder in filter(None, [args.export and Path(args.export).resolve().parent, *caches]):
            if export := export_around(folder):
                raise UserError(f"{export} is an export, and nothing is written into one: name a folder outside it")
        if args.export:
            is_exported(self)  # it refuses a folder that is taken, before the model loads
        if not trains(args):
            return
        if export := export_around(self.out):
            raise UserError(f"{export} is an export: choose another --out, and start from it with --init_from")
        for name in self.parser.named("model", "training", "free"):
            for path in paths_in(self.typed.get(name)):
                is_data_folder = name in DATA_PLACES and path.resolve() == self.out.resolve()
                if self.replaces(path) and not is_data_folder:
                    raise UserError(f"this run would replace {path}, which it starts from: choose another --out")

    def replaces(self, path: Path) -> bool:
        """Whether a path is --out, or lies in something there that a run writes."""
        if not path.resolve().is_relative_to(self.out.resolve()):
            return False
        parts = path.resolve().relative_to(self.out.resolve()).parts
        return not parts or any(map(Path(parts[0]).match, WRITTEN))

    def claim_for_training(self) -> None:
        """In a run's folder the names that a run writes are its own. Elsewhere they may be someone's."""
        phase = self.state.get("phase")
        is_new = phase in (None, "scored") and not self.is_same
        if is_new:
            ours = [*SCORES, "evaluations.jsonl", common.STATE_FILE] if phase else []
            self.refuse_to_replace(name for name in [*WRITTEN, *self.source_code] if name not in ours)
        self.out.mkdir(parents=True, exist_ok=True)
        lock(self.out / ".lock", f"another run is using {self.out}: stop it, or choose another --out")
        self.finish_moving()
        if is_new:  # now, since a job may be killed while it reads its data
            CLEANUP.push(functools.partial(self.undo_claim, self.state))
            self.record(self.first_state())

    def undo_claim(self, before: State, kind: type[BaseException] | None, *_: Any) -> None:
        """A command that is refused has begun no run."""
        if kind is UserError and not self.has_started:
            (self.out / common.STATE_FILE).unlink(missing_ok=True)
            if before:
                self.record(before)

    def claim_for_scores(self) -> None:
        """That makes no run's folder of it."""
        if export_around(self.out):
            say(f"{self.out} is an export, and stays as it is: the scores are only shown")
            self.out = Path(CLEANUP.enter_context(tempfile.TemporaryDirectory()))
        elif not can_write_to(self.out):
            say(f"{self.out} can't be written to, so the scores are only shown")
            self.out = Path(CLEANUP.enter_context(tempfile.TemporaryDirectory()))
        elif not self.state:
            self.refuse_to_replace([*SCORES, "evaluations.jsonl"])
        if not (self.out / common.STATE_FILE).exists():
            self.record(self.state or State(phase="scored"))

    def refuse_to_replace(self, patterns: Iterable[str]) -> None:
        if files := self.files(patterns):
            raise UserError(f"this run would replace {files[0]}, which it didn't write: move it, or change --out")

    def files(self, patterns: Iterable[str]) -> list[Path]:
        return [file for pattern in patterns for file in sorted(self.out.glob(pattern))]

    def first_state(self) -> State:
        is_demo = options.is_demo(self.args)
        return State(phase="training", command=self.command, is_demo=is_demo, source=self.code, wrote={})

    def record(self, state: State) -> None:
        """On rank 0."""
        self.state = state
        with common.atomic(self.out / common.STATE_FILE) as file:
            file.write(json.dumps(state, indent=1).encode())

    def is_untouched(self, path: Path) -> bool:
        return self.state.get("wrote", {}).get(path.name) == fingerprint(path)

    def note_as_written(self, paths: Iterable[Path]) -> None:
        wrote = self.state.get("wrote", {}) | {path.name: fingerprint(path) for path in paths}
        self.record(self.state | State(wrote=wrote))

    def refuse_typed(self, name: str, reason: str) -> None:
        """For a flag that this command would otherwise ignore."""
        if name in self.typed:
            raise UserError(f"--{name} {reason}: leave it out")

    def referral(self, reason: str) -> UserError:
        """This command is one for the script's example."""
        same_folder = ["--out", self.args.out] if self.resuming and "out" not in self.typed else []
        return self.parser.referral(reason, [*self.command[1:], *same_folder])

    def check_data(self, about: dict[str, Any]) -> None:
        """`about` is what a script's `load_data` says of the data. These keys count here:

        files        a fingerprint of each split's files
        examples     one of the training and validation examples
        inputs       see `Inputs`
        hold_out     a fingerprint of the validation examples, if they were drawn from the training files
        held_keys    and then the numbers that stand for them
        sizes        of each split that is evaluated, in words
        """
        self.data = about.get("examples")
        self.sizes = about.get("sizes", {})
        for split, size in self.sizes.items():
            content = about["files"].get(split) or about.get("hold_out")
            self.rows[split] = common.digest(content, size, about.get("filler"))
        is_other_data = self.data != self.saved.get("data")
        if self.resuming and trains(self.args) and is_other_data:
            was = self.saved["args"]["data"]
            is_elsewhere = was != self.args.data and not common.is_gone(was)
            has_changed = self.notes.get("files") not in (None, about["files"]["train"])
            if is_elsewhere or has_changed or not self.saved.get("examples_may_differ"):
                advice = f"restore it, or {self.how_to_start_anew}"
                raise common.InputChanged(f"--data or --val_data is not what {self.out} was trained on: {advice}")
        if self.saved and about.get("hold_out") not in (None, self.notes.get("hold_out")):
            may_leak = is_other_data if self.resuming else self.has_met(about)
            if may_leak:
                problem = f"the data, or how it is read, is not quite that of {self.loaded_from}"
                advice = "name the data to evaluate with --val_data"
                raise UserError(f"{problem}, so the rows held out for validation may have been trained on: {advice}")

        if trains(self.args):
            self.notes["hold_out"] = about.get("hold_out")
            self.notes["files"] = about["files"]["train"]
            if "inputs" in about:
                self.notes["inputs"] = with_earlier(about["inputs"], self.notes.get("inputs"))
        elif self.resuming and "val" in about["files"]:
            self.scores_training_data = about["files"]["val"] == self.notes.get("files")

    def has_met(self, about: dict[str, Any]) -> bool:
        """Whether the weights of --init_from may have trained on this data's hold-out."""
        if "inputs" not in self.notes:  # all that is known of their data is its place and its files
            return self.saved["args"]["data"] == self.args.data or self.notes.get("files") == about["files"]["train"]
        trained = self.notes["inputs"]
        keys = about.get("held_keys", [])
        if not trained["is_whole"]:  # a sample may miss the hold-out, but it shows that the data is much the same
            keys = [*keys, *about.get("inputs", {}).get("keys", [])]
        return not set(trained["keys"]).isdisjoint(keys)

    # ---- Starting, or going on

    def restore(self, model: Any, tokenizer: Any) -> None:
        if self.saved:
            common.restore(model, tokenizer, self.saved, allow_new=not self.resuming)
        names_base = self.resuming and trains(self.args) and "model" in self.typed
        if names_base and common.base_differences(self.notes, self.args, tokenizer):
            raise self.input_changed("model")
        self.notes |= cast(Notes, common.describe_base(self.args, tokenizer))
        self.model = model
        self.tokenizer = tokenizer
        # A checkpoint has all that trains, and all else that loading the base model wouldn't bring back.
        weights = common.named_weights(model)
        trained = {name for name, weight in weights.items() if weight.requires_grad}
        added = {name for name, weight in weights.items() if weight.numel() and weight not in model.stock}
        self.to_save = trained | added | self.saved.get("model", {}).keys()

    def start(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, **also: Tensor) -> None:
        """Take up where the checkpoint left off. `also` are the loop's own tensors, which resuming fills in place."""
        args = self.args
        self.optimizer = optimizer
        self.scaler = scaler
        self.also = also
        if self.resuming:
            self.resume()
        self.is_finished = self.is_at_end or self.out_of_patience
        if not self.is_finished:
            self.notes["source"] = self.code
        with common.together(), blame("--tensorboard needs `pip install tensorboard`"):
            if args.tensorboard and common.rank() == 0:
                writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
                self.board = CLEANUP.enter_context(writer(str(self.out / "tensorboard"), purge_step=self.step + 1))

        self.has_started = True  # and all ranks have read what is about to move, since they were `together`
        with common.together(), blame(f"can't write to {self.out} (check the free space; earlier saves are intact)"):
            if common.rank() == 0:
                self.prepare_folder()
        has_best = common.gather([(self.out / "best.pt").exists()])[0]
        if not has_best:
            self.best = -math.inf
            self.stale = 0
        if self.loaded_from and self.resuming and self.loaded_from.resolve() != (self.out / "last.pt").resolve():
            self.resumed_from = os.path.abspath(self.loaded_from)  # see `options.has_gone_back`
            self.save()
        self.saved = {}

        if self.is_finished:
            ways = dict(steps=self.is_at_end, patience=0 < args.patience <= self.stale)
            flags = " and ".join(f"--{name}" for name, is_reached in ways.items() if is_reached) or "--patience"
            say(f"training finished at step {self.step}. To train more, raise {flags}, or {self.how_to_start_anew}")
        else:
            trained = sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)
            say(f"training {trained:,} parameters for {args.steps:,} steps in {args.dtype}")
            if not self.resuming:
                self.name_other_defaults()

    def name_other_defaults(self) -> None:
        """One flag, such as --paper, may change the defaults of others."""
        flags = []
        for name in self.parser.named("model", "training", "free"):
            value = vars(self.args)[name]
            if name not in self.typed and value != self.parser.get_default(name):
                flags += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
        if flags:
            say(f"defaults for this kind of run: {' '.join(flags)}")

    def resume(self) -> None:
        args = self.args
        saved = self.saved
        before = saved["global_batch"]
        now = common.global_batch(args)
        if before != now:
            problem = f"--batch_size x --grad_accum x ranks was {before} and is now {now}"
            raise UserError(f"{problem}: restore the product, or {self.how_to_start_anew}")
        if saved["step"] > args.steps:
            raise UserError(f"{args.out} is at step {saved['step']}, past --steps {args.steps}: raise --steps")
        if not self.has_same_optimizer():
            advice = "restore it, or start from these weights with --init_from and another --out"
            raise UserError(f"the optimizer is not the one that {args.out} was trained with: {advice}")

        self.optimizer.load_state_dict(saved["optimizer"])
        for name, tensor in saved["also"].items():
            self.also[name].copy_(tensor)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.step = saved["step"]
        self.ahead = saved["ahead"]
        say(f"resuming after step {self.step}, from {self.loaded_from}")
        if args.steps != saved["args"]["steps"] and not self.is_at_end:
            rate = common.learning_rate(args, self.step + self.ahead + 1)
            say(f"the schedule now ends at step {args.steps:,}, so the learning rate continues from {rate:.3g}")
        if saved["data"] == self.data:
            self.best = saved["best"]
            self.stale = saved["stale"]
        else:
            warn(f"the examples are not those that version {saved['version']} had, so the best weights are chosen anew")

    def has_same_optimizer(self) -> bool:
        """Loading its state would overwrite changed settings without a word. The rate is set anew at each step."""
        if self.saved.get("optimizer_class") not in (None, type(self.optimizer).__name__):
            return False
        before = self.saved["optimizer"]["param_groups"]
        now = self.optimizer.state_dict()["param_groups"]
        if len(before) != len(now):
            return False
        pairs = zip(before, now, strict=True)
        return all(new.get(name) == old[name] for old, new in pairs for name in old if name != "lr")

    def prepare_folder(self) -> None:
        """Makes --out the folder of a run at this step."""
        texts = self.texts_to_write()
        self.set_aside_replaced(texts)
        self.record_start()
        for name, text in texts.items():
            with common.atomic(self.out / name) as written:
                written.write(text.encode())
        self.note_as_written(self.out / name for name in texts if name != LOG)
        if self.loaded_from and self.resuming and not self.is_same:
            self.bring_along(self.loaded_from.with_name("best.pt"))

    def texts_to_write(self) -> dict[str, str]:
        """By file name: the log up to this step and, if the run trains, its source and its config."""
        rows = [row for row in read_log(self.out / LOG) if self.is_same and row["step"] <= self.step]
        texts = {LOG: "".join(map(json_line, rows))}
        if self.is_same and self.is_finished and (self.out / "config.json").exists():
            return texts
        return texts | self.source_code | {"config.json": self.describe()}

    def set_aside_replaced(self, texts: dict[str, str]) -> None:
        """Whatever those `texts` or this run's saves would replace goes to earlier/ first."""
        is_same_code = self.is_same and self.state.get("source") == self.code
        would_be_lost = []
        for file in self.files(texts):
            is_rolling = is_same_code and self.is_untouched(file)
            copies = [copy.read_bytes() for copy in self.out.glob(f"earlier/[0-9]*/{file.name}")]
            if not is_rolling and file.read_bytes() not in [texts[file.name].encode(), *copies]:
                would_be_lost.append(file)
        moved = [file for file in self.files(CHECKPOINTS) if not self.goes_on_with(file)]
        if moved or not self.state:  # they were made from those, or by someone else
            moved += self.files([*SCORES, "export"])
        if moved or would_be_lost:
            self.set_aside(moved, copied=self.files([*self.source_code, "config.json", LOG, common.STATE_FILE]))

    def record_start(self) -> None:
        """A run that had ended keeps a copy of its best weights when it trains further."""
        state = self.state if self.is_own_run else self.first_state()
        if not self.is_finished:
            best = self.out / "best.pt"
            if state["phase"] == "ended" and best.exists():
                copy_whole(best, self.out / f"best_{common.read_checkpoint(best)['step']:08}.pt")
            state["source"] = self.code
            state["phase"] = "training" if state["phase"] == "training" else "extended"
        self.record(state)

    @property
    def is_own_run(self) -> bool:
        """Whether this command goes on with the run that the folder's state is of."""
        return self.is_same and self.state.get("phase") not in (None, "scored")

    def goes_on_with(self, checkpoint: Path) -> bool:
        """Whether a checkpoint in --out is of this run, and no later than this step."""
        is_chosen_anew = self.best == -math.inf and not self.is_finished
        if not self.is_same or (checkpoint.name == "best.pt" and is_chosen_anew):
            return False
        with suppress(UserError):
            return common.read_checkpoint(checkpoint)["step"] <= self.step
        return False

    def bring_along(self, best: Path) -> None:
        """A run that is resumed from another folder keeps the best weights that it had by then."""
        with suppress(UserError):
            saved = common.read_checkpoint(best)
            if saved["step"] <= self.step and saved.get("data") == self.data:
                copy_whole(best, self.out / best.name)

    def describe(self) -> str:
        """config.json, which is for people and their tools."""
        versions = {found.name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)}
        first = self.state["command"] if self.is_own_run else self.command  # a later one may be no more than --out
        return json.dumps(dict(args=vars(self.args), command=first, versions=versions, data=self.data), indent=1)

    def set_aside(self, moved: list[Path], copied: Sequence[Path] = ()) -> None:
        """Into a new folder of earlier/. The plan is written down first, so that a killed move can be finished."""
        partial = self.out / "earlier/.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        for file in copied:
            shutil.copy(file, partial)
        folder = next(f"earlier/{n}" for n in itertools.count(1) if not (self.out / f"earlier/{n}").exists())
        with common.atomic(self.out / common.MOVING) as plan:
            plan.write(json.dumps(dict(folder=folder, files=[file.name for file in moved])).encode())
        self.finish_moving()

    def finish_moving(self) -> None:
        if not (self.out / common.MOVING).exists():
            return
        plan = json.loads((self.out / common.MOVING).read_bytes())
        earlier = self.out / plan["folder"]
        if not earlier.exists():
            (self.out / "earlier/.partial").rename(earlier)
        for name in plan["files"]:
            if os.path.lexists(self.out / name) and not os.path.lexists(earlier / name):
                (self.out / name).rename(earlier / name)
        (self.out / common.MOVING).unlink()
        say(f"what this command would replace is now in {earlier}")

    # ---- The loop

    def steps(self) -> Iterator[int]:
        """The steps still to make. They end early after --patience runs out, or after SIGTERM or Ctrl-C."""
        if self.is_finished:
            return
        schedule = range(self.step + self.ahead + 1, self.args.steps + 1)
        with common.noting_signals():
            self.restart_clock()
            for place in common.progress(schedule, "training"):
                if place > self.step + self.ahead:  # or the loop has leapt over it
                    self.step += 1
                    yield self.step
                if self.is_interrupted or self.out_of_patience:
                    return

    @property
    def is_at_end(self) -> bool:
        return self.step + self.ahead >= self.args.steps

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.args.patience <= self.stale

    def due(self, every: int) -> bool:
        return self.is_at_end or (every > 0 and self.step % every == 0)

    def count(self, tokens: Any, finite: bool) -> None:
        """Records a step: the input tokens that it read, and whether its gradient was finite."""
        self.tokens += tokens
        self.skips = 0 if finite else self.skips + 1
        if self.skips == MAX_SKIPS:
            raise self.diverged()

    def diverged(self) -> UserError:
        problem = f"the gradient or the validation loss is non-finite at step {self.step}"
        advice = "resume with --dtype fp32, or train with a lower --lr in another --out"
        return UserError(f"{problem}, and the last checkpoint is kept: {advice}")

    def is_best(self, score: float) -> bool:
        """Whether a validation's score is the highest yet. Otherwise it counts against --patience."""
        self.stale = 0 if score > self.best else self.stale + 1
        self.best = max(self.best, float(score))
        return self.stale == 0

    def save_if_best(self, score: float) -> None:
        """Writes best.pt if this validation score is the highest yet."""
        if not math.isfinite(score):
            raise self.diverged()
        if self.is_best(score):
            self.save_best()

    def save_if_due(self) -> bool:
        """Writes last.pt each --save_every steps, and before the loop ends for any reason. Returns whether it did."""
        self.is_interrupted = common.interrupted()
        is_last = self.is_interrupted or self.is_at_end or self.out_of_patience
        is_due = is_last or (not self.skips and self.due(self.args.save_every))
        if is_due:
            self.save()
        if self.is_interrupted:
            say(f"stopped and saved at step {self.step}; the same command resumes")
        return is_due

    def restart_clock(self) -> None:
        self.clock = time.perf_counter()
        self.tokens = 0.0

    def log(self, **row: Any) -> None:
        """To the console, to metrics.jsonl and, if asked, to TensorBoard."""
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
        say(" | ".join([f"step {self.step}", *(f"{name} {value:.5g}" for name, value in numbers.items())]))
        self.append(LOG, dict(step=self.step) | row)
        if self.board:
            for name, value in numbers.items():
                self.board.add_scalar(name, value, self.step)
        self.restart_clock()

    def log_training(self, loss: Tensor, lr: float, grad_norm: Tensor, **more: Any) -> None:
        row = dict(loss=common.total(loss), lr=lr, grad_norm=grad_norm.item())
        row["tokens_per_s"] = round(float(self.tokens) / (time.perf_counter() - self.clock), 1)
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

    # ---- Saving, and the end

    def header(self) -> Saved:
        return dict(
            format=common.FORMAT,
            version=common.VERSION,
            script=self.parser.prog,
            step=self.step,
            id=uuid.uuid4().hex,
            args=vars(self.args),
            extra=self.extra,
            notes=self.notes,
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

    def report(self, results: dict[str, float], baselines: Mapping[str, str] = BASELINES) -> dict[str, float]:
        """Prints a table. results.json is the latest evaluation, and evaluations.jsonl has them all."""
        if self.scores_training_data:
            say("this is the data that the run was trained on, so its scores are named train")
            results = {re.sub("^val_", "train_", name): value for name, value in results.items()}
            self.sizes["train"] = self.sizes.pop("val", "")
        data = {name: vars(self.args).get(name) for name in ("data", "val_data", "datasets")}
        changed = [name for name in self.typed if self.parser.kinds[name] != "once"]
        as_trained = trains(self.args) or (self.resuming and not changed)  # then these scores may go on a model card
        about = dict(command=self.command, end_of_training=trains(self.args), as_trained=as_trained, source=self.code)
        rows = dict(sizes=self.sizes, rows=self.rows)
        self.append("evaluations.jsonl", about | self.weights | data | rows | dict(results=results))
        common.write(self.out / "results.json", json_line(results))
        say(f"\nresults of step {self.weights['step']}; {describe_sizes(self.sizes)}")
        say(results_table(results, baselines))
        return results

    def end(self) -> None:
        """All that the run had to write is written, so the same --restart would now start anew."""
        with common.together():
            if common.rank() == 0:
                self.record(self.state | State(phase="ended"))


def describe_sizes(sizes: dict[str, str]) -> str:
    return ", ".join(f"{split} is {size}" for split, size in sizes.items())


def results_table(results: dict[str, float], baselines: Mapping[str, str]) -> str:
    """A row for each score. `baselines` gives the titles of more columns, each by the part of a key that marks it."""
    rows: dict[str, dict[str, str]] = {}
    for key, value in results.items():
        marks = [mark for mark in baselines if mark in key and key.replace(mark, "") in results]
        mark = marks[0] if marks else ""
        rows.setdefault(key.replace(mark, ""), {})[baselines.get(mark, "this model")] = f"{value:.4g}"
    titles = list(dict.fromkeys(title for cells in rows.values() for title in cells))
    width = max(map(len, rows), default=0)
    lines = []
    for name, cells in {"": dict(zip(titles, titles, strict=True)), **rows}.items():
        lines.append(name.ljust(width) + "".join(cells.get(title, "").rjust(len(title) + 3) for title in titles))
    return "\n".join(line.rstrip() for line in lines)


def lock(path: Path, refusal: str) -> None:
    """Until the command ends."""
    try:
        CLEANUP.enter_context(filelock.FileLock(path, timeout=0))
    except filelock.Timeout:
        raise UserError(refusal) from None


# ---- Exports


def export(
    run: Run,
    write: Callable[[Path], None],  # fills a folder, and may use up the run's model in doing so
    own_losses: Callable[[], list[float]],  # of the run's model, on the script's `probes`
    exported_losses: Callable[[Path], list[float]],  # the same, of a folder that is opened as its model card says
    dtype: str = "fp32",  # to which `write` rounds
) -> None:
    """Writes --export or, without that flag, the run's own export/. It gets its name only if it is the same model."""
    target = Path(run.args.export).resolve() if run.args.export else run.out.resolve() / "export"
    cant_write = f"can't write {target} (check the free space; the checkpoints are intact)"
    with common.together(), ExitStack() as cleanup, torch.no_grad():
        if common.rank() > 0:
            return
        with blame(cant_write):
            if run.args.skip_export and not run.args.export:
                return retire_export(run)
            target.parent.mkdir(parents=True, exist_ok=True)
            is_taken = f"another command is exporting to {target}: name a new folder"
            lock(target.with_name(f".{target.name}.lock"), is_taken)
            if run.args.export and is_exported(run):
                say(f"{target} has these very weights already, and stays as it is")
                return
            partial = target.with_name(f".{target.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)  # what a killed export left
            cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
            folder = partial / "new"
            folder.mkdir(parents=True)
            run.model.eval()
            wanted = np.array(own_losses())
            write(folder)
            for file in folder.iterdir():
                file.chmod(folder.stat().st_mode & 0o666)  # safetensors writes for the owner alone

        problem = compare(run, wanted, own_losses, lambda: exported_losses(folder), dtype)
        advice = "If you added a term to the loss, add it only when `self.training` is true. If you changed the model, "
        advice += "make that change in the script's export too, or share the run's folder, which has your code"
        if problem and run.args.export:
            raise UserError(f"the export {problem}. {advice}")
        with blame(cant_write):
            if problem:
                retire_export(run)
                way_out = f"The scores and checkpoints are saved: to finish, run `--out {run.out} --skip_export`"
                raise UserError(f"the export {problem}. {advice}. {way_out}")
            if not run.args.export and run.is_untouched(target):
                target.rename(partial / "old")  # so that a kill never leaves half of either
            elif not run.args.export:
                retire_export(run)
            folder.rename(target)  # which fails if someone has put a file there meanwhile
            if not run.args.export:
                run.note_as_written([target])
        say(f"exported to {target}")


def retire_export(run: Run) -> None:
    """An export/ that isn't written anew may be of earlier weights."""
    if os.path.lexists(run.out / "export"):
        run.set_aside([run.out / "export"])


def is_exported(run: Run) -> bool:
    """Whether --export holds what this command would write. Anything else there is refused."""
    target = Path(run.args.export)
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return False
    with suppress(OSError, ValueError, KeyError, TypeError):
        there = json.loads((target / EXPORT_FLAGS).read_bytes())
        if there["made_of"] == made_of(run):
            common.check_export(target, there)
        if there["made_of"] == made_of(run) and all((target / name).exists() for name in there["files"]):
            return True
    numbered = (f"{target}-{n}" for n in itertools.count(2))
    free = next(name for name in numbered if not os.path.lexists(name))
    problem = f"--export would replace {next(target.glob('*'), target)}, and an export is written once"
    raise UserError(f"{problem}: name a new folder, such as --export {shlex.quote(free)}")


def made_of(run: Run) -> str:
    """A fingerprint of all that decides what an export holds."""
    weights = run.weights["weights_id"] or common.sampled([Path(run.weights["weights"])])
    dtype = "fp32" if run.args.dtype == "auto" else run.args.dtype
    free = {name: value for name, value in run.typed.items() if run.parser.kinds[name] == "free" and name not in PLACES}
    changed = {name: value for name, value in free.items() if value != run.saved.get("args", {}).get(name)}
    return common.digest(weights, dtype, run.code, changed)


def compare(run: Run, wanted: np.ndarray, own_losses: Callable, exported_losses: Callable, dtype: str) -> str | None:
    """What is wrong with an export, if anything. Medians, since rounding may tip a router's choice in one example."""
    weights = list(run.model.parameters())
    tolerance = 1e-4  # of a token's loss
    if dtype != "fp32":  # what rounding does to the run's own model, it may do to the export
        for weight in weights:
            weight.data = weight.data.to(common.DTYPES[dtype])
        run.model.float()
        tolerance += 3 * float(np.median(abs(own_losses() - wanted)))
    elif any(weight.is_cuda or weight.dtype in (torch.bfloat16, torch.float16) for weight in weights):
        # There, two ways to the same sum round differently. So do the run's own, after a nudge of its trained weights.
        for weight in weights:
            if weight.requires_grad:
                weight.data = weight.data * (1 + 2**-9 * torch.randn_like(weight))
        tolerance += 4 * float(np.median(abs(own_losses() - wanted)))
    for weight in weights:
        weight.data = weight.data.new_empty(0)  # which makes room for the export

    try:
        with blame("doesn't open as its model card says"):
            found = np.array(exported_losses())
    except UserError as error:
        return str(error)
    difference = np.median(abs(found - wanted))
    if not difference <= tolerance:
        return f"doesn't give the run's outputs (their losses differ by {difference:.2g})"
    return None


def probes(lm: Any, length: int = 8, count: int = 8) -> np.ndarray:
    """The examples of that check, as (count, length) tokens. They are made up, since an export needs no data."""
    V = lm.get_input_embeddings().num_embeddings
    return np.random.default_rng(0).integers(V // 4, V // 2, size=(count, length))  # special tokens lie at either end


def literal(text: Any) -> str:
    """Users' text as Python would write it, which can end neither a line nor a piece of code in a model card."""
    return repr(text).replace("`", r"\x60").replace("|", r"\x7c")


def script_in_card(run: Run) -> dict[str, str]:
    """For a model card's code: the line that `imports` the run's script, and the name of that `script` there."""
    name = run.parser.prog
    if not run.args.export and run.parser.script.parent.name in ("examples", "nano_examples"):
        return dict(imports=f"from nano_examples import {name}", script=name)  # a run's own export/ has no source
    if name.isidentifier():
        return dict(imports=f"import {name}", script=name)
    return dict(imports=f"import importlib\n\nscript = importlib.import_module({literal(name)})", script="script")


def public_name(place: str) -> str:
    """A Hub id as it is, and a local path without its folders."""
    return Path(place).name if os.path.isabs(place) else place


def scores_of(run: Run) -> dict[str, Any]:
    return {name: value for name, value in evaluation_of(run)["results"].items() if isinstance(value, float)}


def evaluation_of(run: Run) -> dict[str, Any]:
    """The latest of these very weights, on the run's own data, by this code."""
    weights = run.weights
    logs = Path(weights["weights"]).parent
    trained_by = run.notes.get("source", run.code)
    todays = run.parser.code_digests()
    found: dict[str, Any] = dict(results={})
    for row in read_log(logs / LOG):
        if row["step"] == weights["step"] and "val_loss" in row and trained_by in todays:
            found = dict(results=row | dict(val_bleu=None))  # that one was greedy, and of a sample
    for row in read_log(logs / "evaluations.jsonl"):
        is_of_weights = row["step"] == weights["step"] and row.get("weights_id") == weights["weights_id"]
        is_own_data = row.get("end_of_training") or row.get("as_trained")
        if is_of_weights and is_own_data and row.get("source", trained_by) in todays:
            found = row
    return found


def write_card(
    run: Run, folder: Path, title: str, inputs: str, code: str, more: str = "", omit: str = "(?!)", **hub: Any
) -> None:
    """The Hub's metadata, the scores but for those that match `omit`, the input format and how to load the weights."""
    from huggingface_hub import ModelCardData

    args = run.args
    step = run.weights["step"]
    scores = {name: value for name, value in scores_of(run).items() if not re.match(omit, name)}
    table = [f"| `{literal(name)[1:-1]}` | {value:.4g} |" for name, value in scores.items()]
    if sizes := evaluation_of(run).get("sizes"):
        table.append(f"\nHere {describe_sizes(sizes)}.")
    if table and args.export and args.dtype != "fp32":
        table.append(f"\nThese are from before the weights were rounded to {args.dtype}.")
    base = public_name(args.model or "none, trained from scratch")
    data = public_name(args.data or "") or ", ".join(vars(args).get("datasets") or ["the script's demo"])
    is_on_hub = args.model and not os.path.isabs(args.model)
    card = ModelCardData(base_model=args.model if is_on_hub else None, tags=["nano-methods"], **hub)
    sections = [
        f"---\n{card.to_yaml()}\n---",
        f"# {title}",
        f"Trained by `{literal(run.parser.script.name)[1:-1]}` of nano-methods for {step:,} steps.",
        f"Base model: `{literal(base)[1:-1]}`. Data: `{literal(data)[1:-1]}`.",
        "## Scores",
        "\n".join(["| Score | Value |", "|---|---|", *table]) if table else "These weights were not evaluated.",
        *filter(None, [more]),
        "## Input",
        inputs,
        "## Loading",
        f"In this folder:\n\n```python\n{code.strip()}\n```\n",
    ]
    (folder / "README.md").write_text("\n\n".join(sections), encoding="utf-8")


def write_run_json(run: Run, folder: Path, tensors: dict[str, Tensor], flags: dict, **more: Any) -> None:
    """What lets our scripts open an export. `tensors` are what its stock files lack. `flags` replace the run's.

    "./" stands for the export. It names no path of this machine, except that a run's own export/ must find its base.
    """
    args = {name: value for name, value in vars(run.args).items() if run.parser.kinds.get(name) != "once"}
    extra = {name: value for name, value in run.extra.items() if name != "rows"}  # no export has anyone's data
    notes: dict[str, Any] = dict(run.notes, source=run.code)
    if "inputs" in run.notes:  # enough to know the data again, and too few to look up a row by
        notes["inputs"] = Inputs(keys=run.notes["inputs"]["keys"][:8], is_whole=False)
    if "model" in flags:  # the base is now the export itself
        extra = {name: value for name, value in extra.items() if name not in ("config", "tokenizer")}
        notes = {name: value for name, value in notes.items() if name not in ("base", "tokenizer", "settings")}
        more["stock_prefix"] = "lm."
    for name, value in args.items():
        is_needed = name in ("model", "tokenizer") and not run.args.export
        if isinstance(value, list) and paths_in(value):
            args[name] = [f"./{path.name}" for path in paths_in(value)]
        elif name in PLACES and paths_in(value) and not is_needed:
            args[name] = f"./{Path(value).name}"
    if run.args.export:
        more["made_of"] = made_of(run)
        for name, text in run.source_code.items():
            (folder / name).write_text(text, encoding="utf-8")
    if tensors:
        copies = {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}
        safetensors.torch.save_file(copies, folder / EXPORT_TENSORS)
    files = sorted({EXPORT_FLAGS, *(file.name for file in folder.iterdir())})
    more["samples"] = {file.name: common.sampled([file]) for file in folder.glob("*.safetensors")}
    args |= dict(init_from=None) | flags
    content = run.header() | dict(step=run.weights["step"], args=args, extra=extra, notes=notes, files=files)
    (folder / EXPORT_FLAGS).write_text(json.dumps(content | more, indent=1), encoding="utf-8")
