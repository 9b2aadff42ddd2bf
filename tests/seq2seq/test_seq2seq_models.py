"""Pretrained translation families, the recipe for a random start, and data that a tokenizer or a score may misread."""

import io
import json
import random
import re

import numpy as np
import processes
import pytest
import sacrebleu
import tiny
import torch
import transformers
from test_seq2seq import SCRIPT, write_pairs
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import seq2seq_pretrain as s2s
from seq2seq_pretrain import build_tokenizer

PAIRS = [("red dog", "sun map tree"), ("fish book rain star", "milk"), ("road", "bird good")]
NEAR = [(f"{source} no", target) for source, target in PAIRS]
SCRATCH = "--size tiny --vocab_size 400 --max_tokens 64 --max_new_tokens 4 --device cpu --log_every 1"
CODES = dict(nllb=["deu_Latn", "fra_Latn"], m2m_100=["de", "fr"], mbart=["de_DE", "fr_XX"], mbart50=["de_DE", "fr_XX"])


def sentencepiece_files(folder, specials):
    import sentencepiece

    model = io.BytesIO()
    settings = dict(model_writer=model, vocab_size=60, hard_vocab_limit=False, minloglevel=2)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(tiny.WORDS), **settings)
    (folder / "pieces.model").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens = dict.fromkeys([*specials, *map(pieces.id_to_piece, range(len(pieces)))])
    (folder / "pieces.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    return str(folder / "pieces.model"), str(folder / "pieces.json")


def make_tokenizer(folder, family):
    first, letters = ["<s>", "<pad>", "</s>", "<unk>"], list("▁abcdefghijklmnopqrstuvwxyz")
    if family == "nllb":
        vocabulary = {token: i for i, token in enumerate(first + letters)}
        return transformers.NllbTokenizer(vocab=vocabulary, merges=[])
    if family in ("mbart", "mbart50"):
        kind = transformers.MBartTokenizer if family == "mbart" else transformers.MBart50Tokenizer
        return kind(vocab=[(token, -1.0) for token in first + letters])
    if family == "m2m_100":
        pieces, vocabulary = sentencepiece_files(folder, first)
        codes = list(transformers.M2M100Tokenizer(vocabulary, pieces).lang_token_to_id)  # published files list them
        return transformers.M2M100Tokenizer(vocabulary, pieces, additional_special_tokens=codes)
    if family == "marian":
        pieces, vocabulary = sentencepiece_files(folder, ["</s>", "<unk>", "<pad>"])
        return transformers.MarianTokenizer(pieces, pieces, vocabulary)
    return tiny.make_tokenizer("$A </s>")


def make_family(folder, family):
    folder.mkdir()
    tokenizer = make_tokenizer(folder, family)
    size = len(tokenizer) if family == "marian" else 512  # its tokenizer can't decode an id past its own
    ids = dict(vocab_size=size, pad_token_id=tokenizer.pad_token_id, eos_token_id=tokenizer.eos_token_id)
    if family == "t5gemma":
        side = tiny.LLAMA | ids | dict(bos_token_id=2)
        config = transformers.T5GemmaConfig(encoder=side, decoder=side, **ids, bos_token_id=2)
    else:
        start = dict(marian=tokenizer.pad_token_id, mbart=None).get(family, tokenizer.eos_token_id)
        settings = tiny.FAMILIES["m2m_100"] | ids | dict(decoder_start_token_id=start)
        if family != "m2m_100" and family != "nllb":
            settings["forced_eos_token_id"] = tokenizer.eos_token_id
        config = transformers.AutoConfig.for_model(
            dict(nllb="m2m_100", mbart50="mbart").get(family, family), **settings
        )
    torch.manual_seed(0)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", [*CODES, "marian", "t5gemma"])
def test_a_family_has_the_stock_loss_and_its_export_translates_alike(lab, tmp_path, family):
    base = make_family(tmp_path / "base", family)
    sides = CODES.get(family, ["de", "fr"])
    data = tiny.write_jsonl(
        tmp_path / "data.jsonl", [dict(translation=dict(zip(sides, p, strict=True))) for p in PAIRS]
    )
    rows = [dict(translation=dict(zip(sides, (f"{a} no", b), strict=True))) for a, b in PAIRS]
    training = tiny.write_jsonl(tmp_path / "training.jsonl", rows)
    flags = [
        "--model",
        base,
        "--data",
        training,
        "--val_data",
        data,
        "-s",
        *sides,
        "--max_new_tokens 30 --max_tokens 200",
    ]
    untrained = lab.run(SCRIPT, tmp_path / "untrained", *flags, "--eval_only")
    languages = dict(src_lang=sides[0], tgt_lang=sides[1]) if family in CODES else {}
    stock, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(base), AutoTokenizer.from_pretrained(base, **languages)
    batches = [tokenizer(source, text_target=target, return_tensors="pt") for source, target in PAIRS]
    losses, counts = [stock(**batch).loss.item() for batch in batches], [batch.labels.numel() for batch in batches]
    assert tiny.results(untrained)["val_loss"] == pytest.approx(np.average(losses, weights=counts), rel=1e-4)

    out = lab.run(SCRIPT, tmp_path / "run", *flags, "--steps 60 --dropout 0")
    stock, tokenizer = (auto.from_pretrained(out / "export") for auto in (AutoModelForSeq2SeqLM, AutoTokenizer))
    tokens = stock.generate(**tokenizer([source for source, _ in PAIRS], return_tensors="pt", padding=True))
    ours = (out / "val_predictions.txt").read_text().splitlines()
    assert [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)] == ours
    assert tiny.results(out)["val_exact_match"] > 0
    if family in CODES:
        code = batches[0].labels[0, -1 if family == "mbart" else 0]
        assert code in tokens[0, :2] and tokenizer(PAIRS[0][0]).input_ids == batches[0].input_ids[0].tolist()


