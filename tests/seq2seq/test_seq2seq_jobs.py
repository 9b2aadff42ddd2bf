"""Summaries, dialogue, gaps, and scores that are in the references' own form."""

import random

import pytest
import sacrebleu
import tiny
import transformers
from rouge_score.rouge_scorer import RougeScorer

import seq2seq_pretrain

SCRIPT = "seq2seq_pretrain"


def text_scores(outputs, references, out):
    return seq2seq_pretrain.text_scores(outputs, [["a source", *texts] for texts in references], out)


def loaded(lab, tmp_path, rows, *flags):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    args = seq2seq_pretrain.parse_args([*lab.command(SCRIPT, tmp_path / "run", "--data", data), *flags])
    tokenizer = seq2seq_pretrain.build_tokenizer(args, {})
    return seq2seq_pretrain.load_data(args, tokenizer)[0], tokenizer


@pytest.mark.parametrize("count", [1, 3])
def test_bleu_and_rouge_are_the_libraries_on_the_predictions_file(count, lab, tmp_path, monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(
        seq2seq_pretrain, "translate", lambda _, __, sources, **___: [tiny.sentence(rng) for _ in sources]
    )
    rows = [dict(text=tiny.sentence(rng, 4), summary=[tiny.sentence(rng) for _ in range(count)]) for _ in range(12)]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    flags = ["--steps 1 --eval_examples 9 --target_list references --val_data", data]
    out = lab.run(SCRIPT, tmp_path / "run", *flags)
    lines, results = (out / "val_predictions.txt").read_text().splitlines(), tiny.results(out)
    references = [row["summary"] for row in rows[:9]]
    assert results["val_bleu"] == pytest.approx(sacrebleu.corpus_bleu(lines, [*zip(*references, strict=True)]).score)
    for name in ("rouge1", "rouge2", "rougeL"):
        scorer = RougeScorer([name], use_stemmer=True)
        pairs = zip(lines, references, strict=True)
        best = [max(scorer.score(gold, line)[name].fmeasure for gold in golds) for line, golds in pairs]
        assert results[f"val_{name}"] == pytest.approx(100 * sum(best) / 9)
    assert results["val_rouge1"] > 5 and results["val_bleu"] > 0


@pytest.mark.parametrize(
    "tokenised, plain",
    [
        ("sun@@ light road@@ map a b c", "sunlight roadmap a b c"),
        ("it isn &apos;t a well @-@ lit &amp; wide road .", "it isn't a well-lit & wide road."),
    ],
)
def test_tokenised_references_are_scored_as_words(tokenised, plain, tmp_path):
    ours, theirs = (text_scores([text.replace("road", "way")], [[text]], tmp_path) for text in (tokenised, plain))
    assert ours == theirs and 0 < ours["bleu"] < 100


def test_rouge_in_any_script_and_sentence_by_sentence(tmp_path):
    assert text_scores(["the dogs ran"], [["a cat", "dog ran the"]], tmp_path)["rouge1"] == 100  # with stemming
    for output, reference in [
        ("кот спит", "кот ест"),
        ("ο σκύλος", "ο γάτος"),
        ("猫睡", "猫吃"),
        ("बिल्ली सोती", "बिल्ली खाती"),
    ]:
        assert text_scores([output], [[reference]], tmp_path)["rouge1"] == 50
    lines = ["Ann left early.", "Bob stayed at home."]
    scores = text_scores([" ".join(lines[::-1])], [["\n".join(lines)]], tmp_path)
    stock = RougeScorer(["rougeL", "rougeLsum"], use_stemmer=True).score("\n".join(lines), "\n".join(lines[::-1]))
    assert [scores[name] for name in stock] == pytest.approx([100 * score.fmeasure for score in stock.values()])


def test_a_list_is_not_guessed_at(lab, tmp_path):
    rows = [dict(source=[word, "dog"], target=["sun", "", None, "map"]) for word in tiny.WORDS]
    with pytest.raises(seq2seq_pretrain.UserError, match="--source_list turns .* --source_list parts"):
        loaded(lab, tmp_path, rows)
    with pytest.raises(seq2seq_pretrain.UserError, match="--target_list references .* --target_list parts"):
        loaded(lab, tmp_path, rows, "--source_list", "parts")
    for kinds, joint, targets in [("parts parts", " ", ["sun map"]), ("turns references", " | ", ["sun", "map"])]:
        data, _ = loaded(lab, tmp_path, rows, *"--source_list {} --target_list {}".format(*kinds.split()).split())
        ((source, *references),) = data["val"].texts
        assert source == f"{source.split()[0]}{joint}dog" and references == targets


def test_a_row_for_each_reference_is_one_line(lab, tmp_path):
    rows = [dict(source=source, target=target) for source in ("red", "dog") for target in ("sun", "map", "tree")]
    scored = tiny.write_jsonl(tmp_path / "scored.jsonl", rows)
    data, _ = loaded(lab, tmp_path, [dict(source="milk", target="road")], "--val_data", scored)
    assert data["val"].texts == [["red", "sun", "map", "tree"], ["dog", "sun", "map", "tree"]]


def test_losing_over_a_tenth_of_the_pairs_to_their_length_is_refused(lab, tmp_path):
    rows = [dict(source=f"{word} " * (3 if i % 4 else 30), target="sun") for i, word in enumerate(tiny.WORDS)]
    with pytest.raises(seq2seq_pretrain.UserError, match="too long, and would be dropped: .*--truncate_sources"):
        loaded(lab, tmp_path, rows, "--max_length", "20")


def test_pairs_in_a_text_file_are_not_taken_for_plain_text(lab, tmp_path):
    (tmp_path / "pairs.txt").write_text("".join(f"{word} dog\t{word.upper()}\n" for word in tiny.WORDS))
    flags = ["--steps 1 --data", tmp_path / "pairs.txt"]
    with pytest.raises(SystemExit, match="looks like pairs: pass --suffixes 0 1"):
        tiny.main(SCRIPT, *flags, "--size tiny --out", tmp_path / "run")
    assert "val_exact_match" in tiny.results(lab.run(SCRIPT, tmp_path / "run", *flags, "--suffixes 0 1"))


def test_a_long_dialogue_loses_its_start_and_fits_a_budget_of_max_length(lab, tmp_path):
    rows = [dict(context=["red " * 30, f"{word} dog", "sun map"], response="yes no") for word in tiny.WORDS]
    flags = "--truncate_sources --max_length 24 --max_tokens 24 --source_prefix".split()
    data, tokenizer = loaded(lab, tmp_path, rows, *flags, "tree: ")
    assert len(data["train"].lengths) == 15 and (data["train"].lengths.sum(1) == 24).all()
    for source in (data["train"].get(0, None)[0], data["val"].sources[0]):
        text = tokenizer.decode(source)
        assert text.startswith("tree:") and text.endswith(" dog | sun map</s>")


def test_recomputation_changes_nothing_but_the_work(lab, tmp_path, monkeypatch):
    block, calls = transformers.models.t5.modeling_t5.T5LayerFF, []
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda *args: calls.append(1) or forward(*args))
    plain, before = lab.run(SCRIPT, tmp_path / "plain"), len(calls)
    tiny.assert_same_weights(plain, lab.run(SCRIPT, tmp_path / "again", "--recompute"))
    assert len(calls) == 2 * before + 6 * 4  # updates x layers


