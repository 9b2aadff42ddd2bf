"""Groups runs that differ only in their seed, and says whether the groups differ. `plot.py curves` calls it."""

import difflib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import common
import options
import run_folder

# These flags say how a command was started, and not what it trains. The data is known by its content.
INCIDENTAL = """seed out restart resume eval_only generate export skip_export tensorboard trust_remote_code
    token_cache hub_cache cache_dir""".split()
DATA = ["data", "val_data", "filler"]


class Run(NamedTuple):
    folder: Path
    args: dict[str, Any]
    code: dict[str, str]  # by file name. The script itself is "script", whatever it is called
    data: str | None  # a fingerprint of the training and validation examples
    log: list[dict[str, Any]]
    results: dict[str, float]  # on its own data. It is empty if the run is unfinished
    rows: dict[str, str]  # a fingerprint of each split that those are of

    @property
    def flags(self) -> dict[str, Any]:
        return {name: value for name, value in self.args.items() if name not in [*INCIDENTAL, *DATA]}

    @property
    def setup(self) -> str:
        """All that may matter but the seed. Comments and layout don't."""
        code = {name: options.syntax_digest(text) for name, text in self.code.items()}
        return json.dumps([self.flags, self.data or [self.args.get(name) for name in DATA], code], sort_keys=True)


def read_run(folder: Path) -> Run:
    config = json.loads((folder / "config.json").read_bytes())
    script = config.get("command", [""])[0]
    code = {"script" if file.name == script else file.name: file.read_text("utf-8") for file in folder.glob("*.py")}
    data = config.get("data")
    if not data and common.best_file(folder):
        data = common.read_checkpoint(folder).get("data")

    evaluation: dict[str, Any] = {}
    if common.read_state(folder).get("phase") == "ended":  # results.json may be of a later --eval_only on other rows
        rows = [row for row in run_folder.read_log(folder / "evaluations.jsonl") if row.get("end_of_training")]
        evaluation = rows[-1] if rows else {}
    results = {name: value for name, value in evaluation.get("results", {}).items() if value is not None}
    log = list(run_folder.read_log(folder / run_folder.LOG))
    return Run(folder, config["args"], code, data, log, results, evaluation.get("rows", {}))


def group_runs(folders: list[Path]) -> dict[str, list[Run]]:
    """Named A, B and so on, in the order of their first runs."""
    groups: dict[str, list[Run]] = {}
    for run in map(read_run, folders):
        group = groups.setdefault(run.setup, [])
        if twins := [other for other in group if other.args["seed"] == run.args["seed"] and other.results]:
            print(f"{run.folder} repeats {twins[0].folder}, with the same seed, so it is left out.")
        else:
            group.append(run)
    return {chr(ord("A") + i): group for i, group in enumerate(groups.values())}


def interval(first: list[float], other: list[float]) -> tuple[float, float]:
    """Welch's 95% interval for the mean of `other` minus the mean of `first`."""
    if not (np.ptp(first) or np.ptp(other)):
        return other[0] - first[0], other[0] - first[0]
    summaries = [(np.mean(side), np.var(side, ddof=1) / len(side), len(side)) for side in (first, other)]
    (mean, variance, n), (other_mean, other_variance, m) = summaries
    freedom = (variance + other_variance) ** 2 / (variance**2 / (n - 1) + other_variance**2 / (m - 1))
    low, high = stats.t.interval(0.95, freedom, other_mean - mean, np.sqrt(variance + other_variance))
    return float(low), float(high)


def scores(group: list[Run], name: str) -> list[float]:
    return [run.results[name] for run in group if name in run.results]


def summary(values: list[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.4g}" if values else ""
    return f"{np.mean(values):.4g} ± {np.std(values, ddof=1):.3g}"


def verdict(first: list[Run], other: list[Run], name: str) -> str:
    before = scores(first, name)
    after = scores(other, name)
    if not (before and after):
        return ""
    split = name.split("_")[0]
    if len({run.rows.get(split, run.data) for run in first + other if run.results}) > 1:
        return "not comparable: evaluated on different rows"
    difference = f"{np.mean(after) - np.mean(before):+.3g}"
    if min(len(before), len(after)) < 2:
        return f"{difference}; can't tell from one seed"
    low, high = interval(before, after)
    conclusion = "higher" if low > 0 else "lower" if high < 0 else "no clear difference, as it includes zero"
    return f"{difference} ({low:+.3g} to {high:+.3g}): {conclusion}"


def print_differences(title: str, first: Run, other: Run) -> None:
    print(f"\n{title}")
    for name in first.flags | other.flags:
        if first.flags.get(name) != other.flags.get(name):
            print(f"  --{name} {other.flags.get(name)}, in place of {first.flags.get(name)}")
    if first.data != other.data:
        now, before = (
            " and ".join(str(run.args[name]) for name in DATA if run.args.get(name)) for run in (other, first)
        )
        print(f"  other examples: those of {now or 'the demo'}, in place of those of {before or 'the demo'}")
    for name in sorted(first.code | other.code):
        old, new = (run.code.get(name, "").splitlines() for run in (first, other))
        changes = [line for line in difflib.unified_diff(old, new, n=0) if line[0] in "+-"][2:]
        if changes:
            more = [f"... and {len(changes) - 30:,} more lines"] if len(changes) > 30 else []
            print("\n    ".join([f"  code of {'the script' if name == 'script' else name}:", *changes[:30], *more]))


def print_table(groups: dict[str, list[Run]]) -> None:
    (first_name, first), *others = groups.items()
    header = ["Score"]
    for name, group in groups.items():
        seeds = sum(bool(run.results) for run in group)
        header.append(f"{name}: mean ± standard deviation of {seeds} seeds" if seeds != 1 else f"{name}: 1 seed")
    header += [f"{name} - {first_name} (95% interval)" for name, _ in others]
    print("\n| " + " | ".join(header) + " |")
    print("|---" * len(header) + "|")
    for score in dict.fromkeys(name for group in groups.values() for run in group for name in run.results):
        cells = [summary(scores(group, score)) for group in groups.values()]
        cells += [verdict(first, group, score) for _, group in others]
        print("| " + " | ".join([score, *cells]) + " |")


def print_comparison(groups: dict[str, list[Run]]) -> None:
    for name, group in groups.items():
        unfinished = " (unfinished, so not in the table: it was stopped, or ended with an error)"
        folders = [f"{run.folder}{'' if run.results else unfinished}" for run in group]
        print(f"{name}: {', '.join(folders)}")
    (first_name, first), *others = groups.items()
    for name, group in others:
        print_differences(f"{name} differs from {first_name} in:", first[0], group[0])
    print_table(groups)
