"""Soft prompts against stock peft, the sampler, and the metrics against scikit-learn and SciPy."""

import json
import random

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from scipy import stats
from sklearn import metrics
from transformers import AutoModelForSeq2SeqLM

import prompt_t5_ddp as dpt
import readers

SCRIPT = "prompt_t5_ddp"


def build(lab, flags, family="t5", **changes):
    args = dpt.parse_args(["--model", lab.model(family, **changes), "--dtype", "fp32", *flags.split()])
    torch.manual_seed(0)  # after the model's folder is made, which draws numbers too
    return dpt.build_model(args).eval()


def examples(*lengths):
    rng = np.random.default_rng(0)
    return [dpt.Example("", "", [], "", None, rng.integers(5, 300, s), rng.integers(5, 300, t)) for s, t in lengths]


def collate(data, lm):
    return dpt.collate([example.source_ids for example in data], [example.target_ids for example in data], lm)


def logits_of(model, batch):
    hidden = model.decode(batch.shifted, model.encode(batch.source, batch.mask))
    return model.lm.lm_head(hidden.flatten(0, 1)[batch.scored])


def training(lengths):
    rows = readers.Stored(None, np.stack([np.zeros_like(lengths), lengths], axis=1))
    return dpt.Training(rows, rows, np.zeros(len(lengths), int))


def test_parameter_counts_at_t5_base_width(lab):
    for flags, count in [("-el 100 -bn 10", 8_680), ("-el 100 -bn 0", 76_800), ("-el 0 --dec_prompt_tokens 2", 1_536)]:
        assert sum(w.numel() for w in build(lab, flags, d_model=768).parameters() if w.requires_grad) == count


