"""Summaries, dialogue, gaps, and scores that are in the references' own form."""

import random

import pytest
import sacrebleu
import tiny
import transformers
from rouge_score.rouge_scorer import RougeScorer

import seq2seq_pretrain
from nanokit.prepare import vocabulary
from nanokit.score.texts import text_scores

SCRIPT = "seq2seq_pretrain"


def loaded(lab, tmp_path, rows, *flags):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    args = seq2seq_pretrain.parse_args([*lab.command(SCRIPT, tmp_path / "run", "--data", data), *flags])
    tokenizer = vocabulary.build_tokenizer(args, {})
    return seq2seq_pretrain.load_data(args, tokenizer), tokenizer


@pytest.mark.parametrize("count", [1, 3])
def test_bleu_and_rouge_are_the_libraries_on_the_predictions_file(count, lab, tmp_path, monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(vocabulary, "decode", lambda _, outputs, sources: [tiny.sentence(rng) for _ in outputs])
    rows = [dict(text=tiny.sentence(rng), summary=[tiny.sentence(rng) for _ in range(count)]) for _ in range(12)]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    flags = ["--steps 1 --eval_examples 9 --data", data, "--val_data", data]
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


def test_scores_are_of_the_references_own_form(tmp_path, capsys):
    assert text_scores(["- a - b"], ["- a\n- b"], tmp_path)["exact_match"] == 100
    marked = text_scores(["sun@@ light road@@ map a b c"], ["sun@@ light road@@ side a b c"], tmp_path)
    assert marked == text_scores(["sunlight roadmap a b c"], ["sunlight roadside a b c"], tmp_path)
    assert "@@ marks" in capsys.readouterr().err
    assert text_scores(["the dogs ran"], [["a cat", "dog ran the"]], tmp_path)["rouge1"] == 100  # with stemming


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
