"""Exit 0 means right: the same data gets the same score, and nothing that is scored was trained on."""

import importlib
import random

import pytest
import tiny
from test_data import records

each_script = pytest.mark.parametrize("script", tiny.SCRIPTS)


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [tiny.sentence(rng, 6, 9) for _ in range(count)]


@pytest.mark.parametrize("as_folder", [False, True])
@each_script
def test_a_file_is_scored_whole_with_a_run_or_without(script, as_folder, lab, tmp_path):
    file = next(tiny.write_data(tmp_path / "data", script, train=40, seed=5).glob("train.*"))
    next(file.parent.glob("valid.*")).unlink()
    data = ["--eval_only --data", file.parent if as_folder else file]
    without = tiny.main(script, *lab.command(script, tmp_path / "none", *data))
    unmoved = lab.run(script, tmp_path / "run", "--steps 1 --lr 0")
    assert tiny.main(script, "--out", unmoved, *data)["val_loss"] == pytest.approx(without["val_loss"], rel=1e-4)


@pytest.mark.parametrize("source", ["run", "export"])
@pytest.mark.parametrize("script", ["rmt_qa", *tiny.SCRIPTS[1:]])  # those that hold out records
def test_a_new_run_isnt_scored_on_what_its_start_trained_on(script, source, lab, tmp_path):
    old, more, other = (records(script, sentences(60, seed)) for seed in range(3))
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", old)
    lab.run(script, tmp_path / "run", "--steps 1 --data", file)
    if source == "export":
        tiny.main(script, "--out", tmp_path / "run", "--export", tmp_path / "export")
    start = ["--steps 1 --init_from", tmp_path / source, "--data"]
    if source == "export" and script != "prompt_t5_ddp":  # the export is then the base
        start = ["--model None", *start]
    lab.run(script, tmp_path / "same", *start, file)
    lab.run(script, tmp_path / "other", *start, tiny.write_jsonl(tmp_path / "other.jsonl", other))
    grown = tiny.write_jsonl(tmp_path / "grown.jsonl", old + more)
    with pytest.raises(SystemExit, match="may have been trained on: name the data to evaluate with --val_data"):
        lab.run(script, tmp_path / "grown", *start, grown)
    lab.run(script, tmp_path / "grown", *start, grown, "--val_data", tmp_path / "other.jsonl")


def test_nor_is_it_on_a_corpus_that_has_grown_at_its_start(lab, tmp_path, script="rmt_lm"):
    old, more = ("\n".join(sentences(100, seed)) + "\n" for seed in range(2))
    for name, text in dict(old=old, appended=old + more, prepended=more + old).items():
        (tmp_path / f"{name}.txt").write_text(text)
    start = ["--steps 1 --init_from", lab.run(script, tmp_path / "run", "--steps 1 --data", tmp_path / "old.txt")]
    lab.run(script, tmp_path / "appended", *start, "--data", tmp_path / "appended.txt")
    with pytest.raises(SystemExit, match="may have been trained on"):
        lab.run(script, tmp_path / "prepended", *start, "--data", tmp_path / "prepended.txt")


def test_tokens_that_are_scored_are_not_trained_on(lab, tmp_path, capsys):
    rows = [dict(input_ids=list(range(10 + i, 40 + i))) for i in range(9)]
    for name, end in dict(clean=6, leaky=8).items():
        tiny.write_jsonl(tmp_path / name / "train.jsonl", rows[:end])
        tiny.write_jsonl(tmp_path / name / "valid.jsonl", rows[6:])
        lab.run("rmt_lm", tmp_path / f"{name}-run", "--steps 2 --data", tmp_path / name)
    tiny.assert_same_weights(tmp_path / "clean-run", tmp_path / "leaky-run")
    assert "dropped 2 passages" in capsys.readouterr().err


@pytest.mark.parametrize("flag", "--data --val_data --init_from --export --resume --out --model --datasets".split())
def test_an_unset_variable_is_refused(flag):
    with pytest.raises(SystemExit, match=f"{flag}.*its value is empty"):
        importlib.import_module("prompt_t5_ddp").main(["--steps", "1", flag, ""])


def test_a_limit_for_another_kind_of_data_is_refused(lab, tmp_path):
    with pytest.raises(SystemExit, match="--eval_examples is not for this kind of data, which takes --eval_tokens"):
        lab.run("rmt_lm", tmp_path, "--eval_examples 3")
    lab.run("rmt_lm", tmp_path, "--eval_tokens 3")