def test_a_new_prompt_is_seeded_and_in_range(lab):
    first, second = (build(lab, "-el 100") for _ in range(2))
    assert torch.equal(first.encoder_prompt(), second.encoder_prompt())
    assert all(0.45 < factor.abs().max() <= 0.5 for factor in first.factors)
    full, low = (build(lab, f"-el 6 --prompt_init vocab -bn {r}") for r in (0, 6))
    assert torch.cdist(full.encoder_prompt(), full.lm.shared.weight).min(1).values.max() < 0.01
    torch.testing.assert_close(low.encoder_prompt(), full.encoder_prompt(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family, targets", [("t5", 3), ("flan", 40)])
def test_loss_gradient_and_export_equal_stock_peft(lab, tmp_path, family, targets):
    out = lab.run(SCRIPT, tmp_path, "--model", lab.model(family))
    assert tiny.checkpoint(out)["model"].keys() == {"factors.0", "factors.1"}
    model = dpt.load(out)[0]
    assert model.is_fast
    stock = PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(lab.model(family)), out / "export").eval()
    prompt = stock.prompt_encoder.default.embedding.weight.requires_grad_()
    batch = collate(examples((9, 2), (4, targets), (6, 1)), model.lm)
    labels = torch.full_like(batch.shifted, -100).put(batch.scored, batch.targets)
    theirs, loss = (
        stock(input_ids=batch.source, attention_mask=batch.mask.long(), labels=labels),
        model(batch) / len(batch.targets),
    )
    (loss + theirs.loss).backward()
    torch.testing.assert_close(loss, theirs.loss)
    torch.testing.assert_close(logits_of(model, batch), theirs.logits[labels >= 0], atol=1e-4, rtol=1e-4)
    a, b = model.factors
    torch.testing.assert_close([a.grad, b.grad], [prompt.grad @ b.T, a.T @ prompt.grad], atol=1e-4, rtol=1e-3)


def test_t5_is_unchanged_by_training_and_keeps_its_dropout(lab, tmp_path, monkeypatch):
    models, modes, build_model = [], set(), dpt.build_model

    def watched(args, extra):
        models.append(build_model(args, extra))
        models[0].lm.encoder.dropout.register_forward_hook(
            lambda encoder, *_: modes.add((encoder.training, torch.is_grad_enabled()))
        )
        return models[0]

    monkeypatch.setattr(dpt, "build_model", watched)
    monkeypatch.setattr(dpt, "export", lambda *_: {})  # which frees the weights
    lab.run(SCRIPT, tmp_path)
    stock = AutoModelForSeq2SeqLM.from_pretrained(lab.model("t5"))
    torch.testing.assert_close(models[0].lm.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert modes == {(True, True), (False, False)}


@pytest.mark.parametrize("flags", ["-el 3", "-el 0 --dec_prompt_tokens 2", "-el 3 --dec_prompt_tokens 4"])
def test_cached_generation_equals_a_naive_loop_on_each_input_alone(lab, flags):
    model, data = build(lab, flags, "flan"), examples((9, 1), (3, 1))
    batch = collate(data, model.lm)
    stock = AutoModelForSeq2SeqLM.from_pretrained(lab.model("flan"))
    embed, seen = stock.shared, []
    hook = model.lm.lm_head.register_forward_hook(lambda head, x, logits: seen.append(logits[:, -1]))
    generated = model.generate(batch.source, batch.mask, 5)
    hook.remove()
    for i, (example, tokens) in enumerate(zip(data, generated, strict=True)):
        source = torch.cat([model.encoder_prompt(), embed(torch.tensor(example.source_ids))])[None]
        target = torch.cat([model.decoder_prompt, embed(tokens[:-1])])[None]
        logits = stock(inputs_embeds=source, decoder_inputs_embeds=target).logits[0, -5:]
        torch.testing.assert_close(torch.stack(seen)[:, i], logits, atol=1e-3, rtol=1e-4)
        forced = collate([example._replace(target_ids=tokens[1:].numpy())], model.lm)
        torch.testing.assert_close(logits_of(model, forced), logits, atol=1e-3, rtol=1e-4)


def test_a_decoder_prompt_has_no_export_but_loads(lab, tmp_path, capsys):
    out = lab.run(SCRIPT, tmp_path, "-el 0 --dec_prompt_tokens 2")
    assert "peft has no decoder prompt" in capsys.readouterr().err and not (out / "export").exists()
    assert torch.equal(dpt.load(out)[0].decoder_prompt, tiny.checkpoint(out)["model"]["decoder_prompt"])


@pytest.mark.parametrize(
    "method, weights",
    [
        ("uniform", [10, 100, 400]),
        ("stratified", np.log([10, 100, 400])),
        ("t5", [10, 100, 150]),
        ("unifiedqa", [1, 1, 1]),
    ],
)
def test_task_shares(method, weights):
    tasks = {n: training(np.full(n, 3)) for n in (10, 100, 400)}
    sampler = dpt.Sampler(tasks, dpt.parse_args(f"--steps 4000 -ts 2 --size_limit 150 -sm {method}".split()))
    drawn = [sampler[step][0] for step in range(1, 4001)]
    assert [drawn.count(n) / 4000 for n in tasks] == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(st.integers(1, 4), st.integers(1, 16), st.integers(0, 9))
def test_an_epoch_has_each_example_once_with_little_padding(pools, size, seed):
    lengths = np.random.default_rng(seed).integers(100, 300, 50 * pools * size)
    sampler = dpt.Sampler(dict(task=training(lengths)), dpt.parse_args(f"--steps 999 -ts {size} --seed {seed}".split()))
    epoch = [sampler[step + 1][1] for step in range(50 * pools, 100 * pools)]
    assert sorted(sum(epoch, [])) == list(range(len(lengths)))
    assert lengths.sum() / sum(size * lengths[rows].max() for rows in epoch) > 0.98


def score(task, answers, golds, groups=None):
    rows = zip(golds, groups or golds, strict=True)
    return dpt.score(
        dpt.TASKS[task],
        list(answers),
        [dpt.Example("", "", gold if isinstance(gold, list) else [gold], str(group)) for gold, group in rows],
    )


def test_metrics_equal_scikit_learn_and_scipy():
    rng = random.Random(0)
    for task in ("mrpc", "cola"):
        no, yes = dpt.TASKS[task].labels
        golds, answers = rng.choices([no, yes], k=50), rng.choices([no, yes, "junk"], k=50)
        wrong = [
            answer if answer != "junk" else {no: yes, yes: no}[gold]
            for answer, gold in zip(answers, golds, strict=True)
        ]
        expected = dict(
            accuracy=metrics.accuracy_score(golds, answers), f1=metrics.f1_score(golds, wrong, pos_label=yes)
        )
        expected = expected if task == "mrpc" else dict(matthews=metrics.matthews_corrcoef(golds, wrong))
        assert score(task, answers, golds) == pytest.approx({name: 100 * value for name, value in expected.items()})
    labels = dpt.TASKS["cb"].labels
    golds, answers = rng.choices(labels, k=50), rng.choices([*labels, "junk"], k=50)
    assert score("cb", answers, golds)["f1"] == pytest.approx(
        100 * metrics.f1_score(golds, answers, labels=labels, average="macro")
    )
    golds, answers = rng.choices(labels[:2], k=50), rng.choices(labels[:2], k=50)  # a class that never occurs
    assert score("cb", answers, golds)["f1"] == pytest.approx(100 * metrics.f1_score(golds, answers, average="macro"))
    x, y = ([rng.randrange(26) / 5 for _ in range(50)] for _ in range(2))
    expected = dict(pearson=100 * stats.pearsonr(x, y)[0], spearman=100 * stats.spearmanr(x, y)[0])
    assert score("stsb", map(str, x), [*map(str, y)]) == pytest.approx(expected)


def test_worked_examples():
    golds = [["The Eiffel Tower", "tower"], ["Paris, France"], ["1889"]]
    assert score("squad", ["a Tower!", "in Paris", "never"], golds) == pytest.approx(dict(f1=50, exact_match=100 / 3))
    answers, golds = ["true", "false", "true", "true"], ["true", "false", "true", "false"]
    assert score("multirc", answers, golds, [1, 1, 2, 2]) == pytest.approx(dict(f1=80, exact_match=50))
    example = dpt.Example("", "", ["true"], "the old Man")
    verdicts = [
        dpt.interpret(dpt.TASKS["wsc"], said, example, {}) for said in ("his man", "An old man there", "old dog", "the")
    ]
    assert verdicts == ["true", "true", "false", "false"]


def test_the_published_launch_line(lab, tmp_path):
    for split, premise in dict(train="sun", val="red").items():
        rows = [dict(premise=premise, hypothesis="dog", label=label) for label in ["entailment", "not_entailment"] * 8]
        tiny.write_jsonl(tmp_path / "RTE" / f"{split}.jsonl", rows)
    line = f"--datasets=rte --model_name={lab.model('t5')} --enc_prompt_tokens 100 -ts 16 -e 2 --bottle_neck 10"
    tiny.main(SCRIPT, line, "--close_tqdm -lp", tmp_path, "--save_ckpt_dir", tmp_path / "run")
    assert (
        tiny.checkpoint(tmp_path / "run")["step"] == 2 and tiny.results(tmp_path / "run")["val_accuracy_majority"] == 50
    )
    first = json.loads((tmp_path / "run" / "val_predictions.jsonl").read_text().splitlines()[0])
    assert (first["input"], first["gold"]) == ("rte hypothesis: dog premise: red", ["entailment"])


def test_scale_lr(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (dpt.parse_args([]).lr, dpt.parse_args(["--scale_lr"]).lr) == (0.3, 0.6)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_pretrained_t5_knows_sentiment_without_a_prompt(hub, name, tmp_path):
    (tmp_path / "train.tsv").write_text(
        "sentence\tlabel\n" + "a wonderful , moving film\t1\na dull , awful mess\t0\n" * 2
    )
    flags = ["--datasets sst2 --steps 1 -el 4 -ts 2 --data", tmp_path]
    tiny.main(SCRIPT, *flags, "--model", hub(name), "--out", tmp_path / "run")
    results = tiny.results(tmp_path / "run")
    assert results["train_accuracy_untrained"] == 100
    (tmp_path / "own.csv").write_text("text,label\n" + "a,好\nb,坏\n" * 3)
    with pytest.raises(SystemExit, match="can't write the label"):
        tiny.main(SCRIPT, "--model", name, "--data", tmp_path / "own.csv", "--out", tmp_path / "own")


def test_the_baseline_is_stock_t5_and_leaves_the_model_its_prompt(lab):
    model, stock = build(lab, "-el 5"), AutoModelForSeq2SeqLM.from_pretrained(lab.model("t5"))
    batch = collate(examples((9, 3), (4, 3)), model.lm)
    expected = stock(batch.source, attention_mask=batch.mask, labels=batch.targets.view(2, 3)).loss
    torch.testing.assert_close(dpt.without_prompts(model)(batch) / 6, expected)
    assert not torch.isclose(model(batch) / 6, expected)
