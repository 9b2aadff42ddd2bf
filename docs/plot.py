"""Draws a picture from run folders, as curves.png or the like in the current folder. Needs matplotlib.

python docs/plot.py curves out/a out/b     # losses and scores, and a table of what differs
python docs/plot.py recall out/qa1 out/four
python docs/plot.py writes out/qa1
python docs/plot.py load out/balanced out/unbalanced
python docs/plot.py experts out/all maths.jsonl code.jsonl chat.jsonl
"""

import itertools
import json
import re
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

ROOT = Path(__file__).parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]


def flags(run: Path) -> dict:
    return json.loads((run / "config.json").read_text())["args"]


def metrics(run: Path) -> list[dict]:
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]  # a running job may be writing the last
    return [json.loads(line) for line in lines]


def results(run: Path) -> dict:
    return json.loads((run / "results.json").read_text()) if (run / "results.json").exists() else {}


def compare(runs: tuple[Path, ...]) -> None:
    """Prints the flags that differ between the runs, and all of their results."""
    settings = [{f"--{name}": str(value) for name, value in flags(run).items() if name != "out"} for run in runs]
    scores = [{name: f"{value:.4g}" for name, value in results(run).items() if value is not None} for run in runs]
    print("| | " + " | ".join(map(str, runs)) + " |")
    print("|---" * (len(runs) + 1) + "|")
    for columns in (settings, scores):
        for name in dict.fromkeys(name for column in columns for name in column):
            cells = [column.get(name, "") for column in columns]
            if columns is scores or len(set(cells)) > 1:
                print(f"| {name} | " + " | ".join(cells) + " |")


def curves(*runs: Path) -> None:
    logs = [metrics(run) for run in runs]
    numbers = [name for log in logs for row in log for name, value in row.items() if isinstance(value, float)]
    names = ["loss", *dict.fromkeys(name for name in numbers if name.startswith("val_"))]
    _, (panels,) = plt.subplots(1, len(names), figsize=(4 * len(names), 3), layout="constrained", squeeze=False)
    for name, axes in zip(names, panels, strict=True):
        for run, log in zip(runs, logs, strict=True):
            rows = [row for row in log if name in row]
            axes.plot([row["step"] for row in rows], [row[name] for row in rows], ".-", label=str(run))
        axes.set(title=name, xlabel="update")
    panels[0].legend(frameon=False)
    compare(runs)


def recall(*runs: Path) -> None:
    """Accuracy against length, of the test split if there is one, and of each of its files if it has several."""
    import rmt_qa

    _, axes = plt.subplots(figsize=(8, 3), layout="constrained")

    def draw(run: Path, key: str, label: str, style: str) -> int:
        args, scores = flags(run), results(run)
        size = rmt_qa.segment_length(Namespace(**dict(memory="paper", overlap=0) | args))
        matches = filter(None, (re.fullmatch(rf"{key}(?:_at_(\d+))?", name) for name in scores))
        points = sorted((int(match[1] or args["max_n_segments"]) * size, scores[match[0]]) for match in matches)
        axes.semilogx(*zip(*points, strict=True), style, label=label)
        return size * args["max_n_segments"]

    colors = (f"C{i}" for i in itertools.count())
    for run in runs:
        split = "test" if "test_accuracy" in results(run) else "val"
        files = re.findall(rf"^{split}_(.+_)accuracy$", "\n".join(results(run)), re.M)
        for file, color in zip(files or [""], colors, strict=False):
            label = f"{run.name} {file[:-1]}".strip()
            draw(run, f"{split}_{file}accuracy", label, f"{color}o-")
            trained = draw(run, f"{split}_{file}accuracy_no_memory", f"{label}, memory reset", f"{color}.--")
    axes.axvline(trained, color="gray", linestyle=":", label="longest text in training")
    axes.set(xlabel="length of the text (tokens)", ylabel="right answers (%)", ylim=(-5, 105))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)


