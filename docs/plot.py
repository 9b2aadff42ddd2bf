"""Draws pictures from run folders. Needs matplotlib.

python docs/plot.py curves out/a out/b     # losses and scores in ./curves.png, and a table of what differs
python docs/plot.py recall out/key
python docs/plot.py load out/balanced out/unbalanced
"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np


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


def recall(run: Path) -> None:
    args, scores = flags(run), results(run)
    size, trained = args["input_size"] - 2 * args["num_mem_tokens"], args["max_n_segments"]
    _, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    for key, label in dict(val_accuracy="with memory", val_accuracy_no_memory="memory reset at each segment").items():
        matches = [match for name in scores if (match := re.fullmatch(rf"{key}(?:_at_(\d+))?", name))]
        points = sorted((int(match[1] or trained) * size, scores[match[0]]) for match in matches)
        axes.semilogx(*zip(*points, strict=True), "o-", label=label)
    axes.axvline(trained * size, color="gray", linestyle=":", label="longest text in training")
    axes.set(xlabel="length of the text (tokens)", ylabel="keys recalled (%)", ylim=(-5, 105))
    axes.legend(loc="center right", frameon=False)


def load(*runs: Path) -> None:
    figure, panels = plt.subplots(len(runs), figsize=(7, 4.2), sharex=True, layout="constrained", squeeze=False)
    for run, (axes,) in zip(runs, panels, strict=True):
        rows = metrics(run)
        shares = np.array([row["val_expert_load"] for row in rows if "val_expert_load" in row][-1]).T
        image = axes.imshow(np.log2((shares * len(shares)).clip(1 / 4)), cmap="RdBu_r", vmin=-2, vmax=2, aspect="auto")
        axes.set(title=f"--balance_coef {flags(run)['balance_coef']:g}", ylabel="expert")
    axes.set(xlabel="layer")
    bar = figure.colorbar(image, ax=panels, label="load on held-out text, in even shares")
    bar.set_ticks(range(-2, 3), labels=["≤ 1/4", "1/2", "1", "2", "4"])


if __name__ == "__main__":
    pictures: dict[str, Callable] = dict(curves=curves, recall=recall, load=load)
    if len(sys.argv) < 3 or sys.argv[1] not in pictures:
        sys.exit(__doc__)
    name, *folders = sys.argv[1:]
    for folder in folders:
        if not Path(folder, "metrics.jsonl").exists():
            sys.exit(f"error: {folder} is no run folder: it has no metrics.jsonl")
    pictures[name](*map(Path, folders))
    picture = Path("curves.png") if name == "curves" else Path(__file__).with_name(f"{name}.png")
    plt.savefig(picture, dpi=110)
    print(f"drew {picture}", file=sys.stderr)
