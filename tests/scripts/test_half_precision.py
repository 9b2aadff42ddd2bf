"""bf16 on a CPU against fp32, today's families, and speed tricks that fail their proofs."""

import importlib
from unittest import mock

import processes
import pytest
import tiny
import torch
import transformers

import common
import moe_sft
import prompt_t5_ddp
import rmt_lm
from nanokit import speed

TOLERANCE = 0.02  # of a loss in bf16, relative to that in fp32
each_script = pytest.mark.parametrize("script", tiny.SCRIPTS)


@each_script
def test_bf16_trains_resumes_starts_a_run_loads_and_exports(script, lab, tmp_path):
    flags = ["--dropout 0", *["--use_lora --lora_dropout 0"] * (script == "rmt_lm")]
    exact, whole = (lab.run(script, tmp_path / d, *flags, f"--steps 4 --dtype {d}") for d in ("fp32", "bf16"))
    assert tiny.column(whole, "loss") == pytest.approx(tiny.column(exact, "loss"), rel=TOLERANCE)
    assert tiny.column(whole, "loss") != tiny.column(exact, "loss")
    for steps in (2, 4):
        parts = lab.run(script, tmp_path / "parts", *flags, f"--steps {steps} --dtype bf16")
    tiny.assert_same_weights(whole, parts)

    trained = pytest.approx(tiny.results(exact)["val_loss"], rel=TOLERANCE)
    started = lab.run(script, tmp_path / "started", *flags, "--steps 1 --lr 0 --dtype bf16 --init_from", exact)
    assert tiny.results(started)["val_loss"] == trained
    assert not importlib.import_module(script).load(whole)[0].training
    tiny.main(script, "--dtype bf16 --out", whole, "--export", tmp_path / "export")
    base = ["--model", lab.model("t5")] * (script == "prompt_t5_ddp")
    tiny.main(script, "--eval_only --dtype bf16 --out", tmp_path / "export", "--data", lab.data(script), *base)
    assert tiny.results(tmp_path / "export")["val_loss"] == trained


def test_a_frozen_tied_head_follows_the_trained_embedding(lab, tmp_path):
    full = lab.run("rmt_lm", tmp_path / "full", "--steps 30")
    flags = ["--lr 0 --dtype bf16 --freeze_model_weights --init_from", full]
    for steps in (1, 2):
        frozen = lab.run("rmt_lm", tmp_path / "frozen", f"--steps {steps}", *flags)
        assert tiny.results(frozen)["val_loss"] == pytest.approx(tiny.results(full)["val_loss"], rel=TOLERANCE)


def test_the_prompts_head_computes_in_fp32(lab, tmp_path):
    model = prompt_t5_ddp.build_model(prompt_t5_ddp.parse_args(lab.command("prompt_t5_ddp", tmp_path, "--dtype bf16")))
    with torch.autocast("cpu"):
        assert model.lm.lm_head(torch.ones(32, dtype=torch.bfloat16)).dtype == torch.float32


@pytest.mark.hub
def test_the_real_gpt2_packs_in_bf16(hub, lab, tmp_path):
    argv = lab.command("moe_sft", tmp_path, "--dtype bf16 --model", hub("distilbert/distilgpt2"))
    assert moe_sft.build_model(moe_sft.parse_args(argv), torch.device("cpu")).attention == "packed"


def doubled(function):
    return lambda *args, **options: 2 * function(*args, **options)


def broken(function):
    return lambda *args, **options: 1 / 0


@pytest.mark.parametrize(
    "script, family, name, spoil, trick",
    [
        ("rmt_lm", "llama", "rotate", doubled, "shortening the last layer"),
        ("rmt_lm", "gpt2", "skipping_last_block", broken, "shortening the last block"),
        ("moe_sft", "llama", "packed_attention", broken, "packing examples"),
        ("moe_sft", "llama", "head_logits", doubled, "running the head"),
        ("prompt_t5_ddp", "t5", "mask_once", broken, "masking the encoder"),
        ("prompt_t5_ddp", "t5", "CrossAttention", broken, "reordered cross-attention"),
        ("prompt_t5_ddp", "t5", "attending_along", lambda _: lambda *_: torch.no_grad(), "ranking all labels"),
    ],
)
def test_a_failed_proof_takes_the_stock_path(script, family, name, spoil, trick, lab, tmp_path, monkeypatch, capsys):
    flags = ["--steps 3 --dropout 0 --model", lab.model(family)]
    if script == "prompt_t5_ddp":
        rows = [dict(text=word, label=["red dog", "red sun", "map"][i % 3]) for i, word in enumerate(tiny.WORDS)]
        flags += ["--data", tiny.write_jsonl(tmp_path / "table.jsonl", rows)]
    fast = lab.run(script, tmp_path / "fast", *flags)
    assert "stock path" not in capsys.readouterr().err
    module = importlib.import_module(script)
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    stock = lab.run(script, tmp_path / "stock", *flags)
    assert any(trick in line and "stock path" in line for line in capsys.readouterr().err.splitlines())
    for key in ("loss", "val_loss"):
        assert tiny.column(stock, key) == pytest.approx(tiny.column(fast, key), rel=1e-3)


