"""bf16 on a CPU against fp32, and today's families."""

import importlib

import pytest
import tiny
import torch

import moe_sft
import prompt_t5_ddp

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
    scored = tiny.main(script, "--eval_only --dtype bf16 --out", tmp_path / "export", "--data", lab.data(script), *base)
    assert scored["val_loss"] == trained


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
    args = moe_sft.parse_args(lab.command("moe_sft", tmp_path, "--dtype bf16 --model", hub("distilbert/distilgpt2")))
    assert moe_sft.build_model(args, moe_sft.build_config(args), torch.device("cpu")).packs


@pytest.mark.parametrize("script, attention", [("seq2seq_pretrain", "local"), ("prompt_t5_ddp", "transient-global")])
def test_long_t5_trains(script, attention, lab, tmp_path):
    out = lab.run(script, tmp_path, "--steps 2 --model", lab.model("longt5", encoder_attention_type=attention))
    assert all(tiny.column(out, "grad_norm"))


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
