"""--classes head: a linear classifier on the encoder's states."""

import random
import re
from pathlib import Path

import numpy as np
import processes
import pytest
import tiny
import torch
from peft import PeftModel
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from test_prompt_classes import predictions
from transformers import AutoModelForSeq2SeqLM

import common
import prompt_t5_ddp as dpt

SCRIPT = "prompt_t5_ddp"
few_and_many = pytest.mark.parametrize("K", [3, 10])  # with the decoder's ranking, and without


def table(K, rare=1.0, count=240):
    """A row's class is its last word, which one in ten rows lacks. Class 0 is `rare` times as common as the others."""
    rng = random.Random(0)
    for split, size in dict(train=count, valid=count // 4).items():
        rows = []
        for i, k in enumerate(rng.choices(range(K), [rare] + [1] * (K - 1), k=size)):
            noise = " ".join(rng.choices(tiny.WORDS[K:], k=rng.randint(1, 3)))
            text = f"{noise} {i}{split[0]}" + 4 * f" {tiny.WORDS[k]}" * bool(i % 10)
            rows.append(dict(text=text, label=f"Is {tiny.WORDS[k]}"))
        tiny.write_jsonl(Path(f"data{K}/{split}.jsonl"), rows)
    return f"--data data{K} --eval_batch_size 64"


def test_the_head_is_scikit_learns_discriminant_analysis():
    torch.manual_seed(0)
    classes = torch.multinomial(torch.tensor([5.0, 2, 1]), 90, replacement=True)
    x = torch.randn(90, 6) * torch.arange(1, 7) + 2 * torch.eye(3, 6)[classes]
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=dpt.SHRINKAGE).fit(x.double().numpy(), classes.numpy())
    weight, bias = dpt.discriminant(x, classes, 3)
    np.testing.assert_allclose(weight, theirs.coef_, atol=1e-4)
    np.testing.assert_allclose(bias, theirs.intercept_ - np.log(theirs.priors_), atol=1e-4)


def test_it_is_the_default_for_a_table_of_classes_alone(lab):
    assert dpt.parse_args(["--data", "x"]).classes == "head"
    for flags in ("", "--datasets rte --data x", "--data x --paper", "--data x --eval_only --model y"):
        assert dpt.parse_args(flags.split()).classes != "head"
    assert type(dpt.load(lab.run(SCRIPT, "free", "--steps 1"))[0]) is dpt.PromptT5


@pytest.mark.parametrize(
    "K, flags, steps",
    [(2, "", 1250), (3, "", 1250), (4, "", 250), (4, "--epochs 4", 500), (4, "--classes ranked", 1250)],
)
def test_the_prompt_trains_long_where_the_classes_may_be_sentiment(K, flags, steps, lab, monkeypatch):
    def stop(model, *_):
        raise StopIteration(model.args.steps)

    monkeypatch.setattr(dpt, "train", stop)
    with pytest.raises(StopIteration, match=f"^{steps}$"):
        tiny.main(
            SCRIPT, table(K, count=250), "--batch_size 2 --out run --model", lab.command(SCRIPT, "")[1], *flags.split()
        )


