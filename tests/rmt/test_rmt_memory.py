"""The gated and associative memories against versions written from their formulas."""

import math
from pydoc_data.topics import topics

import pytest
import tiny
import torch
import torch.nn.functional as F
from test_rmt import M, S, build, random_tokens, read
from transformers import AutoModelForCausalLM

import common
import rmt_lm
import rmt_qa
from rmt_lm import Corpus, build_tokenizer

ASSOCIATIVE = f"--memory associative --key_width 4 --input_size {S + M}"
KINDS = dict(paper="--memory paper", gated="--memory gated", associative=ASSOCIATIVE)
close = dict(rtol=2e-3, atol=2e-3)


def phi(x):
    u = torch.cat([x.relu(), (-x).relu()])
    return torch.cat([u * u.roll(j) for j in (1, 2, 3)])


def naive_armt(model, tokens):
    """One text through Llama's layers, with each read and each write spelled out vector by vector."""
    lm, logits = model.lm.model, []
    A, z = [torch.zeros(24, 32) for _ in lm.layers], [torch.zeros(24) for _ in lm.layers]
    for t, segment in enumerate(tokens.split(S)):
        h = torch.cat([lm.embed_tokens(segment), model.memory])
        rotary = lm.rotary_emb(h[None], torch.arange(len(h))[None])
        for i, (layer, w) in enumerate(zip(lm.layers, model.associations, strict=True)):
            if t:
                queries = [phi(w.query.weight @ row) for row in h]
                h = h + torch.stack([q @ A[i] / (q @ z[i] + 1e-5) for q in queries])
            h = layer(h[None], position_embeddings=rotary)[0]
            old_A, old_z = A[i], z[i]
            for m in h[-M:]:
                k, v = phi(w.key.weight @ m), w.value.weight @ m
                beta = torch.sigmoid(w.strength.weight[0] @ m + w.strength.bias)
                gamma = (1 - (k @ old_z + 1e-5) / (k @ k + 1e-5)).clamp(0, 1).detach() if t else 1
                A[i] = A[i] + beta * torch.outer(k, v - k @ old_A / (k @ old_z + 1e-5))
                z[i] = z[i] + gamma * k
        logits.append(model.lm.lm_head(lm.norm(h[:-M])))
    return torch.cat(logits)


def naive_gated(model, tokens):
    memory, logits = model.memory, []
    for segment in tokens.split(S):
        out = model.lm(inputs_embeds=torch.cat([memory, model.embed(segment), memory])[None], output_hidden_states=True)
        h = out.hidden_states[-1][0, -M:]
        median = h.detach().abs().sort().values[:, 15:16]  # the lower one, of 32
        memory = model.memory + model.gate * (h / median).tanh()
        logits.append(out.logits[0, M:-M])
    return torch.cat(logits)


def teacher_forced(model, tokens):
    logits = []
    with model.lm.get_output_embeddings().register_forward_hook(
        lambda head, x, y: logits.append(y.unflatten(0, (len(tokens), -1)))
    ):
        loss = read(model, tokens, 0)[1]
    return torch.cat(logits, 1), loss


