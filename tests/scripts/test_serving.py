"""What load() and the exports give can stand behind a server."""

import concurrent.futures
import json
import subprocess
import sys

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import common
import prompt_t5_ddp
import rmt_qa

OPEN = """
import json, sys, torch, peft, transformers as hf
sys.modules["common"] = None  # and so all of our files
found = {}
for script, folder in json.loads(sys.argv[1]).items():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        auto = hf.AutoModelForCausalLM if script in ("rmt_lm", "moe_sft") else hf.AutoModelForSeq2SeqLM
        base = sys.argv[2] if script == "prompt_t5_ddp" else folder
        model = auto.from_pretrained(base, dtype=dtype, trust_remote_code=True)
        model = peft.PeftModel.from_pretrained(model, folder) if script == "prompt_t5_ddp" else model
        tokenizer = hf.AutoTokenizer.from_pretrained(base, trust_remote_code=True)
        batch = tokenizer(["red <|end|> dog </s>", "sun"], padding=True, return_tensors="pt")
        loss = model(**batch, labels=batch.input_ids).loss.item()
        model.generate(**batch, max_new_tokens=2)
        found.setdefault(script, []).append([loss, batch.input_ids[0].tolist(), tokenizer.padding_side])
print(json.dumps(found))
"""


def exported(lab, script, tmp_path, *flags):
    out = lab.run(script, tmp_path / script, "--steps 3", *flags)
    tiny.main(script, "--out", out, "--export", tmp_path / f"{script}-export")
    return tmp_path / f"{script}-export"


def table(tmp_path):
    rows = [dict(text=word, label=["red dog", "red sun", "map"][i % 3]) for i, word in enumerate(tiny.WORDS)]
    return tiny.write_jsonl(tmp_path / "table.jsonl", rows)


def assert_safe_under_threads(call):
    """`call(n)` takes an input of n tokens."""
    sizes = range(3, 15)
    alone = [torch.no_grad()(call)(n) for n in sizes]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert list(pool.map(torch.no_grad()(call), [*sizes] * 20)) == alone * 20
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_a_moe_export_under_threads(family, lab, tmp_path):
    folder = exported(lab, "moe_sft", tmp_path, "--model", lab.model(family))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert_safe_under_threads(lambda n: model(torch.arange(n)[None]).logits[0, -1].tolist())


@pytest.mark.parametrize("family, memory", [("llama", "associative"), ("opt", "gated")])
def test_rmt_under_threads(family, memory, lab, tmp_path):
    flags = [f"--memory {memory} --use_adapter --adapter_bottleneck_dim 4 --model", lab.model(family)]
    model, _ = rmt_qa.load(exported(lab, "rmt_qa", tmp_path, *flags))
    assert_safe_under_threads(lambda n: rmt_qa.Reader(model).read(torch.arange(n + 4)[None]).tolist())


def test_classify_under_threads(lab, tmp_path):
    model, tokenizer = prompt_t5_ddp.load(lab.run("prompt_t5_ddp", tmp_path / "run", "--data", table(tmp_path)))
    assert_safe_under_threads(lambda n: prompt_t5_ddp.classify(model, tokenizer, ["a" * n, "red"]))


def test_exports_load_in_any_precision_without_our_code(lab, tmp_path):
    folders = {script: str(exported(lab, script, tmp_path)) for script in tiny.SCRIPTS}
    command = [sys.executable, "-I", "-c", OPEN, json.dumps(folders), lab.model("t5")]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    for script, [(loss, tokens, side), *halves] in json.loads(job.stdout).items():
        base = transformers.AutoTokenizer.from_pretrained(lab.command(script, "unused")[1])
        assert tokens == base("red <|end|> dog </s>").input_ids
        assert side == ("left" if script in ("rmt_lm", "moe_sft") else "right")
        assert [half[0] for half in halves] == pytest.approx([loss, loss], rel=0.02)


@pytest.mark.parametrize("script", ["rmt_lm", "seq2seq_pretrain", "moe_sft"])
def test_an_export_keeps_fp32_unless_another_is_typed(script, lab, tmp_path):
    family = "t5" if script == "seq2seq_pretrain" else "llama"
    folder = exported(lab, script, tmp_path, "--model", lab.model(family, dtype="bfloat16"))
    assert {w.dtype for w in load_file(folder / "model.safetensors").values()} == {torch.float32}
    assert script == "rmt_lm" or not (folder / "trained.safetensors").exists()  # no weight is there twice
    folder = tmp_path / "half"
    tiny.main(script, "--dtype bf16 --device cuda --out", tmp_path / script, "--export", folder)  # it needs no card
    assert {w.dtype for w in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("script, family", [("moe_sft", "llama"), ("seq2seq_pretrain", "flan")])
def test_an_export_has_the_keys_that_transformers_4_reads(script, family, lab, tmp_path):
    rope = dict(rope_theta=123.0) if family == "llama" else {}
    folder = exported(lab, script, tmp_path, "--model", lab.model(family, **rope))
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    assert config.get("rope_theta") == rope.get("rope_theta") and config["tie_word_embeddings"] is False
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in tokenizer
    assert b'"lm_head.weight"' in (folder / "model.safetensors").read_bytes()  # since the config says that it is untied


def test_a_new_tokenizer_keeps_its_leading_space_under_transformers_4(lab, tmp_path):
    folder = exported(lab, "seq2seq_pretrain", tmp_path, "--model None --size tiny --vocab_size 400")
    assert json.loads((folder / "tokenizer_config.json").read_text())["add_prefix_space"]


def test_prompts_share_one_t5(lab, tmp_path):
    flags = ["--steps 2 --data", table(tmp_path)]
    runs = [lab.run("prompt_t5_ddp", tmp_path / str(seed), *flags, f"--seed {seed}") for seed in (0, 1)]
    first, _ = prompt_t5_ddp.load(runs[0])
    before = prompt_t5_ddp.classify(first, first.tokenizer, "red")
    second, tokenizer = prompt_t5_ddp.load(runs[1], model=first)
    assert second.lm is first.lm and tokenizer is first.tokenizer
    assert prompt_t5_ddp.classify(first, tokenizer, "red") == before
    alone = prompt_t5_ddp.classify(*prompt_t5_ddp.load(runs[1]), "red")
    assert prompt_t5_ddp.classify(second, tokenizer, "red") == alone != before
    other = lab.run("prompt_t5_ddp", tmp_path / "other", *flags, "--model", lab.model("flan"))
    with pytest.raises(common.UserError, match="whose weights are not those of"):
        prompt_t5_ddp.load(other, model=first)