@few_and_many
def test_it_classifies_resumes_and_its_card_gives_the_runs_probabilities(K, lab, capsys, monkeypatch):
    flags = table(K), "--eval_every 2 --lr 0.3"
    whole = lab.run(SCRIPT, "whole", *flags)
    results, lines = tiny.results(whole), predictions(whole)
    assert min(results["val_accuracy"], results["val_accuracy_untrained"]) > 20 + results["val_accuracy_majority"]
    assert "head, no prompt" in capsys.readouterr().err and all(tiny.column(whole, "grad_norm"))
    assert results["val_loss"] == pytest.approx(np.mean([-np.log(x["probabilities"][x["gold"][0]]) for x in lines]))

    with tiny.stopping_at(3):
        lab.run(SCRIPT, "parts", *flags)
    tiny.main(SCRIPT, "--out parts --export stopped")
    with pytest.raises(common.UserError, match="no head that is fitted to its prompt"):
        dpt.load("parts/last.pt")
    tiny.assert_same_weights(whole, lab.run(SCRIPT, "parts", *flags))
    assert tiny.main(SCRIPT, "--out whole --eval_only --val_data", f"data{K}/valid.jsonl") == pytest.approx(results)

    first, tokenizer = dpt.load("stopped", model=lab.model("t5"))
    model, _ = dpt.load("whole/export", model=first)
    (found,) = dpt.classify(model, tokenizer, lines[1]["input"].removeprefix("text: "))
    assert model.lm is first.lm and found["probabilities"] == pytest.approx(lines[1]["probabilities"], abs=1e-3)

    monkeypatch.chdir("whole/export")
    card = {}
    exec(re.search(r"```python\n(.*)```", Path("README.md").read_text(), re.S)[1], card)
    for line in lines[:5]:
        by_card = card["probabilities"](torch.tensor(tokenizer(line["input"]).input_ids)).tolist()
        assert dict(zip(card["labels"], by_card, strict=True)) == pytest.approx(line["probabilities"], abs=1e-3)
    with pytest.raises(ValueError, match="adapter_config.json"):
        PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(lab.model("t5")), ".")


def test_two_ranks_in_bf16_fit_the_head_of_one_and_a_new_table_gets_a_new_head(lab, tmp_path):
    flags = table(3, count=80), "--steps 2 --dropout 0"
    one = lab.run(SCRIPT, "one", *flags, "--grad_accum 2")
    absolute = ["--data", Path("data3").resolve(), "--steps 2 --dropout 0 --dtype bf16"]
    processes.run(SCRIPT, lab.command(SCRIPT, tmp_path / "two", *absolute), tmp_path / "log", ranks=2)
    assert tiny.results(tmp_path / "two")["val_loss"] == pytest.approx(tiny.results(one)["val_loss"], rel=0.1)
    more = lab.run(SCRIPT, "more", table(10, count=80), "--steps 1 --init_from one")
    assert len(predictions(more)[0]["probabilities"]) == 10


def test_the_rare_classs_mean_probability_is_its_share(lab):
    lab.run(SCRIPT, "run", table(2, rare=0.1, count=400), "--steps 2")
    rows = Path("data2/train.jsonl").read_text().splitlines()
    found = dpt.classify(*dpt.load("run"), [re.search('"text": "(.*?)"', row)[1] for row in rows])
    share = np.mean(["Is red" in row for row in rows])
    assert np.mean([one["probabilities"]["Is red"] for one in found]) == pytest.approx(share, abs=0.02)


def test_ranked_probabilities_undo_the_repetition_of_a_rare_class(lab, capsys, monkeypatch):
    flags = table(2, rare=0.1, count=80), "--classes ranked --steps 1 --lr 0"
    plain, repeated = (predictions(lab.run(SCRIPT, str(power), *flags, f"--repeat_rare {power}")) for power in (0, 1))
    rare, common_ = (sum(f"Is {word}" in row for row in open("data2/train.jsonl")) for word in ("red", "dog"))
    odds = [lines[0]["probabilities"]["Is red"] / lines[0]["probabilities"]["Is dog"] for lines in (plain, repeated)]
    assert odds[0] / odds[1] == pytest.approx(round(common_ / rare))
    assert f"'is red': {-np.log(round(common_ / rare)):.4g}" in Path("1/export/README.md").read_text()


def test_the_label_words_get_the_weight_that_they_earn():
    torch.manual_seed(0)
    classes = torch.randint(2, (400,))
    noise, signal = torch.randn(400, 2), torch.randn(400, 2) + 2 * torch.eye(2)[classes]
    assert dpt.calibrate(signal, noise, classes)[1] < 0.35 < 0.75 < dpt.calibrate(noise, signal, classes)[1]
