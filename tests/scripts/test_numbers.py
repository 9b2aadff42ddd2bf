"""A number says what it is."""

import importlib
from pathlib import Path
from unittest import mock

import pytest
import tiny

import run_folder


@pytest.mark.parametrize("script", [*tiny.SCRIPTS, "rmt_qa"])
def test_the_speed_counts_the_input_tokens_that_were_read(script, lab, monkeypatch):
    module, counts, texts = importlib.import_module(script), [], []
    collating = module.Seq2Seq if script == "seq2seq_pretrain" else module
    collate = collating.collate
    sizes = dict(
        rmt_lm=lambda model, texts, *_: sum(text.length for text in texts),
        rmt_qa=lambda model, texts, *_: sum(text.length for text in texts),
        seq2seq_pretrain=lambda model, pairs: sum(len(source) + len(target) for source, target in pairs),
        moe_sft=lambda examples, _: sum(len(example.tokens) - 1 for example in examples),
        prompt_t5_ddp=lambda sources, *_: sum(map(len, sources)),
    )
    monkeypatch.setattr(collating, "collate", lambda *args: texts.append(sizes[script](*args)) or collate(*args))
    monkeypatch.setattr(
        run_folder.Run, "start", mock.create_autospec(run_folder.Run.start, side_effect=clearing(texts))
    )
    monkeypatch.setattr(run_folder.Run, "count", lambda run, tokens, finite: counts.append(float(tokens)))
    rows = [dict(input="red " * (1 + 9 * i), question="dog?", target="sun") for i in range(8)]
    flags = ["--batch_size 4 --data", tiny.write_jsonl(Path("asked.jsonl"), rows)] * (script == "rmt_qa")
    with tiny.stopping_at(1):
        lab.run(script, "run", *flags)
    assert counts == texts[:1]


def clearing(texts, start=run_folder.Run.start):
    """What was collated before the loop doesn't count."""
    return lambda *args, **state: start(*args, **state) or texts.clear()


def test_the_logged_loss_is_the_cross_entropy_and_the_cost_of_writing_stands_beside_it(lab):
    flags = "--memory associative --lr 0 --dropout 0"  # the values stay zero, so the noise changes no prediction
    plain, noisy = (lab.run("rmt_qa", str(noise), flags, f"--memory_noise {noise}") for noise in (0, 50))
    assert tiny.column(noisy, "loss") == pytest.approx(tiny.column(plain, "loss"))
    assert tiny.column(noisy, "write_cost")[-1] > 0.1 and not tiny.column(plain, "write_cost")


def test_results_print_as_a_table_with_their_rows_and_baselines(lab, capsys):
    rows = [dict(text=f"{word} {i}", label=["good", "bad"][i % 2]) for i in range(3) for word in tiny.WORDS]
    data = tiny.write_jsonl(Path("rows.jsonl"), rows[12:]), tiny.write_jsonl(Path("val.jsonl"), rows[:12])
    out = lab.run("prompt_t5_ddp", "run", "--prompt_init text --classes ranked --data", data[0], "--val_data", data[1])
    log, results = capsys.readouterr().err, tiny.results(out)
    lines = [line.split() for line in log.splitlines()]
    assert "this model no prompt commonest answer".split() in lines and "val is 12 rows" in log
    assert [
        "val_accuracy",
        *(f"{results[f'val_accuracy{end}']:.4g}" for end in ("", "_untrained", "_majority")),
    ] in lines
    assert f"at step 0: val_loss {tiny.metrics(out, 'val_loss')[0]['val_loss']:.4g}" in log
    assert "val is 12 rows" in (out / "export/README.md").read_text()


@pytest.mark.parametrize("script", ["rmt_qa", "seq2seq_pretrain", "moe_sft", "prompt_t5_ddp"])
def test_the_held_out_rows_dont_depend_on_the_seed_and_init_from_inherits_them(script, lab):
    keys = dict(rmt_qa=("question", "target"), seq2seq_pretrain=("source", "target"), moe_sft=("prompt", "completion"))
    asked, answer = keys.get(script, ("text", "label"))
    rows = [{asked: f"{a} {b}", answer: f"{b} {a}"} for a in tiny.WORDS for b in tiny.WORDS[:3]]
    rows = [row | dict(input="red.") if script == "rmt_qa" else row for row in rows]
    flags = ["--steps 1 --data", tiny.write_jsonl(Path("rows.jsonl"), rows)]

    def held(out, *more):
        return tiny.checkpoint(lab.run(script, out, *flags, *more))["notes"]["hold_out"]

    assert held("a") == held("b", "--seed 1") != held("c", "--split_seed 1") == held("d", "--init_from c")


def test_the_corrupted_spans_of_validation_dont_depend_on_the_seed(lab):
    flags = ["--model None --size tiny --vocab_size 500 --max_length 32 --steps 1 --data", lab.data("rmt_lm")]
    out = lab.run("seq2seq_pretrain", "run", *flags)
    assert tiny.main("seq2seq_pretrain", "--eval_only --seed 1 --out run") == pytest.approx(tiny.results(out))
