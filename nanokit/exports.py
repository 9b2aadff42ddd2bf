"""What every export holds beside its weights: a README, and what lets our scripts open it."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

from common import EXPORT_FLAGS, EXPORT_TENSORS, FORMAT
from nanokit.logs import read_log
from nanokit.origin import checkpoint_notes, origin
from nanokit.resume import script_that_trained
from nanokit.run import Run


def make_portable(run: Run, folder: Path, tensors: dict[str, Tensor], stock_prefix: str, **flags: Any) -> None:
    """Add to an export what lets our scripts open it, with no path of this machine.

    Its stock files have the weights that start with `stock_prefix`, and `tensors` are the rest. `flags` replace the
    run's, and "./" stands for the export.
    """
    from safetensors.torch import save_file

    known = origin(run.args)
    args = {name: value for name, value in vars(run.args).items() if known.kinds.get(name) != "once"}
    for name, value in args.items():
        if name not in known.texts and isinstance(value, str) and os.path.isabs(value):
            args[name] = f"./{Path(value).name}"
    if tensors:
        save_file({name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}, folder / EXPORT_TENSORS)
    shutil.copy(script_that_trained(run.script, Path(run.scored["weights"])), folder)
    about = dict(
        format=FORMAT,
        script=run.script.stem,
        step=run.scored["step"],
        args=args | dict(init_from=None) | flags,
        extra={name: value for name, value in run.extra.items() if name not in ("config", "tokenizer")},
        notes={
            name: value for name, value in checkpoint_notes(run.args).items() if name != "base" or "model" not in flags
        },
        stock_prefix=stock_prefix,
        texts=sorted(name for name in known.texts if str(args.get(name)).startswith("./")),
        run=checkpoint_notes(run.args)["run"],
        files=sorted({EXPORT_FLAGS, "README.md", *(file.name for file in folder.iterdir())}),
    )
    (folder / EXPORT_FLAGS).write_text(json.dumps(about, indent=1))


def public_name(place: str) -> str:
    """A Hub id as it is, and a local path without its folders."""
    return Path(place).name if os.path.isabs(place) else place


def literal(text: str) -> str:
    """Users' text as Python would write it, which can end neither a line nor a piece of code in a README."""
    return repr(text).replace("`", r"\x60")


def write_readme(run: Run, folder: Path, what: str, inputs: str, code: str) -> None:
    """An export's README: the base model, the scores of these weights, the input format and how to load it."""
    step = run.scored["step"]
    logs = Path(run.scored["weights"]).parent
    scores = {}
    for row in read_log(logs / "metrics.jsonl"):
        if row["step"] == step and "val_loss" in row:
            scores = row
    for row in read_log(logs / "evaluations.jsonl"):
        if row.get("end_of_training") and (row["step"], row.get("weights_id")) == (step, run.weights_id):
            scores = row["results"]
    table = [f"| `{name}` | {value:.4g} |" for name, value in scores.items() if isinstance(value, float)]
    base = f"`{public_name(run.args.model)}`" if run.args.model else "none, a random start"
    data = public_name(run.args.data or "") or ", ".join(vars(run.args).get("datasets") or ["the script's demo"])
    sections = [
        f"# {what}",
        f"Trained by `{run.script.name}` of nano-methods for {step:,} updates. Base model: {base}. Data: {data}.",
        "## Scores",
        "\n".join(["| Score | Value |", "|---|---|", *table]) if table else "These weights were not evaluated.",
        "## Input",
        inputs,
        "## Loading",
        "In this folder:",
        f"```python\n{code.strip()}\n```\n",
    ]
    (folder / "README.md").write_text("\n\n".join(sections), encoding="utf-8")
