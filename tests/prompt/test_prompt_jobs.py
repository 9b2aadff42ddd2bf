"""A few examples, free text, many labels, and tables that are not what they seem."""

import pytest
import tiny
import torch
from test_prompt import SCRIPT, build, collate, examples

import prompt_t5_ddp as dpt


def table(tmp_path, labels):
    rows = [dict(text=f"{tiny.WORDS[i % 16]} {i}", label=label) for i, label in enumerate(labels)]
    return tiny.write_jsonl(tmp_path / "table.jsonl", rows)


def loaded(lab, tmp_path, labels):
    args = dpt.parse_args(lab.command(SCRIPT, tmp_path / "run", "--data", table(tmp_path, labels)))
    return dpt.load_data(args, tiny.make_tokenizer("$A </s>"), {})


def test_with_few_rows_all_are_trained_on_and_the_last_weights_are_kept(lab, tmp_path, capsys):
    flags = ["--model", lab.model("t5"), "--data", table(tmp_path, ["red", "dog"] * 8), "--out", tmp_path / "run"]
    tiny.main(SCRIPT, *flags, "--lr 0 --batch_size 2")  # no validation is better than the first
    assert "train: kept 16," in capsys.readouterr().err
    assert tiny.checkpoint(tmp_path / "run", "best.pt")["step"] == dpt.FEW_ROWS_STEPS
    written = [(tmp_path / "run" / name).read_text() for name in ("results.json", "metrics.jsonl", "export/README.md")]
    assert all("train_accuracy" in text and "val_" not in text for text in written)
    tiny.main(SCRIPT, "--eval_only --out", tmp_path / "run", "--val_data", table(tmp_path / "other", ["red"] * 3))
    assert "val_accuracy" in tiny.results(tmp_path / "run")
    with tiny.stopping_at(30):
        tiny.main(SCRIPT, *flags, "--restart --classes ranked")
    assert tiny.checkpoint(tmp_path / "run", "best.pt")["step"] == 30


def test_free_text_is_chosen_by_f1_and_may_be_longer_than_any_target(lab, tmp_path, capsys, monkeypatch):
    out = lab.run(SCRIPT, tmp_path / "run", "--steps 1")
    assert tiny.checkpoint(out)["extra"]["table"]["metrics"][0] == "token_f1"
    (tmp_path / "in.txt").write_text("red\n")
    limits = []
    monkeypatch.setattr(dpt.PromptT5, "generate", lambda _, tokens, mask, limit, *rest: limits.append(limit) or tokens)
    for flags in ([], ["--max_target_length 300"]):
        tiny.main(SCRIPT, "--out", out, "--generate", tmp_path / "in.txt", *flags)
    assert limits == [16, 300]


def test_a_label_of_two_lines_is_printed_on_one(lab, tmp_path, capsys):
    out = lab.run(SCRIPT, tmp_path / "run", "--steps 1 --data", table(tmp_path, ["very\ngood", "very\nbad"] * 4))
    (tmp_path / "in.txt").write_text("red\ndog\nsun\n")
    tiny.main(SCRIPT, "--out", out, "--generate", tmp_path / "in.txt")
    assert [line[:5] for line in capsys.readouterr().out.splitlines()] == ["very "] * 3


@pytest.mark.parametrize(
    "labels, message",
    [
        ([f"{i / 7:.3f}" for i in range(30)], "holds scores, but this is no regression"),
        (["red", "dog", "red|dog"] * 5, "has several labels in a cell"),
    ],
)
def test_scores_and_mixes_of_labels_are_named(labels, message, lab, tmp_path, capsys):
    loaded(lab, tmp_path, labels)
    assert message in capsys.readouterr().err


def test_ranking_many_labels_keeps_few_logits(lab):
    model = build(lab, "-el 2")
    tree = dpt.label_tree([[5 + k, 5 + k % 7, 1] for k in range(100)], model)
    batch, kept = collate(examples(*[(5, 2)] * 8), model.lm), []
    encoded = model.encode(batch.source, batch.mask)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        ours = model.label_likelihoods(tree, encoded)
    assert sum(shape[:-1].numel() for shape in kept if shape[-1] == 384) <= 256  # of 1,608 rows
    stock = dpt.likelihoods_one_by_one(model, tree, encoded)
    both = [(x, torch.autograd.grad(x.sum(), model.factors[0], retain_graph=True)) for x in (ours, stock)]
    torch.testing.assert_close(*both, atol=1e-3, rtol=1e-4)


def examples_of(lab, tmp_path, rows, *flags):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    args = dpt.parse_args(lab.command(SCRIPT, tmp_path / "run", "--eval_only --data", file, *flags))
    tokenizer = tiny.make_tokenizer("$A </s>")
    return dpt.load_data(args, tokenizer, {})[0].scored["val"]["table"], tokenizer


def test_the_longest_field_is_cut_first(lab, tmp_path):
    rows = [dict(passage=f"{word} " * 99, question=f"{word}?", answer=word) for word in tiny.WORDS]
    examples, tokenizer = examples_of(lab, tmp_path, rows, "--max_source_length 40")
    assert tokenizer.decode(examples[0].source_ids).split()[-3:] == ["red", "question:", "red?</s>"]
    assert len(examples[0].source_ids) == 40


def test_the_first_of_squads_answers_is_trained_on_and_all_are_right(lab, tmp_path):
    rows = [dict(question=word, answers=dict(text=["red", "a red dog"], answer_start=[2, 0])) for word in tiny.WORDS]
    (first, *_), _ = examples_of(lab, tmp_path, rows, "--label_field answers")
    assert (first.target, first.golds) == ("red", ["red", "a red dog"])


@pytest.mark.parametrize("said, right", [("8", 1), ("8.0", 1), ("80", 0)])
def test_a_whole_number_is_right_with_or_without_its_point(said, right):
    task, example = dpt.Task("", [], [], []), dpt.Example("", "", ["8.0"])
    assert dpt.measure("exact_match", task, [said], [example]) == right


@pytest.mark.parametrize("empty", ["", None, float("nan")])
def test_a_row_with_no_text_gets_no_label(empty, lab, tmp_path):
    out = lab.run(SCRIPT, tmp_path / "run", "--steps 1 --data", table(tmp_path, ["good", "bad"] * 5))
    model, tokenizer = dpt.load(out)
    for rows in ([dict(text=empty, id=1)], [dict(text=empty, id=1), dict(text="red", id=2)]):
        first, *_ = dpt.classify(model, tokenizer, rows)
        assert first == dict(label=None, probabilities={}, id=1)
