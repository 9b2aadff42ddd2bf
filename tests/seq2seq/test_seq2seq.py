"""Token-batched training against plain formulas, sacrebleu's command line and the stock model."""

import gzip
import itertools
import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import seq2seq_pretrain as s2s
from readers import encode
from seq2seq_pretrain import build_tokenizer, demo_splits

SCRIPT = "seq2seq_pretrain"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def write_pairs(folder, **splits):
    folder.mkdir(exist_ok=True)
    for split, pairs in splits.items():
        for suffix, lines in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
            (folder / f"{split}.{suffix}").write_text("".join(line + "\n" for line in lines))
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that has nearly learned to write its input in capitals, from two text files alone."""
    folder, rng = tmp_path_factory.mktemp("capitals"), random.Random(0)
    pairs = [(text, text.upper()) for text in (tiny.sentence(rng, 2, 6) for _ in range(2060))]
    awkward = [("", "BLANK"), ("red dog " * 30, "RED DOG " * 30)]
    write_pairs(folder / "data", train=pairs[60:], valid=pairs[:30], test=pairs[30:60] + awkward)
    flags = "--suffixes de en --size tiny --steps 120 --max_tokens 400 --max_length 24 --device cpu"
    tiny.main(SCRIPT, flags, "--data", folder / "data", "--out", folder / "run")
    return folder


@pytest.mark.parametrize("family", ["t5", "flan", "bart", "m2m_100"])
def test_loss_equals_a_plain_formula(lab, tmp_path, family):
    args = s2s.parse_args(
        lab.command(SCRIPT, tmp_path, "--model", lab.model(family), "--temperature 0.7 --label_smoothing 0.2")
    )
    model = s2s.build_model(args, s2s.build_config(args, {}), build_tokenizer(args, {}), {}).eval()
    stock, rng = AutoModelForSeq2SeqLM.from_pretrained(lab.model(family)), np.random.default_rng(0)
    pairs = [(rng.integers(5, 300, s), rng.integers(5, 300, t)) for s, t in [(3, 9), (8, 2), (5, 5)]]
    plain = smoothed = 0
    for source, target in pairs:
        logp = (0.7 * stock(torch.tensor(source)[None], labels=torch.tensor(target)[None]).logits[0]).log_softmax(-1)
        plain = plain - logp[range(len(target)), target].sum()
        smoothed = smoothed - 0.8 * logp[range(len(target)), target].sum() - 0.2 * logp.mean(-1).sum()
    torch.testing.assert_close(model(model.collate(pairs)), plain)
    model.training = True  # smoothing, but no dropout
    loss = model(model.collate(pairs))
    (loss + smoothed).backward()
    torch.testing.assert_close(loss, smoothed)
    torch.testing.assert_close(tiny.gradients(model.lm), tiny.gradients(stock), rtol=1e-3, atol=1e-4)


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 100), st.integers(1, 100)), min_size=1), st.integers(200, 900), st.integers(0, 3)
)
def test_an_epoch_has_each_pair_once_within_the_padded_budget(lengths, budget, epoch):
    lengths = np.array([*lengths, (100, 100), (10, 10), (10, 10), (10, 10), (100, 100)])
    batches = s2s.TokenBatches(lengths, budget, seed=0)
    members = [batches[epoch * len(batches) + i] for i in range(len(batches))]
    assert sorted(np.concatenate(members)) == list(range(len(lengths)))
    assert all(len(rows) * lengths[rows].max(0).sum() <= budget for rows in members)


def test_little_padding_and_new_members_each_epoch():
    rng = np.random.default_rng(0)
    source = rng.poisson(15, 30_000) + 2
    lengths = np.stack([source, (source + rng.integers(-4, 5, len(source))).clip(2)], axis=1)
    batches = s2s.TokenBatches(lengths, 2048, seed=0)
    first, second = ([batches[e * len(batches) + i] for i in range(len(batches))] for e in (0, 1))
    assert lengths.sum() / sum(len(rows) * lengths[rows].max(0).sum() for rows in first) > 0.97
    assert len({frozenset(rows) for rows in first} & {frozenset(rows) for rows in second}) < 0.05 * len(batches)


@seeded
@given(st.integers(1, 600), st.integers(0, 99))
def test_span_corruption_can_be_undone(length, seed):
    tokens, args = np.arange(length), s2s.Args(noise_density=0.15, mean_span=3.0)
    source, target = s2s.corrupt(tokens, -1 - np.arange(100), np.random.default_rng(seed), args)
    spans = {part[0]: part[1:] for part in np.split(target, np.flatnonzero(target < 0))[1:]}
    assert np.array_equal(np.concatenate([spans.get(token, [token]) for token in source]), tokens)
    assert all(map(len, spans.values())) and not any(a < 0 and b < 0 for a, b in itertools.pairwise(source))
    hidden = (target >= 0).sum()
    assert abs(hidden - 0.15 * length) <= 1 and abs(len(spans) - hidden / 3) <= 1


def test_pretraining_then_fine_tuning(tmp_path):
    (tmp_path / "text.txt").write_text("red dog sun map tree fish book rain " * 1000)  # one long line
    flags = ["--size tiny --max_tokens 128 --steps 30 --eval_every 10 --device cpu --data", tmp_path / "text.txt"]
    tiny.main(SCRIPT, *flags, "--out", tmp_path / "pre")
    losses = tiny.column(tmp_path / "pre", "val_loss")
    assert losses[-1] < losses[0]
    args = s2s.parse_args(tiny.split([*flags, "--out", tmp_path / "pre"]))
    data = s2s.load_data(args, build_tokenizer(args, {}))[0]["train"]
    sides = [data.get(0, np.random.default_rng(seed)) for seed in (0, 1)]
    assert [*map(len, sides[0])] == data.lengths[0].tolist() and not np.array_equal(sides[0][0], sides[1][0])

    pairs = write_pairs(tmp_path / "pairs", train=[(word, "dog red") for word in tiny.WORDS])
    for name, start in dict(a=["--init_from", tmp_path / "pre"], b=["--model", tmp_path / "pre" / "export"]).items():
        tiny.main(SCRIPT, *start, "--steps 1 --lr 0 -s de en --max_new_tokens 3 -d", pairs, "--out", tmp_path / name)
        assert torch.equal(s2s.load(tmp_path / name)[0].lm_head.weight, s2s.load(tmp_path / "pre")[0].lm_head.weight)
    assert tiny.results(tmp_path / "a") == pytest.approx(tiny.results(tmp_path / "b"))


def test_scores_equal_sacrebleu_on_all_lines(trained):
    hypotheses, references = trained / "run" / "test_predictions.txt", trained / "data" / "test.en"
    command = [sys.executable, "-m", "sacrebleu", references, "-i", hypotheses, "-m", "bleu", "chrf", "-w", "6"]
    bleu, chrf = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    results = tiny.results(trained / "run")
    assert (results["test_bleu"], results["test_chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-5)
    assert results["test_bleu"] > 10 and bleu["signature"] in (trained / "run" / "signatures.txt").read_text()
    pairs = list(zip(hypotheses.read_text().splitlines(), references.read_text().splitlines(), strict=True))
    assert results["test_exact_match"] == pytest.approx(100 * sum(a == b for a, b in pairs) / 32)


def test_generate_is_line_for_line_and_the_export_agrees(trained, tmp_path, capsys):
    def generate(lines, *flags):
        (tmp_path / "in.txt").write_text("".join(line + "\n" for line in lines))
        tiny.main(SCRIPT, "--device cpu --out", trained / "run", "--generate", tmp_path / "in.txt", *flags)
        return capsys.readouterr().out.split("\n")[:-1]

    lines = ["red dog", "", "sun map " * 200, "tree\u2028fish </s>", "milk road bird star"]
    outputs = generate(lines)
    assert len(outputs) == 5 and outputs[1] == "" and outputs == [generate([line])[0] for line in lines]
    model, tokenizer = (
        auto.from_pretrained(trained / "run" / "export") for auto in (AutoModelForSeq2SeqLM, AutoTokenizer)
    )
    stock = model.generate(**tokenizer([lines[0], lines[4]], return_tensors="pt", padding=True))
    assert tokenizer.batch_decode(stock, skip_special_tokens=True) == [outputs[0], outputs[4]]
    table = tmp_path / "in.csv"
    table.write_text(f"en,de\nRED,{lines[0]}\nMILK,{lines[4]}\n")
    tiny.main(SCRIPT, "--out", trained / "run", "--generate", table)
    assert capsys.readouterr().out.splitlines() == [outputs[0], outputs[4]]
    assert len(generate(lines, "--max_new_tokens 2")[4].split()) == 2
    hot = "--do_sample --sample_temperature 5"
    assert generate(lines, hot) == generate(lines, hot) != generate(lines, hot, "--seed 1")


def test_the_length_cap_follows_each_source(lab, tmp_path):
    args = s2s.parse_args(["--model", lab.model("m2m_100"), "--dtype", "fp32"])
    tokenizer = build_tokenizer(args, {})
    model = s2s.build_model(args, s2s.build_config(args, {}), tokenizer, {})
    model.lm.generation_config.suppress_tokens = [i for i in range(384) if i != tokenizer.encode(" dog")[0]]
    outputs = s2s.translate(model, tokenizer, [[7] * 2, [7] * 20])
    assert [len(output.split()) for output in outputs] == [53, 80]


def test_filters_count_what_they_drop(lab, tmp_path, capsys):
    words = lambda n: " ".join(["dog"] * n)  # noqa: E731
    pairs = [(words(s), words(t)) for s, t in [(3, 3), (0, 2), (30, 30), (1, 9), (15, 15), (4, 2)]]
    valid = [("red " + source, target) for source, target in pairs]
    data = write_pairs(tmp_path / "data", train=pairs + [("sun", "map")] * 20, valid=valid)
    lab.run(SCRIPT, tmp_path / "run", "--steps 1 -s de en --max_length 20 --length_ratio 3 --max_tokens 25 -d", data)
    log = capsys.readouterr().err
    assert "kept 22 pairs" in log and "val: kept 6 lines, truncated 1" in log
    assert "1 with an empty side, 1 too long for --max_length, 1 over --length_ratio, 1 over --max_tokens" in log
    (data / "train.en").write_text("dog\n" * 4)
    with pytest.raises(SystemExit, match="train.de has 26 lines but .*train.en has 4 lines"):
        lab.run(SCRIPT, tmp_path / "unequal", "-s de en -d", data)


def test_every_kind_of_data_gives_the_same_pairs(lab, tmp_path, monkeypatch):
    import datasets

    pairs = [("red, dog", 'a "sun"'), ("NA", "007")]
    write_pairs(tmp_path / "files", train=pairs)
    tiny.write_jsonl(tmp_path / "a.jsonl", [dict(en=b, de=a) for a, b in pairs])
    (tmp_path / "a.csv").write_text('DE,en\n"red, dog","a ""sun"""\nNA,007\n')
    (tmp_path / "a.tsv").write_text('de\ten\nred, dog\ta "sun"\nNA\t007\n')
    hub = dict(train=datasets.Dataset.from_dict(dict(translation=[dict(de=a, en=b) for a, b in pairs])))
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("wmt/wmt14", "de-en"): hub}[name])
    for data in [*(tmp_path / name for name in ("files", "a.jsonl", "a.csv", "a.tsv")), "wmt/wmt14:de-en"]:
        args = s2s.parse_args(lab.command(SCRIPT, tmp_path, "-s de en -d", data))
        assert [*map(tuple, s2s.read_examples(s2s.find_sources(args), "train", args))] == pairs
    for data in [tmp_path / name for name in ("files", "files/train.de", "files/train.en", "a.tsv")]:
        args = s2s.parse_args(lab.command(SCRIPT, tmp_path, "-s de en -d", tmp_path / "files", "--val_data", data))
        assert [*map(tuple, s2s.read_examples(s2s.find_sources(args), "val", args))] == pairs


