"""No example is on both sides of a split, and the cache is never stale."""

import random
import shutil

import pytest
import tiny

import readers

FIELDS = dict(rmt_qa=("question", "target"), seq2seq_pretrain=("source", "target"), moe_sft=("prompt", "completion"))


def records(script, inputs):
    asked, answer = FIELDS.get(script, ("text", "label"))
    context = dict(input="red dog.") if script == "rmt_qa" else {}
    return [context | {asked: text, answer: tiny.sentence(random.Random(text), 3, 5)} for text in inputs]


@pytest.mark.parametrize("script", ["rmt_qa", *tiny.SCRIPTS[1:]])
def test_rows_that_are_scored_are_not_trained_on(script, lab, tmp_path, capsys):
    for name, end in dict(clean=7, leaky=13).items():
        for split, words in dict(train=tiny.WORDS[:end], valid=tiny.WORDS[7:11], test=tiny.WORDS[11:]).items():
            tiny.write_jsonl(tmp_path / name / f"{split}.jsonl", records(script, words))
        lab.run(script, tmp_path / f"{name}-run", "--steps 2 --data", tmp_path / name)
    tiny.assert_same_weights(tmp_path / "clean-run", tmp_path / "leaky-run")
    assert "dropped 6 of 13 examples" in capsys.readouterr().err
    tiny.write_jsonl(tmp_path / "leaky/train.jsonl", records(script, tiny.WORDS[8:12]))
    with pytest.raises(SystemExit, match="all of the training data is also in the validation or test data"):
        lab.run(script, tmp_path / "none-left", "--data", tmp_path / "leaky")


def test_passages_that_are_scored_are_not_trained_on(lab, tmp_path):
    lines = [tiny.sentence(random.Random(i), 15, 20) + "\n" for i in range(9)]
    for name, end in dict(clean=6, leaky=8).items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.txt").write_text("".join(lines[:end]))
        (tmp_path / name / "valid.txt").write_text("".join(lines[6:]))
        lab.run("rmt_lm", tmp_path / f"{name}-run", "--steps 2 --data", tmp_path / name)
    tiny.assert_same_weights(tmp_path / "clean-run", tmp_path / "leaky-run")
    with pytest.raises(SystemExit, match="all of the training data is also"):
        lab.run("rmt_lm", tmp_path / "same", "--val_data", f"{lab.data('rmt_lm')}/train.txt")


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_a_restart_reads_no_data_file(script, lab, tmp_path, monkeypatch):
    lab.run(script, tmp_path, "--steps 1")
    monkeypatch.setattr(readers, "read_blocks", None)
    assert tiny.checkpoint(lab.run(script, tmp_path, "--steps 2"))["step"] == 2


def test_the_cache_is_shared_but_never_stale_or_cut(lab, tmp_path, capsys):
    data = tiny.write_data(tmp_path / "data", "rmt_lm")

    def tokenises(*flags, main=lambda argv: tiny.main("rmt_lm", *argv)):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        main(lab.command("rmt_lm", tmp_path / "run", "--steps 1 --data", data, "--cache_dir", data / "tokens", *flags))
        return "tokenising" in capsys.readouterr().err

    assert tokenises() and not tokenises("--lr 0.5")
    (file,) = data.glob("tokens/*.tokens")
    file.write_bytes(file.read_bytes()[:-40])
    assert tokenises() and tokenises("--tokenizer", lab.model("t5"))
    assert tokenises(main=tiny.hack("rmt_lm", tmp_path, ('line + "\\n" for path', 'line + " " for path')).main)
    tiny.write_data(data, "rmt_lm", seed=1)
    assert tokenises()