def writes(run: Path) -> None:
    """Where the memory changes in two validation texts of 128,000 tokens, beside where their facts are."""
    import torch

    import rmt_qa

    model, tokenizer = rmt_qa.load(run)
    model.args.eval_only = True
    model.args.out = str(run)
    questions: Any = rmt_qa.load_data(model.args, tokenizer, {})[0]["val"]
    S = model.segment_length
    picks = questions.by_length[[len(questions.records) * k // 4 for k in (1, 3)]]
    _, panels = plt.subplots(len(picks), figsize=(8, 2.6), sharex=True, layout="constrained")
    for i, axes in zip(picks, panels, strict=True):
        text = questions.text(i, 128_000, [i, 3])
        facts = [fact.start for fact in text.facts]
        reader = rmt_qa.Reader(model)
        changes = []
        for segment in torch.tensor(text.tokens(0, text.length)).split(S):
            before = reader.memory
            reader.read(segment[None])  # which finishes the segment before it
            changes.append(float((reader.memory - before).norm()))
        written = np.flatnonzero(changes)
        axes.plot(facts, [1] * len(facts), "C1v", label="a fact")
        axes.vlines((written - 0.5) * S, 0, 0.8, label="a segment that changes the memory at all")
        axes.set(yticks=[], ylim=(0, 1.2))
        axes.set_title(f"{len(facts)} facts, and {len(written)} of {len(changes):,} segments write", fontsize=9)
    panels[0].legend(loc="lower center", bbox_to_anchor=(0.5, 1.3), ncols=2, frameon=False)
    axes.set(xlabel="place in the text (tokens)")


def experts(*paths: Path) -> None:
    """For each run and each file of records, the load that its first 20 put on each expert."""
    import torch

    import moe_sft
    import moe_skills
    import readers

    runs = [path for path in paths if path.is_dir()]
    files = [path for path in paths if path.is_file()]
    size = 3 * len(files), 2.4 * len(runs)
    figure, rows = plt.subplots(len(runs), len(files), figsize=size, sharey=True, layout="constrained", squeeze=False)
    for run, panels in zip(runs, rows, strict=True):
        args, saved = moe_skills.build_parser().reopen(run, None, False)
        model, template = moe_sft.rebuild(args, saved, torch.device("cpu"))
        for file, axes in zip(files, panels, strict=True):
            records = itertools.islice(readers.read_rows(readers.Files([file]), moe_sft.COLUMNS), 20)
            data = [
                one for row in records for one in moe_sft.record_examples(row, template, args.max_length, Counter())
            ]
            image = show_load(axes, np.array(moe_sft.evaluate(model, data, "val")["val_expert_load"]).T)  # (E, layers)
            axes.set(title=file.stem)
        names = moe_skills.skill_names(args) if args.experts_from else range(args.num_experts)
        panels[0].set(ylabel=f"expert of {run.name}", yticks=range(len(names)), yticklabels=names)
    figure.supxlabel("layer", fontsize=10)
    explain_load(figure, image, rows)


def show_load(axes: Any, shares: np.ndarray) -> Any:
    return axes.imshow(np.log2((shares * len(shares)).clip(1 / 4)), cmap="RdBu_r", vmin=-2, vmax=2, aspect="auto")


def explain_load(figure: Any, image: Any, panels: Any) -> None:
    bar = figure.colorbar(image, ax=panels, label="load, in even shares")
    bar.set_ticks(range(-2, 3), labels=["≤ 1/4", "1/2", "1", "2", "4"])


def load(*runs: Path) -> None:
    figure, panels = plt.subplots(len(runs), figsize=(7, 4.2), sharex=True, layout="constrained", squeeze=False)
    for run, (axes,) in zip(runs, panels, strict=True):
        rows = metrics(run)
        shares = np.array([row["val_expert_load"] for row in rows if "val_expert_load" in row][-1]).T
        image = show_load(axes, shares)
        axes.set(title=f"--balance_coef {flags(run)['balance_coef']:g}", ylabel="expert")
    axes.set(xlabel="layer")
    explain_load(figure, image, panels)


if __name__ == "__main__":
    pictures: dict[str, Callable] = dict(curves=curves, recall=recall, writes=writes, load=load, experts=experts)
    if len(sys.argv) < 3 or sys.argv[1] not in pictures:
        sys.exit(__doc__)
    name, *folders = sys.argv[1:]
    for folder in folders:
        if not Path(folder, "metrics.jsonl").exists() and not (name == "experts" and Path(folder).is_file()):
            sys.exit(f"error: {folder} is no run folder: it has no metrics.jsonl")
    pictures[name](*map(Path, folders))
    picture = Path(f"{name}.png")
    plt.savefig(picture, dpi=110)
    print(f"drew {picture}", file=sys.stderr)