def test_two_sides_in_shards_and_compressed(lab, tmp_path):
    for name in ("train-0.de", "train-0.en", "train-1.de"):
        (tmp_path / name).write_text("red\n")
    (tmp_path / "train-1.en.gz").write_bytes(gzip.compress(b"sun\n"))

    def pairs(data):
        args = s2s.parse_args(["-s", "de", "en", "--data", tmp_path / data])
        return list(s2s.read_examples(s2s.find_sources(args), "train", args))

    assert pairs("") == pairs("*.de") == [["red", "red"], *pairs("train-1.en.gz")] == [["red", "red"], ["red", "sun"]]
    (tmp_path / "valid.en").write_text("red\n")
    with pytest.raises(s2s.UserError, match="valid.en has only one side"):
        pairs("")
    (tmp_path / "valid.en").unlink()
    (tmp_path / "train-0.en").unlink()
    with pytest.raises(s2s.UserError, match="train-0.de has only one side"):
        pairs("")


def test_pairs_and_plain_text_do_not_mix(lab, tmp_path):
    with pytest.raises(SystemExit, match="some are plain text"):
        lab.run(SCRIPT, tmp_path, "--val_data", lab.data("rmt_lm"))


@pytest.mark.parametrize("family, weights", [("t5", False), ("bart", True)])
def test_the_published_launch_line(lab, tmp_path, family, weights):
    model, data = lab.model(family), write_pairs(tmp_path / "data", train=[(word, "sun") for word in tiny.WORDS])
    config = shutil.copy(f"{model}/config.json", tmp_path)
    line = f"""-d {data} -cn {config} -tn {model} -s de en --max-tokens 4096 --num-training-steps 2 -lr 7e-4
        --num-warmup-steps 4000 --iter-per-update 2 --save-dir {tmp_path}/run --update-per-save 1000 --fp32
        --label-smoothing 0.1 --num-workers 2 --optim adam"""
    s2s.main(line.split() + ["-mn", model] * weights + ["--seed", "1"])
    assert tiny.column(tmp_path / "run", "lr") == [7e-4 * 2 / 4000]
    ours, theirs = (
        s2s.load(tmp_path / "run")[0].lm_head.weight,
        AutoModelForSeq2SeqLM.from_pretrained(model).lm_head.weight,
    )
    assert torch.allclose(ours, theirs, atol=1e-4) == weights


def test_the_demo_translates_unseen_numbers(tmp_path):
    splits = demo_splits()
    assert not {row["source"] for row in splits["val"]} & {row["source"] for row in splits["train"]}
    tiny.main(SCRIPT, "--steps 150 --max_tokens 512 --num_beams 1 --out", tmp_path)
    assert tiny.results(tmp_path)["val_exact_match"] > 90


@pytest.mark.hub
def test_t5_small(hub, tmp_path, capsys):
    name = hub("google-t5/t5-small")
    (tmp_path / "in.txt").write_text("The house is wonderful.\n")
    prefix = ["--source_prefix", "translate English to German: "]
    tiny.main(SCRIPT, "--model", name, *prefix, "--generate", tmp_path / "in.txt", "--out", tmp_path)
    assert capsys.readouterr().out == "Das Haus ist wunderbar.\n"
    tokenizer = build_tokenizer(s2s.parse_args(["--model", name]), {})
    (ids,) = encode(tokenizer, ["a </s> b <extra_id_0> <pad>"])
    assert ids[-1] == 1 and not {0, 1, 32099} & set(ids[:-1])
