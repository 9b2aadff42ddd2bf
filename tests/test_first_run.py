"""`pytest -m cuda`: what to run first on a card. It downloads nothing. Each test runs on a CPU too."""

import random

import processes
import pytest
import tiny
import torch
from test_skills import SKILL, folder, requests_of  # noqa: F401

import rmt_qa

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
RECIPES = [*tiny.SCRIPTS, "tiny"]
HEAVY = dict(  # what a large model would turn on
    rmt_lm="--k2 2 --use_lora --lora_dropout 0 --recompute",
    seq2seq_pretrain="--optim muon --average 0.5 --recompute",
    moe_sft="--expert swiglu --bits 4 --optim paged_adamw_8bit --adapter_dim 32 --recompute",
    prompt_t5_ddp="--dec_prompt_tokens 2 --prompt_init text",
    tiny="--recompute",
)


def command(recipe, lab, out, *flags):
    """The script and its words. "tiny" is the README's headline recipe. Dropout would differ between devices."""
    if recipe != "tiny":
        return recipe, lab.command(recipe, out, "--dropout 0 --lr 3e-3", *flags)
    rng = random.Random(0)
    rows = [
        dict(input=f"{tiny.sentence(rng)}. {tiny.sentence(rng)}.", question="red?", target="dog") for _ in range(40)
    ]
    data, book = tiny.write_jsonl(lab.root / "questions.jsonl", rows), lab.root / "book.txt"
    book.write_text(" ".join(f"{tiny.sentence(rng)}." for _ in range(300)))
    model = ["--memory_noise 0 --tokenizer", lab.model("llama")]
    small = "--steps 6 --batch_size 4 --curriculum 2 --warmup 2 --log_every 1 --max_new_tokens 3 --device cpu"
    small += " --val_segments 3"
    return "rmt_qa", tiny.split([*model, "--data", data, "--filler", book, "--out", out, small, *flags])


def run(recipe, lab, out, *flags):
    script, words = command(recipe, lab, out, *flags)
    return tiny.main(script, *words)


def assert_like_losses(one, other, tolerance):
    assert tiny.column(one, "loss") == pytest.approx(tiny.column(other, "loss"), rel=tolerance)
    assert all(tiny.column(one, "grad_norm"))


@on_each_device
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_default_path_has_the_cpus_loss_resumes_generates_and_exports(recipe, device, lab, tmp_path):
    exact = run(recipe, lab, tmp_path / "exact")
    flags = f"--device {device} --dtype {'auto' if device == 'cuda' else 'bf16'}"
    with pytest.MonkeyPatch.context() as patch:
        tiny.lower_the_loss_scale(patch.setattr)  # for the cards on which auto is fp16
        with tiny.stopping_at(3):
            assert not run(recipe, lab, tmp_path / "half", flags)
        half = run(recipe, lab, tmp_path / "half", flags)
    assert_like_losses(tmp_path / "half", tmp_path / "exact", 0.05)
    assert half["val_loss"] == pytest.approx(exact["val_loss"], rel=0.05)
    assert bool(tiny.column(tmp_path / "half", "peak_memory_gb")) == (device == "cuda")

    script, _ = command(recipe, lab, "")
    assert (tmp_path / "half/export").exists() == (not script.startswith("rmt"))
    (tmp_path / "in.txt").write_text("red dog " * 200)
    short = [] if script == "prompt_t5_ddp" else ["--max_new_tokens 3"]
    tiny.main(script, flags, "--out", tmp_path / "half", "--generate", tmp_path / "in.txt", *short)
    tiny.main(script, "--out", tmp_path / "half", "--export", tmp_path / "export")  # which checks itself
    assert f"{half['val_loss']:.4g}" in (tmp_path / "export/README.md").read_text()


@on_each_device
@pytest.mark.parametrize("recipe", RECIPES)
def test_fp16_with_what_a_large_model_needs(recipe, device, lab, tmp_path, monkeypatch):
    tiny.lower_the_loss_scale(monkeypatch.setattr)
    run(recipe, lab, tmp_path / "exact", HEAVY[recipe], "--steps 4")
    flags = HEAVY[recipe], f"--steps 4 --device {device} --dtype fp16"
    with tiny.stopping_at(2):
        run(recipe, lab, tmp_path / "half", *flags)
    run(recipe, lab, tmp_path / "half", *flags)
    assert_like_losses(tmp_path / "half", tmp_path / "exact", 0.05)
    assert tiny.checkpoint(tmp_path / "half")["scaler"]["scale"] == 16


@on_each_device
@pytest.mark.parametrize("recipe", RECIPES)
def test_two_ranks_equal_one(recipe, device, lab, tmp_path, monkeypatch):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a card for each of two ranks")
    flags = f"--steps 3 --device {device}"
    processes.run(*command(recipe, lab, tmp_path / "two", flags), tmp_path / "log", 2, tiny.lower_the_loss_scale)
    tiny.lower_the_loss_scale(monkeypatch.setattr)
    run(recipe, lab, tmp_path / "one", flags, "--grad_accum 2")
    assert_like_losses(tmp_path / "two", tmp_path / "one", 0.03)


@on_each_device
def test_noisy_writes_train_and_a_text_is_read_in_batches(device, lab, tmp_path):
    run("tiny", lab, tmp_path, f"--device {device} --memory_noise 12 --story_warmup 0 --steps 4")
    assert max(tiny.column(tmp_path, "write_cost")) > 0 and all(tiny.column(tmp_path, "grad_norm"))

    model, _ = rmt_qa.load(tmp_path, device)
    tokens = list(range(5, 300)) * 8
    for bias, writes in ((-99.0, False), (99.0, True)):
        for association in model.associations:
            association.strength.bias.data.fill_(bias)
        reader = rmt_qa.read_text(model, tokens)
        assert (reader.block == 1) == writes == bool(reader.memory.any())
        one_by_one = rmt_qa.Reader(model)
        for part in torch.tensor([tokens], device=device).split(model.segment_length, dim=1):
            one_by_one.read(part)
        torch.testing.assert_close(reader.memory, one_by_one.memory)


@on_each_device
def test_skills_in_4_bits_join_and_export(device, folder, lab, tmp_path, monkeypatch):  # noqa: F811
    tiny.lower_the_loss_scale(monkeypatch.setattr)
    flags = f"--device {device} --dtype {'auto' if device == 'cuda' else 'bf16'}"
    for name in ("first", "second"):
        data = ["--data", folder / f"{name}.jsonl", "--model", lab.model("llama")]
        tiny.main("moe_skills", SKILL, "--bits 4 --steps 8", flags, *data, "--out", name)
    tiny.main("moe_skills", "--out second --export whole")
    requests = ["--requests", *(requests_of(folder, name, tmp_path / name) for name in ("first", "second"))]
    join = ["--experts_from first/export whole --steps 2 --max_new_tokens 3 --data", folder / "other.jsonl", *requests]
    results = tiny.main("moe_skills", *join, flags, "--out all")
    assert results["val_first_loss"] == pytest.approx(results["val_first_loss_alone"], rel=0.2)
    tiny.main("moe_skills", "--out all --export joined")  # which checks itself
