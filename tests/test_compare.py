"""`python docs/plot.py curves` says whether a change helped."""

from pathlib import Path

import numpy as np
import pytest
import tiny
from scipy import stats

import compare
import plot

SCRIPT = "rmt_lm"


@pytest.fixture(scope="module")
def baseline(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    return [lab.run(SCRIPT, folder / str(seed), f"--seed {seed}") for seed in range(3)]


def printed(capsys, *runs):
    capsys.readouterr()
    plot.main(["curves", *map(str, runs), "--picture", "mine.png"])
    assert Path("mine.png").exists()
    text = capsys.readouterr().out
    return text, next(line for line in text.splitlines() if line.startswith("| val_loss |"))


def test_the_interval_is_scipys():
    first, other = [71.0, 74.5, 73.0], [75.0, 79.0, 76.5, 80.0]
    expected = stats.ttest_ind(other, first, equal_var=False).confidence_interval(0.95)
    assert compare.interval(first, other) == pytest.approx(tuple(expected))
    assert compare.interval([1.0, 1.0], [3.0, 3.0]) == (2, 2)


def test_groups_that_differ_only_in_logging_arent_called_different(baseline, lab, capsys):
    others = [lab.run(SCRIPT, str(seed), f"--seed {seed} --log_every 2") for seed in range(3)]
    text, row = printed(capsys, *baseline, *others)
    losses = [tiny.results(run)["val_loss"] for run in baseline]
    assert row.count(f"{np.mean(losses):.4g} ± {np.std(losses, ddof=1):.3g}") == 2 and "includes zero" in row
    assert "--log_every 2, in place of 1" in text and text.count("3 seeds") == 2 and "higher" not in text


def test_a_change_of_the_code_is_shown_and_judged(baseline, lab, tmp_path, capsys):
    hacked = tiny.hack(SCRIPT, tmp_path, ('= lr * group.get("scale", 1)', "= 0.0"), name="mine")
    for seed in range(2):
        hacked.main(lab.command(SCRIPT, str(seed), f"--seed {seed}"))
    text, row = printed(capsys, *baseline, "0", "1")
    assert '+            group["lr"] = 0.0' in text and row.endswith("higher |")
    assert "can't tell from one seed" in printed(capsys, *baseline, "0")[1]


def test_each_run_has_the_scores_of_its_own_data_and_other_rows_are_named(baseline, lab, capsys):
    other = tiny.write_data(Path("other"), SCRIPT, seed=1)
    own = tiny.results(lab.run(SCRIPT, "run", "--data", other))["val_loss"]
    tiny.main(SCRIPT, "--eval_only --out run --val_data", f"{lab.data(SCRIPT)}/valid.txt")
    with tiny.stopping_at(2):
        lab.run(SCRIPT, "stopped", "--seed 7")
    text, row = printed(capsys, *baseline, "stopped", "run")
    assert f"| {own:.4g} |" in row and "evaluated on different rows" in row
    assert "other examples" in text and "stopped (unfinished" in text and "3 seeds" in text
