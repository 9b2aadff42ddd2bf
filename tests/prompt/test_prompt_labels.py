"""Labels as people write them."""

import json
from pathlib import Path

import pytest
import tiny

import prompt_t5_ddp

SCRIPT = "prompt_t5_ddp"


def table(path, labels):
    Path(path).parent.mkdir(exist_ok=True)
    lines = [f'{path} {tiny.WORDS[i % 16]} {i},"{label}"\n' for i, label in enumerate(labels)]
    Path(path).write_text("text,label\n" + "".join(lines))
    return path


def labels_of(out):
    return set(tiny.checkpoint(out)["extra"]["table"]["labels"])


@pytest.mark.parametrize("classes", ["ranked", "written"])
@pytest.mark.parametrize("one, same, other", [("Mb", "MB", "kB"), ("7.0", "7.00", "08.1")])
def test_every_merge_is_listed_and_a_flag_keeps_labels_apart(one, same, other, classes, lab, capsys):
    flags = [f"--steps 1 --classes {classes} --data", table("rows.csv", [one] * 4 + [same] * 3 + [other] * 2)]
    assert labels_of(lab.run(SCRIPT, "merged", *flags)) == {one, other}
    assert f"{one!r} (4 rows) and {same!r} (3 rows) count as one class" in capsys.readouterr().err
    assert labels_of(lab.run(SCRIPT, "apart", *flags, "--exact_labels")) == {one, same, other}
    assert "count as one class" not in capsys.readouterr().err
    (found,) = prompt_t5_ddp.classify(*prompt_t5_ddp.load("apart"), "red")
    assert len(set(found["probabilities"].values())) == 3


@pytest.mark.parametrize(
    "labels, is_mixed",
    [
        *((["a", "b", f"a{mark}b"], True) for mark in ("|", "#", " + ", " ", "::", "/")),
        (["['a']", "['b']", "['a', 'b']"], True),
        (["a#b", "b#a"], True),
        (["card lost", "card stolen", "non-urgent", "urgent"], False),
    ],
)
def test_several_labels_in_a_cell_are_noticed_whatever_the_separator(labels, is_mixed, capsys):
    prompt_t5_ddp.warn_of_odd_labels("label", labels, is_numeric=False)
    assert ("several labels in a cell" in capsys.readouterr().err) == is_mixed


def test_a_metric_that_is_undefined_on_the_validation_rows_picks_no_weights(lab, capsys):
    table("data/train.csv", ["good"] * 12 + ["bad"] * 2)
    table("data/valid.csv", ["good"] * 4)
    out = lab.run(SCRIPT, "run", "--data data --classes ranked --eval_every 1 --lr 1")
    assert "accuracy picks the best weights" in capsys.readouterr().err
    assert tiny.checkpoint(out)["best"] == pytest.approx(max(tiny.column(out, "val_accuracy")), abs=0.01)
    assert tiny.checkpoint(out)["best"] > 1


def test_rows_of_unequal_length_are_refused_with_a_line_that_mends_them(lab):
    import pandas

    Path("rows.csv").write_text("good;'red; dog'\nbad;'sun'\ngood;'map; tree'\nbad;'fish; book'\n")
    flags = "--label_field 0 --text_fields 1 --steps 1 --data"
    with pytest.raises(SystemExit, match="rows.csv:1 has 3 cells, and line 2 has 2") as refusal:
        lab.run(SCRIPT, "run", flags, "rows.csv")
    exec(str(refusal.value).split("`")[1], dict(pandas=pandas))
    assert "red; dog" in (lab.run(SCRIPT, "run", flags, "fixed.csv") / "train_predictions.jsonl").read_text()


def test_a_row_with_no_text_keeps_its_id(lab, capsys):
    lab.run(SCRIPT, "run", "--steps 1 --data", table("rows.csv", ["good", "bad"] * 3))
    Path("new.csv").write_text("id,text\n7,red\n8,\n")
    tiny.main(SCRIPT, "--out run --generate new.csv --probabilities")
    assert json.loads(capsys.readouterr().out.splitlines()[1]) == dict(label=None, id="8")
