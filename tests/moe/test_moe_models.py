"""Today's model families, the balance over an update, and the export in a process without this repo."""

import json
import subprocess
import sys
from unittest import mock

import peft
import pytest
import tiny
import torch
import transformers
from test_moe import CPU, TOKENS, build, examples, step

import common
import moe_sft
import stock_models

OPEN_THE_EXPORT = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

answers = {}
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    chat = [dict(role="user", content="red dog")]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**prompt, max_new_tokens=8)[0, prompt.input_ids.shape[1] :].tolist()
    text = tokenizer.decode([token for token in new if token not in model.generation_config.eos_token_id])
    answers[folder] = text.removeprefix(" "), model(torch.arange(20, 45)[None]).logits.tolist()
assert "moe_sft" not in sys.modules
print(json.dumps(answers))
"""


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3"])
def test_a_multimodal_checkpoint_trains_its_language_model(lab, tmp_path, family):
    stock = tiny.multimodal(tmp_path / "base", family)
    untrained = lab.run("moe_sft", tmp_path / "untrained", "--steps 1 --lr 0 --model", tmp_path / "base")
    torch.testing.assert_close(moe_sft.load(untrained)[0](TOKENS).logits, stock(TOKENS).logits)
    for experts in (4, 0):
        out = lab.run("moe_sft", tmp_path / f"run{experts}", f"--num_experts {experts} --model", tmp_path / "base")
        assert not torch.allclose(moe_sft.load(out)[0](TOKENS).logits, stock(TOKENS).logits, atol=1e-2)
        tiny.main("moe_sft", "--out", out, "--export", tmp_path / f"export{experts}")
        exported = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / f"export{experts}", trust_remote_code=True
        )
        torch.testing.assert_close(exported(TOKENS).logits, moe_sft.load(out)[0](TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_peft_loads_plain_qlora_onto_the_whole_of_gemma_3(lab, tmp_path):
    tiny.multimodal(tmp_path / "base", "gemma3")
    out = lab.run("moe_sft", tmp_path / "run", "--num_experts 0 --model", tmp_path / "base")
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(out / "export")
    for path in (out, out / "export"):
        torch.testing.assert_close(stock(TOKENS).logits, moe_sft.load(path)[0](TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("family, packs", [("lfm2", False), ("qwen3_5_text", False), ("llama", True)])
def test_examples_never_leak_into_each_other(lab, family, packs, dtype):
    flags = f"--dtype {dtype}" + " --num_experts 0" * (family == "lfm2")  # its block isn't named mlp
    model, (a, b, c) = tiny.shake(build(lab, family, flags)), examples(12, 12, 20)
    with common.autocast(model.args, CPU):
        after_a, after_b = (model.run(model.lm, moe_sft.collate([first, c], CPU))[11:] for first in (a, b))
    assert model.packs == packs
    torch.testing.assert_close(after_a, after_b)
    if dtype == "fp32":
        torch.testing.assert_close(step(model, [[a, c]]), step(model, [[a], [c]]), atol=2e-3, rtol=1e-3)


def test_plain_qlora_trains_a_model_that_has_experts_of_its_own(lab):
    gradients = step(build(lab, "mixtral", "--num_experts 0"), [examples(9)])[1]
    assert any(gradient.any() for gradient in gradients.values())


def test_plain_qlora_on_mamba_is_refused_by_name(lab):
    with pytest.raises(common.UserError, match="a Mamba"):
        build(lab, "mamba", "--num_experts 0")


def test_the_export_gives_the_trained_model_without_this_repo(lab, tmp_path, capsys):
    expected = {}
    (tmp_path / "in.txt").write_text("red dog\n")
    for family, template in dict(llama="chat", gpt_neox="reference", opt="reference").items():
        out = lab.run("moe_sft", tmp_path / family, f"--bits 4 --template {template} --model", lab.model(family))
        tiny.main("moe_sft", "--out", out, "--export", out / "merged")
        tiny.main("moe_sft", "--max_new_tokens 8 --out", out, "--generate", tmp_path / "in.txt")
        expected[str(out / "merged")] = json.loads(capsys.readouterr().out), moe_sft.load(out)[0](TOKENS).logits
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoModelForCausalLM.from_pretrained(out / "merged", trust_remote_code=False)
    command = [sys.executable, "-I", "-c", OPEN_THE_EXPORT, *expected]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    for folder, (answer, logits) in json.loads(job.stdout).items():
        assert answer == expected[folder][0]["response"]
        torch.testing.assert_close(torch.tensor(logits), expected[folder][1], atol=1e-4, rtol=1e-4)


def test_balance_over_an_update_lets_examples_keep_to_their_own_experts():
    batch = moe_sft.collate([moe_sft.Example(TOKENS[0, :5].numpy(), TOKENS[0, :5].numpy() > 0)] * 2, CPU)
    logits = (5.0 * torch.eye(2).repeat_interleave(4, 0))[None].requires_grad_()  # an expert for each example

    def gradient(shares):
        loss = moe_sft.balance_loss(logits, logits.topk(1).indices, batch, shares)[0]
        return torch.autograd.grad(loss, logits)[0][0]

    assert gradient(torch.tensor([[0.5, 0.5]])).abs().max() < 1e-6
    assert (gradient(None)[:4, 0] > 0).all() and (gradient(None)[4:, 1] > 0).all()
    assert (gradient(torch.tensor([[0.9, 0.1]]))[:, 0] > 0).all()


def test_the_shares_are_those_of_the_last_update(lab, tmp_path):
    out = lab.run("moe_sft", tmp_path, "--grad_accum 2")
    logged = torch.tensor(tiny.column(out, "expert_load")[-1])
    torch.testing.assert_close(tiny.checkpoint(out)["also"]["shares"], logged, atol=1e-4, rtol=0)


@pytest.mark.parametrize("free_gb, recomputes", [(70, False), (16, True)])
def test_a_card_recomputes_only_when_its_memory_is_short(free_gb, recomputes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gb * 1e9, 80e9))
    config = transformers.LlamaConfig(num_hidden_layers=28, hidden_size=3584)
    lm = mock.Mock(config=config, device=torch.device("cuda"), parameters=list)
    assert stock_models.should_recompute(lm, 4 * 512, common.Args(recompute=None, dtype="bf16")) == recomputes


def test_a_large_base_is_quantised(lab, monkeypatch):
    assert type(build(lab).lm.model.model.layers[0].mlp.up_proj.base_layer) is torch.nn.Linear
    monkeypatch.setattr(moe_sft, "LARGE", 20_000)
    assert build(lab).lm.model.model.layers[0].mlp.up_proj.base_layer.weight.quant_state.quant_type == "nf4"


def test_an_unfrozen_head_learns(lab):
    model = build(lab)
    model.lm.get_output_embeddings().requires_grad_()
    assert any("lm_head" in name and gradient.any() for name, gradient in step(model, [examples(9)])[1].items())