def test_the_shortcut_fires_on_the_built_in_model(lab, tmp_path):
    args = rmt_lm.parse_args(["--model_cfg", "tiny", "--dtype", "fp32", "--out", str(tmp_path)])
    assert rmt_lm.build_model(args, range(50), {}).shortcuts == ["block", "layer"]


def test_moe_trains_gemma_2_from_its_stock_logits(lab, tmp_path):
    flags = ["--model", lab.model("gemma2")]
    untrained = lab.run("moe_sft", tmp_path / "untrained", "--steps 1 --lr 0", *flags)
    stock, tokens = transformers.AutoModelForCausalLM.from_pretrained(flags[1]), torch.arange(9)[None]
    torch.testing.assert_close(moe_sft.load(untrained)[0](tokens).logits, stock(tokens).logits)
    assert tiny.results(lab.run("moe_sft", tmp_path / "run", *flags))["val_loss"] < tiny.results(untrained)["val_loss"]


@pytest.mark.parametrize("script", ["seq2seq_pretrain", "prompt_t5_ddp"])
@pytest.mark.parametrize("attention", ["local", "transient-global"])
def test_long_t5_trains(script, attention, lab, tmp_path):
    out = lab.run(script, tmp_path, "--steps 2 --model", lab.model("longt5", encoder_attention_type=attention))
    assert all(tiny.column(out, "grad_norm"))


@pytest.mark.parametrize("script, family", [("rmt_lm", "gemma3"), ("seq2seq_pretrain", "t5gemma2")])
def test_a_vision_tower_doesnt_stop_ddp(script, family, lab, tmp_path):
    tiny.multimodal(tmp_path / "base", family)
    flags = ["--steps 3 --dropout 0 --model", tmp_path / "base"]
    processes.run(script, lab.command(script, tmp_path / "two", *flags), tmp_path / "log", ranks=2)
    one = lab.run(script, tmp_path / "one", *flags, "--grad_accum 2")
    assert tiny.column(tmp_path / "two", "loss") == pytest.approx(tiny.column(one, "loss"), rel=1e-3)


def test_lora_on_mamba_is_refused_by_name(lab, tmp_path):
    with pytest.raises(SystemExit, match="can't put LoRA on a MambaForCausalLM"):
        lab.run("rmt_lm", tmp_path, "--use_lora --model", lab.model("mamba"))


def test_recomputed_layers_are_compiled(lab, tmp_path, monkeypatch):
    from torch._dynamo.testing import CompileCounter

    torch._dynamo.reset()
    counter, compile = CompileCounter(), torch.compile
    flags = ["--steps 2 --dropout 0 --recompute --model", lab.model("llama", num_hidden_layers=1)]
    plain = lab.run("moe_sft", tmp_path / "plain", *flags)
    monkeypatch.setattr(torch, "compile", lambda part, **options: compile(part, backend=counter, **options))
    compiled = lab.run("moe_sft", tmp_path / "compiled", *flags, "--compile")
    assert tiny.column(compiled, "loss") == pytest.approx(tiny.column(plain, "loss"), rel=1e-3)
    assert counter.op_count > 50


@pytest.mark.parametrize("free_gb, recomputes", [(70, False), (16, True)])
def test_a_card_recomputes_only_when_its_memory_is_short(free_gb, recomputes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gb * 1e9, 80e9))
    config = transformers.LlamaConfig(num_hidden_layers=28, hidden_size=3584)
    lm = mock.Mock(config=config, device=torch.device("cuda"), parameters=list)
    speed.settle_recompute(lm, 4 * 512, common.Args(recompute=None, dtype="bf16", eval_only=True))
    assert lm.activation_checkpointing_enable.called == recomputes