def test_a_multilingual_model_needs_its_codes(lab, tmp_path, capsys):
    data = write_pairs(tmp_path / "data", train=PAIRS)
    flags = ["--steps 1 -s de en --data", data, "--model"]
    with pytest.raises(SystemExit, match="--languages SRC TGT, among ace_Arab"):
        lab.run(SCRIPT, tmp_path / "a", *flags, make_family(tmp_path / "nllb", "nllb"))
    lab.run(SCRIPT, tmp_path / "a", *flags, tmp_path / "nllb", "--languages deu_Latn eng_Latn")
    lab.run(SCRIPT, tmp_path / "b", *flags, make_family(tmp_path / "mbart", "mbart50"))
    log = capsys.readouterr().err
    assert "from deu_Latn to eng_Latn" in log and "from de_DE to en_XX" in log


def test_inherited_decoding_settings_do_not_apply(lab, tmp_path, capsys):
    base = AutoModelForSeq2SeqLM.from_pretrained(lab.model("bart"))
    base.generation_config.update(min_length=56, no_repeat_ngram_size=3, max_length=100, do_sample=True, top_k=3)
    base.save_pretrained(tmp_path / "base")
    AutoTokenizer.from_pretrained(lab.model("bart")).save_pretrained(tmp_path / "base")
    data = write_pairs(tmp_path / "data", train=NEAR, valid=PAIRS)
    out = lab.run(
        SCRIPT,
        tmp_path / "run",
        "-s de en --steps 80 --max_new_tokens 70 --dropout 0 -d",
        data,
        "-mn",
        tmp_path / "base",
    )
    assert tiny.results(out)["val_exact_match"] > 0 and "min_length 56" in capsys.readouterr().err
    assert not re.search("min_length|do_sample|top_k", (out / "export" / "generation_config.json").read_text())


def test_unknown_characters_are_counted_and_unwritable_targets_refused(lab, tmp_path, capsys):
    flags = ["--steps 1 -s de en --model", make_family(tmp_path / "base", "mbart"), "-d"]
    lab.run(SCRIPT, tmp_path / "a", *flags, write_pairs(tmp_path / "few", train=[("red {", "dog"), *PAIRS]))
    assert "the sources: 3.3% of the characters are <unk>" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="the targets: 100.0% of the characters are <unk>"):
        lab.run(SCRIPT, tmp_path / "b", *flags, write_pairs(tmp_path / "all", train=[("red", "кот"), ("dog", "пёс")]))


@pytest.mark.parametrize(
    "text, tokenizer",
    [("那只猫在窗户旁边睡觉", "zh"), ("猫は窓のそばで寝ています", "char"), ("the 猫 sleeps by the window", "13a")],
)
def test_bleu_has_the_tokeniser_for_the_language(tmp_path, text, tokenizer):
    assert s2s.text_scores([text], [["", text]], tmp_path)["bleu"] == pytest.approx(100)
    expected = sacrebleu.corpus_bleu([text[2:]], [[text]], tokenize=tokenizer).score
    assert s2s.text_scores([text[2:]], [["", text]], tmp_path)["bleu"] == pytest.approx(expected)


def test_blank_lines_count_in_no_score_and_cut_references_are_counted(lab, tmp_path, capsys):
    long = [*PAIRS, ("red", "dog " * 40)]
    for name, valid in dict(clean=long, blank=long + [("", "")] * 3).items():
        data = write_pairs(tmp_path / name, train=NEAR, valid=valid)
        lab.run(SCRIPT, data / "run", "--steps 1 --max_length 20 -s de en -d", data)
    assert tiny.results(tmp_path / "blank/run") == pytest.approx(tiny.results(tmp_path / "clean/run"))
    assert "truncated 1 targets" in capsys.readouterr().err


@pytest.mark.parametrize(
    "record, left",
    [
        (dict(text="red dog " * 40, title="a"), "title"),
        (dict(instruction="a", input="b", output="c"), "instruction"),
    ],
)
def test_columns_that_are_left_out_are_named(tmp_path, capsys, record, left):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [record, {name: text + "!" for name, text in record.items()}] * 3)
    tiny.main(SCRIPT, SCRATCH, "--steps 1 -d", data, "--out", tmp_path / "run")
    assert f"left out {left}" in capsys.readouterr().err


