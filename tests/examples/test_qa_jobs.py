"""Real questions, many questions on one reading, and the pace of the curriculum."""

import json
import random

import pytest
import tiny

import rmt_lm
import rmt_qa

BOS = 2


def loaded(lab, tmp_path, data, *flags):
    args = rmt_qa.parse_args(lab.command("rmt_qa", tmp_path / "run", "--eval_only --data", data, *flags))
    args.val_data = args.data
    return rmt_qa.load_data(args, rmt_lm.build_tokenizer(args), {})[0]["val"], args


def questions(count, rng, words=3):
    return [dict(input=tiny.sentence(rng, words, words) + ".", question="map?", target="yes") for _ in range(count)]


def test_each_question_starts_with_the_models_start_token(lab, tmp_path):
    data, _ = loaded(lab, tmp_path, tiny.write_jsonl(tmp_path / "asked.jsonl", questions(2, random.Random(0))))
    assert data.text(0, 40, [0]).tokens(0, 1) == [BOS]


def test_one_long_question_doesnt_pad_its_batch(lab, tmp_path):
    rng = random.Random(0)
    file = tiny.write_jsonl(tmp_path / "asked.jsonl", questions(7, rng) + questions(1, rng, words=800))
    data, args = loaded(lab, tmp_path, file, "--batch_size 8")
    shapes = [batch.tokens.shape for batch in rmt_qa.fetch(rmt_qa.build_model(args, range(9), {}), data, 1)]
    assert [rows for rows, _ in shapes] == [7, 1] and shapes[0][1] < 20


def test_new_data_is_scored_whole_and_without_the_runs_filler(lab, tmp_path, capsys):
    files = [tiny.write_jsonl(tmp_path / f"{n}.jsonl", questions(n, random.Random(n))) for n in (20, 7)]
    book = f"{lab.data('rmt_lm')}/train.txt"
    out = lab.run("rmt_qa", tmp_path / "run", "--steps 1 --eval_examples 3 --filler", book, "--data", files[0])
    assert "the task is not learned" in capsys.readouterr().err
    tiny.main("rmt_qa", "--eval_only --out", out, "--data", files[1])
    log = capsys.readouterr().err
    assert "kept 7 questions" in log and "filler: " not in log


def test_squads_rows_are_scored_against_every_answer_and_by_file(lab, tmp_path, monkeypatch):
    def row(*answers):
        return dict(id="a", context="red dog.", question="map?", answers=dict(text=answers, answer_start=[0, 0]))

    tiny.write_jsonl(tmp_path / "data/qa1.jsonl", [row("sun", "the Red dog"), row("red milk", "fish")])
    tiny.write_jsonl(tmp_path / "data/qa2.jsonl", [row("sun", "star")])
    monkeypatch.setattr(rmt_qa, "generate", lambda *_, **__: tiny.make_tokenizer("$A").encode(" red dog"))
    results = tiny.results(
        lab.run(
            "rmt_qa",
            tmp_path / "run",
            "--eval_only --data",
            tmp_path / "data/*.jsonl",
            "--val_data",
            tmp_path / "data/*.jsonl",
        )
    )
    assert (results["val_qa1_f1"], results["val_qa2_f1"], results["val_f1"]) == (75, 0, 50)
    assert (results["val_qa1_exact_match"], results["val_qa1_accuracy_no_memory"]) == (50, 0)
    first = json.loads((tmp_path / "run/val_predictions.jsonl").read_text().splitlines()[0])
    assert first["golds"] == ["sun", "the Red dog"]


@pytest.mark.parametrize("memory", ["gated", "associative"])
def test_many_questions_read_the_file_once(memory, lab, tmp_path, capsys, monkeypatch):
    out = lab.run("rmt_qa", tmp_path / "run", f"--memory {memory} --steps 1 --lr 0 --model", lab.model("llama"))
    (tmp_path / "story.txt").write_text(tiny.sentence(random.Random(0), 400, 400))
    asked = [tiny.sentence(random.Random(i), 2, 9) for i in range(5)]
    segments, run = [], rmt_lm.run_backbone
    monkeypatch.setattr(rmt_lm, "run_backbone", lambda *args: segments.append(1) or run(*args))

    def answers(some):
        segments.clear()
        flags = [word for question in some for word in ("--question", question)]
        rmt_qa.main(["--out", str(out), "--max_new_tokens", "3", "--generate", str(tmp_path / "story.txt"), *flags])
        return capsys.readouterr().out.split("\n")[:-1], len(segments)

    together, cost = answers(asked)
    alone = [answers([question]) for question in asked]
    assert together == [line for lines, _ in alone for line in lines] and len(set(together)) > 1
    assert cost < 1.3 * alone[0][1]


def test_generate_answers_each_record(lab, tmp_path, capsys):
    out, rows = (
        lab.run("rmt_qa", tmp_path / "run", "--steps 1 --model", lab.model("llama")),
        questions(3, random.Random(0)),
    )
    flags = ["--max_new_tokens 3 --out", out, "--generate"]
    for row in rows:
        (tmp_path / "story.txt").write_text(row["input"])
        tiny.main("rmt_qa", *flags, tmp_path / "story.txt", "--question", row["question"])
    one_by_one = capsys.readouterr().out
    tiny.main("rmt_qa", *flags, tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert capsys.readouterr().out == one_by_one and one_by_one.count("\n") == 3


def test_a_run_ends_sooner_once_its_questions_are_learned_and_resumes_exactly(lab, tmp_path):
    data = tiny.write_jsonl(tmp_path / "asked.jsonl", questions(30, random.Random(0)))
    flags = ["--hurry 3 --steps 80 --schedule linear --curriculum 1 2 --data", data]
    whole = lab.run("rmt_qa", tmp_path / "whole", *flags)
    last = tiny.checkpoint(whole)
    assert 22 < last["step"] < 60 and last["step"] + last["ahead"] == 80 and tiny.results(whole)["val_accuracy"] == 100
    with tiny.stopping_at(last["step"] - 3):
        lab.run("rmt_qa", tmp_path / "parts", *flags)
    tiny.assert_same_weights(whole, lab.run("rmt_qa", tmp_path / "parts", *flags))
    unlearned = lab.run("rmt_qa", tmp_path / "unlearned", *flags, "--steps 30 --lr 0")
    assert tiny.checkpoint(unlearned)["step"] == 30