@pytest.mark.parametrize("kind, naive", [("associative", naive_armt), ("gated", naive_gated)])
@pytest.mark.parametrize("flags", ["", "--recompute"])
def test_logits_and_gradients_equal_the_formulas(lab, kind, naive, flags):
    model, tokens = tiny.shake(build(lab, "llama", f"{KINDS[kind]} {flags}")), random_tokens(2, 4 * S + 1)
    expected = torch.stack([naive(model, row[:-1]) for row in tokens])
    F.cross_entropy(expected.flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum").backward()
    gradients = tiny.gradients(model)
    model.zero_grad()
    logits, loss = teacher_forced(model, tokens)
    loss.backward()
    torch.testing.assert_close(logits, expected, **close)
    torch.testing.assert_close(tiny.gradients(model), gradients, rtol=1e-2, atol=1e-2)
    assert all(weight.grad.any() for weight in model.memory_weights())


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "opt", "bloom"])
def test_untrained_associative_memory_is_the_backbone_on_each_segment(lab, family):
    model, tokens = build(lab, family, ASSOCIATIVE), random_tokens(1, 3 * S + 1)
    stock = AutoModelForCausalLM.from_pretrained(lab.model(family))(tokens[:, :-1].view(3, S)).logits
    torch.testing.assert_close(
        read(model, tokens, 0)[1], F.cross_entropy(stock.flatten(0, 1), tokens[0, 1:], reduction="sum")
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family, overlap, prompt", [("llama", 0, 1), ("lfm2", 2, 2 * S + 2)])
def test_generation_equals_teacher_forcing(lab, kind, family, overlap, prompt):
    model, tokens = tiny.shake(build(lab, family, f"{KINDS[kind]} --overlap {overlap}")).eval(), random_tokens(1, 26)
    reader = model.reader()
    logits = [reader.read(part) for part in [tokens[:, :prompt], *tokens[:, prompt:-1].split(1, 1)]]
    expected = teacher_forced(model, F.pad(tokens, (overlap, 0), value=rmt_lm.PADDING))[0]
    torch.testing.assert_close(torch.stack(logits), expected[0, prompt - 1 :], **close)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_text_may_be_read_in_parts_of_any_size(lab, family):
    model, tokens = tiny.shake(build(lab, family, ASSOCIATIVE)).eval(), random_tokens(1, 26)
    reader = model.reader()
    logits = [reader.read(part) for part in tokens[:, :-2].split(3, dim=1)]
    torch.testing.assert_close(torch.stack(logits), teacher_forced(model, tokens)[0][0, 2::3], **close)


@pytest.mark.parametrize("kind", ["gated", "associative"])
def test_k2_cuts_the_gradient_and_streaming_carries_the_memory(lab, kind):
    model = tiny.shake(build(lab, "gpt_neox", f"{KINDS[kind]} --k2 2 --stream"))
    read(model, torch.arange(10, 11 + 4 * S)[None], 3 * S)[1].backward()
    touched = model.lm.get_input_embeddings().weight.grad[10 : 10 + 4 * S].view(4, -1).any(1)
    assert touched.tolist() == [False, False, True, True]
    tokens = random_tokens(40 * S + 1)
    streamed = rmt_lm.evaluate(model, Corpus(tokens.numpy(), S, model.args), 1)["loss"]
    assert streamed == pytest.approx(read(model, tokens[None], 0)[1].item() / (40 * S), rel=1e-4)


@pytest.mark.parametrize("flags", ["--freeze_model_weights --dtype bf16", "--optimizer muon"])
def test_associative_memory_trains_resumes_and_exports(lab, tmp_path, flags):
    whole = lab.run("rmt_qa", tmp_path / "whole", ASSOCIATIVE, flags)
    for steps in (3, 6):
        parts = lab.run("rmt_qa", tmp_path / "parts", ASSOCIATIVE, flags, f"--steps {steps}")
    tiny.assert_same_weights(whole, parts)
    tiny.main("rmt_qa", "--out", whole, "--export", tmp_path / "export")
    trained, exported = (rmt_qa.load(path)[0] for path in (whole, tmp_path / "export"))
    assert trained.associations[0].value.weight.any()
    torch.testing.assert_close(read(exported, random_tokens(1, 20), 0)[1], read(trained, random_tokens(1, 20), 0)[1])


def test_new_runs_are_gated_and_earlier_ones_stay_as_they_were(lab, tmp_path):
    assert tiny.checkpoint(lab.run("rmt_lm", tmp_path, "--steps 1"))["args"]["memory"] == "gated"
    earlier = tiny.ROOT / "tests/format1/rmt_lm"
    for flags in (["--out"], ["--eval_only", "--out"], ["--out", str(tmp_path / "new"), "--init_from"]):
        args = rmt_lm.parse_args([*flags, str(earlier)])
        assert (args.memory, args.memory_lr_scale) == ("paper", 1)


@pytest.mark.hub
@pytest.mark.parametrize("kind", ["gated", "associative"])
def test_an_untrained_memory_leaves_a_pretrained_model_its_perplexity(hub, kind):
    text = " ".join(topics["objects"].split())
    flags = dict(gated="--input_size 128", associative="--input_size 126")[kind]
    args = rmt_qa.parse_args(f"--model {hub('distilbert/distilgpt2')} --memory {kind} {flags}".split())
    tokenizer = build_tokenizer(args)
    torch.manual_seed(args.seed)  # the first memory is random
    model, tokens = rmt_qa.build_model(args, tokenizer, {}).eval(), torch.tensor([tokenizer.encode(text)[:497]])
    with torch.no_grad():
        alone = F.cross_entropy(model.lm(tokens[:, :-1].view(4, 124)).logits.flatten(0, 1), tokens[0, 1:])
        assert math.exp(read(model, tokens, 0)[1] / 496 - alone) < 1.1


def test_under_noise_each_write_costs_its_strength(lab):
    model, tokens = build(lab, "llama", ASSOCIATIVE).eval(), random_tokens(3, 4 * S + 1)
    for association in model.associations:  # the values are zero still, so only the cost tells the two apart
        association.strength.weight.data.zero_()
        association.strength.bias.data.fill_(2.0)
    writes = 3 * 3 * len(model.associations) * M  # windows x segments that write x layers x memory tokens
    added = read(model, tokens, 0, noise=1.0)[3]
    assert added.item() == pytest.approx(0.004 * writes * math.log(1 + math.exp(2 + 0.7)), rel=1e-2)


def test_noise_pushes_a_write_both_ways():
    """Or evaluation, which has no push, would write more faintly than training ever did."""
    torch.manual_seed(0)
    association = tiny.shake(rmt_qa.Association(8, common.Args(key_width=4, exact_writes=False)))
    state, m = torch.zeros(2000, 24, 9), torch.randn(1, 1, 8).expand(2000, -1, -1)
    plain, pushed = (association.write(state, m, noise)[..., :-1].norm(dim=(1, 2)) for noise in (0.0, 3.0))
    assert (pushed < plain).float().mean().item() == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize(
    "script, flags, expected",
    [("rmt_lm", "--seed 0", [0, 0, 0.5, 1, 1.5, 2, 2]), ("rmt_qa", "--story_warmup 0.5", [0, 0, 0, 0, 0, 0, 1])],
)
def test_memory_noise_rises_from_20_to_60_percent_of_the_run(script, flags, expected, lab, monkeypatch):
    noises, noise = [], rmt_lm.memory_noise
    monkeypatch.setattr(rmt_lm, "memory_noise", lambda *args: noises.append(noise(*args)) or 0.0)
    rows = [dict(input=f"{word}.", question="red?", target="dog") for word in tiny.WORDS]
    data = ["--data", tiny.write_jsonl(lab.root / "asked.jsonl", rows)] * (script == "rmt_qa")
    lab.run(script, "run", "--steps 10 --memory_noise 2", flags, *data)
    assert noises[:7] == pytest.approx(expected)