def test_long_sources_are_cut_on_request(lab, tmp_path, capsys):
    data = write_pairs(
        tmp_path / "data", train=[("red " + "dog " * 40 + "sun", "map"), ("red", "dog " * 40)], valid=PAIRS
    )
    args = s2s.parse_args(lab.command(SCRIPT, tmp_path / "run", "--max_length 8 --truncate_sources -s de en -d", data))
    tokenizer = build_tokenizer(args, {})
    sides = s2s.load_data(args, tokenizer, is_new=False)[0]["train"].get(0, None)
    assert tokenizer.batch_decode(sides) == ["red" + " dog" * 6 + "</s>", "map</s>"]
    assert "kept 1 pairs, truncated 1" in capsys.readouterr().err


def scratch(lab, out, *more):
    return tiny.split([SCRATCH, "--schedule constant --warmup 2 --data", lab.data(SCRIPT), "--out", out, *more])


def test_best_pt_is_the_average_and_last_pt_the_weights(lab, tmp_path):
    s2s.main(scratch(lab, tmp_path, "--steps 8 --average 0.5 --save_every 1 --keep 8"))
    steps = [tiny.checkpoint(tmp_path, f"step_{step:08}.pt") for step in range(1, 9)]
    for name, kept in tiny.checkpoint(tmp_path, "best.pt")["model"].items():
        mean = steps[1]["model"][name]
        for step in range(3, 9):
            mean = (1 - 2 / step) * mean + 2 / step * steps[step - 1]["model"][name]
        torch.testing.assert_close(kept, mean)
    exported = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "export").get_input_embeddings().weight
    assert torch.equal(exported, tiny.checkpoint(tmp_path, "best.pt")["model"]["lm.model.shared.weight"])
    assert not torch.equal(exported, steps[-1]["model"]["lm.model.shared.weight"])
    muon, adam = steps[-1]["optimizer"]["param_groups"]
    assert muon["muon"] and len(muon["params"]) == 2 * 6 + 2 * 10 and "betas" in adam


def test_muon_and_the_average_resume_exactly_on_one_rank_and_two(lab, tmp_path):
    flags = "--average 0.5 --eval_every 3 --dropout 0.1"
    for name, steps in [("whole", 8), ("parts", 4), ("parts", 8)]:
        s2s.main(scratch(lab, tmp_path / name, flags, f"--grad_accum 2 --steps {steps}"))
    processes.run(SCRIPT, scratch(lab, tmp_path / "two", flags, "--steps 8"), tmp_path / "log", ranks=2)
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    torch.testing.assert_close(
        *(tiny.checkpoint(tmp_path / name)["also"] for name in ("whole", "parts")), rtol=0, atol=0
    )
    for key in ("loss", "val_loss"):
        assert tiny.column(tmp_path / "two", key) == pytest.approx(tiny.column(tmp_path / "whole", key), rel=1e-3)


def test_adam_stays_the_default_of_a_given_model(lab):
    for flags, optim in [([], "muon"), (["--model", lab.model("t5")], "adam"), (["--config", lab.model("t5")], "adam")]:
        assert s2s.parse_args([*flags, "--data", lab.data(SCRIPT)]).optim == optim


@pytest.fixture(scope="module")
def capitals(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("capitals"), random.Random(0)
    pairs = [(text, text.upper()) for text in (tiny.sentence(rng, 3, 7) for _ in range(1100))]
    write_pairs(folder, train=pairs[100:], valid=pairs[:100])
    flags = (
        "-s de en --size tiny --steps 100 --max_tokens 300 --num_beams 1 --eval_every 25 --best_by bleu --device cpu"
    )
    tiny.main(SCRIPT, flags, "--data", folder, "--out", folder / "run")
    return folder


def test_bleu_while_training_picks_the_best_weights(capitals):
    best = max(tiny.metrics(capitals / "run", "val_bleu"), key=lambda row: (row["val_bleu"], -row["val_loss"]))
    assert len(tiny.column(capitals / "run", "val_bleu")) == 4 and best["val_bleu"] > 10
    assert tiny.checkpoint(capitals / "run", "best.pt")["step"] == best["step"]
    assert tiny.results(capitals / "run")["val_bleu"] == pytest.approx(best["val_bleu"])


def test_ctranslate2_gives_our_greedy_translations(capitals):
    ctranslate2 = pytest.importorskip("ctranslate2")
    export = str(capitals / "run" / "export")
    converted = ctranslate2.converters.TransformersConverter(export).convert(str(capitals / "ct2"))
    tokenizer = AutoTokenizer.from_pretrained(export)
    lines = (capitals / "valid.de").read_text().splitlines()
    sources = [tokenizer.convert_ids_to_tokens(tokenizer.encode(line)) for line in lines]
    outputs = ctranslate2.Translator(converted).translate_batch(sources, beam_size=1)
    theirs = [tokenizer.convert_tokens_to_string(output.hypotheses[0]) for output in outputs]
    ours = (capitals / "run" / "val_predictions.txt").read_text().splitlines()
    assert sum(a == b for a, b in zip(ours, theirs, strict=True)) >= 98