@pytest.mark.hub
def test_gaps_are_filled_as_stock_t5_fills_them(hub, tmp_path, capsys):
    name, line = hub("google-t5/t5-small"), "The <extra_id_0> walks in <extra_id_1> park."
    (tmp_path / "gaps.txt").write_text(line + "\n")
    flags = ["--num_beams 1 --max_new_tokens 8 --model", name, "--out", tmp_path / "run"]
    tiny.main(SCRIPT, *flags, "--generate", tmp_path / "gaps.txt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    output = stock.generate(**tokenizer(line, return_tensors="pt"), max_new_tokens=8)[0]
    expected = tokenizer.decode(output[output > 1])
    assert capsys.readouterr().out == expected + "\n" and expected.startswith("<extra_id_0>")


def test_the_length_cap_fits_the_training_targets_and_is_counted(lab, tmp_path, capsys):
    rows = [dict(source=word, target="red dog " * 40) for word in tiny.WORDS]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = ["--model", lab.model("t5"), "--data", data, "--out", tmp_path / "run", "--num_beams 1 --steps 8 --lr 0.01"]
    tiny.main("seq2seq_pretrain", *flags)
    assert len((tmp_path / "run/val_predictions.txt").read_text().split()) >= 80
    assert "1 of 1 outputs reached their length cap" in capsys.readouterr().err


def test_one_line_that_starts_with_a_block_is_no_sign_of_pieces():
    references = ["\u2581 is a block", "red dog", "red sun"]
    assert seq2seq_pretrain.as_scored(references, [["", text] for text in references])[0] == references


def test_generate_gives_a_line_for_each_row_of_a_table_with_no_header(lab, tmp_path, capsys):
    (tmp_path / "pairs.tsv").write_text("".join(f"{word}\t{word}\n" for word in tiny.WORDS))
    out = lab.run("seq2seq_pretrain", tmp_path / "run", "--steps 1 --suffixes 0 1 --data", tmp_path / "pairs.tsv")
    outputs = []
    for name in ("new.txt", "new.tsv"):
        (tmp_path / name).write_text("red\nyes, dog\nno, sun\n")
        tiny.main("seq2seq_pretrain", "--out", out, "--generate", tmp_path / name)
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
