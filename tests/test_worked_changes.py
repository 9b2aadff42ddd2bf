"""Each worked change of docs/hacking.md trains, resumes and loads, and does what its text says."""

import importlib
import math
import re

import pytest
import tiny
import torch
import torch.nn.functional as F

import common

PAGE = (tiny.ROOT / "docs" / "hacking.md").read_text()
CHANGES = {title: rest for title, *rest in re.findall(r"### ([^\n]+)\n.*?```diff (\w+)\.py\n(.*?)```", PAGE, re.S)}
CHECKS = {}
CLOSE = dict(rtol=1e-4, atol=1e-4)


def checks(title):
    return lambda check: CHECKS.setdefault(title, check)


@pytest.mark.parametrize("title", CHANGES)
def test_a_worked_change(title, lab, tmp_path):
    script, diff = CHANGES[title]
    hunks = [hunk.splitlines(True) for hunk in diff.split("@@\n")]
    changes = [["".join(line[1:] for line in hunk if line[0] == sign) for sign in "-+"] for hunk in hunks]
    hacked = tiny.hack(script, tmp_path, *changes)
    news = tiny.write_jsonl(tmp_path / "news.jsonl", [dict(text=f"red {i}", label=i % 4) for i in range(20)])
    flags = {"A new flag": ["--prompt_scale 2"], "A new task": ["--datasets news --data", news]}.get(title, [])
    for name, steps in [("whole", 6), ("parts", 3), ("parts", 6)]:
        hacked.main(lab.command(script, tmp_path / name, *flags, f"--steps {steps}"))
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    loaded = hacked.load(tmp_path / "whole")[0]
    saved = common.read_checkpoint(tmp_path / "whole")["model"]
    assert all(any(torch.equal(t, own) for own in loaded.state_dict().values()) for t in saved.values())
    CHECKS[title](hacked, loaded, tmp_path / "whole")


def wrapped(hacked, lm, out):
    """seq2seq's model in training, and a batch of two pairs."""
    model = hacked.Seq2Seq(lm, hacked.parse_args(["--out", out])).train()
    return model, model.collate([([9, 8, 7, 1], [20, 21, 1]), ([6, 1], [22, 1])])


def stock_logits(lm, batch, copies=1):
    source, mask, shifted = (torch.cat([x] * copies) for x in batch[:3])
    logits = lm(input_ids=source, attention_mask=mask.long(), decoder_input_ids=shifted).logits
    return [part.flatten(0, 1)[batch.scored] for part in logits.chunk(copies)]


@checks("A new flag")
def the_encoder_reads_twice_the_prompt(hacked, model, out):
    source = torch.arange(5, 9)[None]
    fed = torch.cat([2 * model.factors[0] @ model.factors[1], model.lm.shared(source[0])])
    expected = model.lm.encoder(inputs_embeds=fed[None]).last_hidden_state
    torch.testing.assert_close(model.encode(source, source > 0).states, expected, **CLOSE)


@checks("Logging a value of your own")
def the_log_has_the_memorys_norm(hacked, model, out):
    assert tiny.column(out, "memory_norm")[-1] == pytest.approx(tiny.checkpoint(out)["model"]["memory"].norm().item())


@checks("A metric of your own")
def it_is_logged_and_among_the_results(hacked, lm, out):
    for scores in (tiny.results(out), tiny.metrics(out, "val_loss")[-1]):
        assert 2 ** scores["val_bits"] == pytest.approx(math.exp(scores["val_loss"]))


@checks("Examples from a Python generator")
def each_target_is_its_source_reversed(hacked, lm, out):
    model, _ = wrapped(hacked, lm, out)
    (batch,), (later,) = (hacked.fetch(model, None, step) for step in (1, 2))
    sources = [row[real].tolist() for row, real in zip(batch.source, batch.mask, strict=True)]
    assert batch.targets.tolist() == [token for source in sources for token in [*source[-2::-1], source[-1]]]
    assert len(sources) == 32 and batch.targets.tolist() != later.targets.tolist()


@checks("The learning rate of a new module")
def only_the_memory_and_the_gate_learn_faster(hacked, model, out):
    fast, rest = hacked.build_optimizer(model, list(model.parameters())).param_groups
    assert fast["scale"] == 100 and set(fast["params"]) == {model.memory, model.gate}
    assert "scale" not in rest and model.mixer.weight in set(rest["params"])
    model.next_state(None, torch.randn(1, 2, 32)).sum().backward()
    assert model.mixer.weight.grad.any()


@checks("A second loss term")
def the_loss_gains_the_squared_log_partition(hacked, lm, out):
    model, batch = wrapped(hacked, lm, out)
    lm.eval()
    (logits,) = stock_logits(lm, batch)
    expected = F.cross_entropy(logits, batch.targets, reduction="sum", label_smoothing=0.1)
    z_loss = logits.exp().sum(-1).log().square().sum()
    assert (model(batch) - expected).item() == pytest.approx(1e-4 * z_loss.item(), rel=0.01)


@checks("State that must be saved")
def the_buffer_is_the_running_norm(hacked, model, out):
    usual = 1.0
    for norm in tiny.column(out, "grad_norm"):
        usual += 0.1 * (norm - usual)
    assert tiny.checkpoint(out)["model"]["usual_norm"].item() == pytest.approx(usual, rel=1e-5)


@checks("Another memory update")
def half_of_the_old_state_stays(hacked, model, out):
    state, written = torch.randn(2, 1, 2, 32)
    stock = importlib.import_module("rmt_lm").RMT.next_state(model, state, written)
    torch.testing.assert_close(model.next_state(state, written), (state + stock) / 2)


@checks("Another router")
def the_gates_are_probabilities_among_all_experts(hacked, lm, out):
    experts, (x, h) = lm.experts[0], torch.randn(2, 1, 32)
    top = experts.router(x)[0].softmax(-1).topk(2)
    added = sum(p * F.gelu(h @ experts.down[e].T) @ experts.up[e] for p, e in zip(*top, strict=True))
    torch.testing.assert_close(experts(x, h) - h, added, rtol=1e-3, atol=1e-6)


@checks("R-Drop")
def two_passes_are_pulled_together(hacked, lm, out):
    model, batch = wrapped(hacked, lm, out)
    torch.manual_seed(0)
    p, q = (logits.log_softmax(-1) for logits in stock_logits(lm, batch, copies=2))
    both = sum(F.cross_entropy(one, batch.targets, reduction="sum", label_smoothing=0.1) for one in (p, q))
    apart = sum(F.kl_div(a, b, reduction="sum", log_target=True) for a, b in [(p, q), (q, p)])
    torch.manual_seed(0)
    assert apart > 0.01 and model(batch).item() == pytest.approx((both / 2 + 2.5 * apart / 2).item(), rel=1e-4)


@checks("ULPT")
def b_stays_at_its_start(hacked, model, out):
    hacked.main(["--out", out, "--steps", 9, "--device", "cpu"])
    later = tiny.checkpoint(out)["model"]
    A, B = model.factors
    assert torch.equal(later["factors.1"], B) and not torch.equal(later["factors.0"], A)
    assert model.shift.any() and (model.scale != 1).any()
    torch.testing.assert_close(model.encoder_prompt(), A @ B * model.scale + model.shift)


@checks("A new task")
def the_task_has_its_labels_and_metrics(hacked, model, out):
    (found,) = hacked.classify(model, model.tokenizer, "red 1")
    assert [*found["probabilities"]] == ["world", "sports", "business", "technology"]
    assert {"train_accuracy", "train_f1"} <= tiny.results(out).keys()
