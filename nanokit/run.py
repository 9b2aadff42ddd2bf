"""`Run`: how far a run has come. The loops ask it what is due, and it logs and saves for them."""

import math
import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from common import (
    FORMAT,
    Args,
    UserError,
    best_file,
    gather,
    load_weights,
    named_buffers,
    named_weights,
    rank,
    read_checkpoint,
    restore,
    say,
    warn,
    world,
    write,
)
from nanokit import released
from nanokit.console import progress, stopping_gently
from nanokit.folder import SNAPSHOTS, Folder
from nanokit.logs import Log, append, strict_json
from nanokit.models import weights_to_save
from nanokit.origin import checkpoint_notes, origin, trains
from nanokit.resume import (
    check_same_flags,
    check_same_training,
    find_checkpoint,
    warn_of_other_source,
    warn_of_unknown_flags,
)
from nanokit.steps import global_batch

MAX_SKIPS = 25  # non-finite updates in a row; a fresh fp16 scaler may need 16 to find its scale


class Run:
    """The state of a run, and its checkpoints. `Folder` guards its files, `Log` logs, and `resume` has the rules."""

    # These come with `start`, so only a run that trains has them.
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    data: str
    also: dict[str, Tensor]

    def __init__(self, args: Args, script: str, free: Collection[str] = ()) -> None:
        """Claim the folder and find the checkpoint to start from. `free` names more flags that may change."""
        self.args = args
        self.script = Path(script)
        self.out = Path(args.out)
        self.training = trains(args)
        self.step = 0
        self.ahead = 0  # steps of the schedule that the loop has leapt over, so the run ends that much sooner
        self.skips = 0  # updates in a row with a non-finite gradient
        self.stale = 0  # evaluations in a row without a gain
        self.best = -math.inf
        self.best_metrics: dict[str, Any] = {}  # of best.pt, if this process wrote it
        self.also_save: set[str] = set()  # tensors of the base model that are no longer as it has them
        self.logger = Log(args)
        self.folder = Folder(args, self.script)
        self.source, self.resuming = find_checkpoint(args)
        if len(set(gather([self.resuming]))) > 1:
            raise UserError(f"only some ranks see a checkpoint in {self.out}: --out must be on a shared disk")
        self.saved = read_checkpoint(self.source, script if self.resuming else None) if self.source else {}
        self.extra: dict[str, Any] = self.saved.get("extra", {})  # what rebuilds the model, beside the flags
        self.resumed_from = self.saved.get("resumed_from") if self.resuming else None
        self.scored = dict(weights=str(self.source or "untrained"), step=self.saved.get("step", 0))
        self.weights_id = self.saved.get("id")  # by which their scores are found again
        self.identify()
        if not self.training:
            self.announce()
        if self.source and not (self.training and self.resuming):  # then Folder compares all of the source
            warn_of_other_source(self.script, self.source)
        if self.saved:
            warn_of_unknown_flags(args, self.saved, self.source)
        if self.training and self.source and self.resuming:
            check_same_flags(args, self.saved, self.source, free)
        if args.eval_only:
            self.out = self.folder.open_for_scores()

    def identify(self) -> None:
        """A run is known by a random name in its checkpoints, wherever its folder is. A branch gets its own."""
        name = gather([uuid.uuid4().hex])[0]
        is_branch = self.training and self.source and self.source.parent.resolve() != self.out.resolve()
        if self.resuming and not is_branch:
            name = self.saved.get("notes", {}).get("run") or released.name_of_run(self.out)
        checkpoint_notes(self.args)["run"] = name
        if vars(self.args).get("export"):
            self.folder.refuse_other_export(Path(self.args.export))

    def announce(self) -> None:
        if self.scored["weights"] == "untrained":
            say(f"weights: untrained. {self.out} holds no checkpoint, so this is --model {self.args.model} as it is")
        else:
            say("weights: {weights}, step {step}".format(**self.scored))

    def restore(self, model: nn.Module) -> None:
        if self.saved:
            restore(model, self.saved, allow_new=not self.resuming)
            self.also_save |= self.saved["model"].keys()

    def start(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
        data: str,
        also: dict[str, Tensor] | None = None,
    ) -> None:
        """Take up where the checkpoint left off.

        `data` is the fingerprint of the examples. `also` are tensors of the loop's own, which resuming fills in place.
        """
        self.also = also or {}
        self.model = model
        self.optimizer = optimizer
        self.scaler = scaler
        self.data = data
        if self.resuming:
            self.resume()
        snapshot = self.source if self.resuming else None
        finished = self.is_at_end or self.out_of_patience
        self.folder.prepare(snapshot, self.step, finished)
        if not (self.out / "best.pt").exists():
            self.best = -math.inf
            self.stale = 0
        if snapshot and snapshot.resolve() != (self.out / "last.pt").resolve():
            self.resumed_from = os.path.abspath(snapshot)  # so that the same command doesn't go back again
            write(self.out / "last.pt", self.state())
        self.saved = {}
        self.logger.open_board(self.step)
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        if finished:
            say(f"the run ended at step {self.step}, so nothing is trained: raise --steps, or choose another --out")
        else:
            where = f"in {self.args.dtype} on {world()} rank(s)"
            say(f"training {trained:,} parameters for {self.args.steps:,} updates {where}")

    def resume(self) -> None:
        args = self.args
        saved = self.saved
        check_same_training(args, saved, self.data, self.optimizer)
        self.optimizer.load_state_dict(saved["optimizer"])
        for name, tensor in saved.get("also", {}).items():
            self.also[name].copy_(tensor)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.step = saved["step"]
        self.ahead = saved.get("ahead", 0)
        self.best = saved["best"]
        self.stale = saved["stale"]
        say(f"resuming after step {self.step}, from {self.source}")
        if saved["args"]["dtype"] != args.dtype:
            warn(f"the run had --dtype {saved['args']['dtype']} until now, and goes on in {args.dtype}")

    # What the loop asks

    def steps(self) -> Iterator[int]:
        """The updates still to make. Meanwhile SIGTERM and Ctrl-C only ask for a stop."""
        with stopping_gently():
            self.logger.begin(self.step)
            for step in progress(range(self.step + 1, self.args.steps + 1), "training"):
                if self.is_at_end:
                    return
                if self.out_of_patience:
                    return say(f"stopping early: no gain in {self.stale} evaluations")
                self.step = step
                yield step

    @property
    def is_at_end(self) -> bool:
        return self.step + self.ahead >= self.args.steps

    @property
    def out_of_patience(self) -> bool:
        return bool(self.args.patience and self.stale >= self.args.patience)

    def due(self, every: int) -> bool:
        return self.is_at_end or every > 0 and self.step % every == 0

    def save_due(self) -> bool:
        """Amid skipped updates only the end of the run is saved, so that the last good checkpoint stays."""
        return self.due(0 if self.skips else self.args.save_every) or self.out_of_patience

    def count(self, tokens: float, finite: bool) -> None:
        """Count an update's tokens, and end the run if too many updates in a row were skipped."""
        self.logger.tokens += tokens
        self.skips = 0 if finite else self.skips + 1
        if self.skips >= MAX_SKIPS:
            self.diverged(f"{MAX_SKIPS} updates in a row had a non-finite gradient")

    def diverged(self, sign: str) -> NoReturn:
        raise UserError(f"{sign} at step {self.step}. Lower --lr or try --dtype fp32; the last checkpoint is kept")

    # Logging

    def restart_clock(self) -> None:
        self.logger.restart_clock()

    def log(self, **row: Any) -> None:
        self.logger.write(self.step, row)

    def log_training(self, loss: Tensor, lr: float, grad_norm: Tensor, **more: Any) -> None:
        row = self.logger.training_row(loss, lr, grad_norm)
        self.log(**row, **more)
        for name, value in (row | more).items():
            if isinstance(value, float) and not math.isfinite(value) and not self.skips:
                warn(f"{name} is non-finite though the gradient is finite: a term of it trains nothing")
        self.restart_clock()

    def log_validation(self, metrics: dict[str, float], score: float) -> None:
        """Log an evaluation, and keep the weights if `score` is the highest yet."""
        self.log(**metrics)
        if not math.isfinite(metrics["val_loss"]):
            self.diverged("the validation loss was non-finite")
        if score > self.best:
            self.best = float(score)
            self.best_metrics = metrics
            self.stale = 0
            write(self.out / "best.pt", self.weights())
        else:
            self.stale += 1
        self.restart_clock()

    # Checkpoints

    def weights(self) -> dict[str, Any]:
        ours = weights_to_save(self.model)
        weights = named_weights(self.model)
        tensors = {name: w.detach() for name, w in weights.items() if w in ours or name in self.also_save}
        header = dict(format=FORMAT, script=self.script.stem, step=self.step, args=vars(self.args))
        header |= dict(id=uuid.uuid4().hex, extra=self.extra, notes=checkpoint_notes(self.args))
        return header | dict(model=tensors | named_buffers(self.model))

    def state(self) -> dict[str, Any]:
        """The weights, and all that resuming needs."""
        return self.weights() | dict(
            optimizer=self.optimizer.state_dict(),
            optimizer_class=type(self.optimizer).__name__,
            scaler=self.scaler.state_dict(),
            also=self.also,
            ahead=self.ahead,
            best=self.best,
            stale=self.stale,
            data=self.data,
            global_batch=global_batch(self.args),
            resumed_from=self.resumed_from,
        )

    def save(self) -> None:
        state = self.state()
        if self.args.keep:
            write(self.out / f"step_{self.step:08}.pt", state)
        write(self.out / "last.pt", state)
        if self.args.keep and rank() == 0:
            for old in sorted(self.out.glob(SNAPSHOTS))[: -self.args.keep]:
                old.unlink()

    def stopped(self) -> dict[str, float]:
        say(f"stopped and saved at step {self.step}; the same command resumes")
        return {}

    # The end

    def restore_best(self) -> None:
        self.optimizer.state.clear()  # evaluation may use the room
        saved = read_checkpoint(self.out, self.script.stem)
        load_weights(self.model, saved["model"])
        self.scored = dict(weights=str(best_file(self.out)), step=saved["step"])
        self.weights_id = saved.get("id")
        self.announce()

    def report(self, results: dict[str, float]) -> dict[str, float]:
        """results.json is the latest evaluation, and evaluations.jsonl has them all."""
        data = {name: vars(self.args).get(name) for name in ("data", "val_data", "datasets")}
        about = dict(command=origin(self.args).command, end_of_training=self.training) | self.scored | data
        about["weights_id"] = self.weights_id
        append(self.out / "evaluations.jsonl", about | dict(results=results))
        write(self.out / "results.json", strict_json(results) + "\n")
        if self.out == self.folder.path:
            say(f"val_loss {results.get('val_loss', math.nan):.4f}; all scores are in {self.out / 'results.json'}")
        else:
            say(f"{self.folder.path} can't be written to, so these scores are not saved: {strict_json(results)}")
        return results

    def export(self) -> AbstractContextManager[Path]:
        """A folder for rank 0 to fill, which then becomes --export or, without that flag, the run's `export/`."""
        return self.folder.export()
