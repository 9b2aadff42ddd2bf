"""Experts that export as a stock mixture of experts."""

import pytest
import tiny
import torch
import transformers
from test_moe import TOKENS

import moe_sft

FLAGS = "--expert swiglu --num_experts 5 --topk 3 --moe_scaling 0.7 --adapter_dim 5"


@pytest.mark.parametrize(
    "family, changes",
    [
        ("llama", {}),
        ("llama", dict(tie_word_embeddings=True, head_dim=16)),
        ("mistral", dict(sliding_window=None)),
        ("granite", {}),
        ("qwen2", {}),
    ],
)
def test_the_export_is_a_stock_model_with_the_runs_logits(family, changes, lab, tmp_path):
    out = lab.run("moe_sft", tmp_path / "run", FLAGS, "--bits 4 --model", lab.model(family, **changes))
    tiny.main("moe_sft", "--out", out, "--export", tmp_path / "export")
    auto = transformers.AutoModelForCausalLM
    stock, report = auto.from_pretrained(tmp_path / "export", trust_remote_code=False, output_loading_info=True)
    assert not any(report.values()) and stock.config.model_type.startswith("granitemoe")
    assert ("llama.cpp" in (tmp_path / "export/README.md").read_text()) == ("head_dim" not in changes)
    trained = moe_sft.load(out)[0]
    for model in (stock, moe_sft.load(tmp_path / "export")[0]):
        torch.testing.assert_close(model(TOKENS).logits, trained(TOKENS).logits, atol=2e-4, rtol=1e-4)
    for experts in trained.experts:
        experts.up.data.zero_()
    assert (stock(TOKENS).logits - trained(TOKENS).logits).abs().max() > 0.002  # so the experts counted


def test_the_sizes_are_measured_once_and_a_run_resumes(lab, tmp_path):
    whole = lab.run("moe_sft", tmp_path / "whole", FLAGS)
    for steps in (3, 6):
        parts = lab.run("moe_sft", tmp_path / "parts", FLAGS, f"--steps {steps}")
    tiny.assert_same_weights(whole, parts)
    sizes = [float(size) for name, size in tiny.checkpoint(whole)["model"].items() if name.endswith("_size")]
    assert sizes[0] == pytest.approx(1, abs=0.01) and 0 < sizes[1] < 0.5  # an untrained norm's output, and a block's


@pytest.mark.parametrize("family", ["mistral", "opt"])
def test_families_with_no_stock_class_are_refused_before_training(family, lab, tmp_path):
    with pytest.raises(SystemExit, match=f"--expert swiglu needs .* is a {family}"):
        lab.run("moe_sft", tmp_path, FLAGS, "--model", lab.model(family))
