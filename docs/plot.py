"""Draws a picture from run folders, as curves.png or the like in the current folder. Needs `pip install ".[plot]"`.

python docs/plot.py curves out/a out/b     # did a change help? Also prints a table
python docs/plot.py recall out/qa1 out/four
python docs/plot.py writes out/qa1
python docs/plot.py load out/balanced out/unbalanced
python docs/plot.py experts out/all maths.jsonl code.jsonl chat.jsonl
"""

import argparse
import itertools
import json
import re
import sys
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


def curves(*folders: Path) -> None:
    """Each group's mean, in a band of one standard deviation. An unfinished run is drawn alone, and dotted."""
    import compare

    groups = compare.group_runs(list(folders))
    compare.print_comparison(groups)
    runs = list(itertools.chain(*groups.values()))
    rows = {run.rows.get("val", run.data) for run in runs if run.results}
    numbers = [name for run in runs for row in run.log for name, value in row.items() if isinstance(value, float)]
    names = ["loss", *dict.fromkeys(name for name in numbers if name.startswith("val_"))]
    _, (panels,) = plt.subplots(1, len(names), figsize=(4 * len(names), 3), layout="constrained", squeeze=False)
    for name, axes in zip(names, panels, strict=True):
        for i, (title, group) in enumerate(groups.items()):
            if finished := [run.log for run in group if run.results]:
                draw_band(axes, finished, name, f"C{i}.-", f"{title}: {group[0].folder}, {len(finished)} seed(s)")
            for run in [run for run in group if not run.results]:
                draw_band(axes, [run.log], name, f"C{i}.:", f"{title}: {run.folder}, unfinished")
        axes.set(title=f"{name}, on different rows" if name != "loss" and len(rows) > 1 else name, xlabel="step")
    panels[0].legend(frameon=False)


def draw_band(axes: Any, logs: list[list[dict]], name: str, style: str, label: str) -> None:
    by_step: dict[int, list[float]] = {}
    for row in itertools.chain(*logs):
        if row.get(name) is not None:
            by_step.setdefault(row["step"], []).append(row[name])
    steps = sorted(by_step)
    means = np.array([np.mean(by_step[step]) for step in steps])
    spreads = np.array([np.std(by_step[step], ddof=1) if len(by_step[step]) > 1 else 0 for step in steps])
    (line,) = axes.plot(steps, means, style, label=label)
    axes.fill_between(steps, means - spreads, means + spreads, color=line.get_color(), alpha=0.2)


def recall(*runs: Path) -> None:
    """Accuracy against length, of the test split if there is one, and of each of its files if it has several."""
    import rmt_qa

    _, axes = plt.subplots(figsize=(8, 3), layout="constrained")

    def draw(run: Path, key: str, label: str, style: str) -> int:
        args, scores = flags(run), results(run)
        size = rmt_qa.segment_length(argparse.Namespace(**dict(memory="paper", overlap=0) | args))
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
        starts = np.cumsum([0, *map(len, text.pieces[:-1])])
        is_fact = [np.shares_memory(piece, questions.records[i].story) for piece in text.pieces]  # pieces are views
        facts = starts[is_fact]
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


def main(argv: list[str] | None = None) -> None:
    pictures: dict[str, Callable] = dict(curves=curves, recall=recall, writes=writes, load=load, experts=experts)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=pictures)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--picture", "--out", help="the file to write (default: KIND.png)")
    args = parser.parse_args(argv)
    for folder in args.runs:
        if not (folder / "metrics.jsonl").exists() and not (args.kind == "experts" and folder.is_file()):
            sys.exit(f"error: {folder} is no run folder: it has no metrics.jsonl")
    pictures[args.kind](*args.runs)
    picture = args.picture or f"{args.kind}.png"
    plt.savefig(picture, dpi=110)
    print(f"drew {picture}", file=sys.stderr)


if __name__ == "__main__":
    main()
