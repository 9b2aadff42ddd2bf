"""What happens only on a GPU, with the device or its kernel faked."""

import importlib
import re
import warnings

import count_memory
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, Gemma4TextConfig
from transformers.integrations import hub_kernels

import moe_sft
import rmt_lm


@pytest.fixture
def offline_gpu(monkeypatch):
    """transformers takes the device for CUDA, where it would fetch kernels from a Hub that can't be reached."""

    def fetch_kernels(model, device, **options):
        raise ConnectionError(f"no Hub for {device} kernels")

    monkeypatch.setattr(hub_kernels, "get_device_type", lambda device: "cuda")
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", fetch_kernels)


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_an_offline_node_trains_exports_and_loads(script, lab, tmp_path, offline_gpu, monkeypatch):
    with pytest.raises(ConnectionError):
        AutoModelForCausalLM.from_pretrained(lab.model("llama"))
    out = lab.run(script, tmp_path / "run", "--steps 1")
    tiny.main(script, "--device cpu --out", out, "--export", tmp_path / "export")
    importlib.import_module(script).load(out)[0].train()
    monkeypatch.chdir(tmp_path / "export")
    usage = re.search(r"```python\n(.*)```", (tmp_path / "export/README.md").read_text(), re.S)[1]
    exec(usage.replace("'t5'", repr(lab.model("t5"))), {})


@pytest.mark.parametrize("script", ["rmt_lm", "moe_sft", "prompt_t5_ddp"])
def test_frozen_matrices_have_the_compute_dtype_but_for_the_head(script, lab, tmp_path):
    module = importlib.import_module(script)
    flags = ["--dtype bf16", *["--use_lora"] * (script == "rmt_lm")]
    args = module.parse_args(lab.command(script, tmp_path, *flags))
    more = dict(
        rmt_lm=[range(9), {}], moe_sft=[moe_sft.build_config(args), torch.device("cpu")] if script == "moe_sft" else []
    ).get(script, [])
    model = module.build_model(args, *more)
    head = model.lm.get_output_embeddings().weight
    frozen = [w for w in model.lm.parameters() if not w.requires_grad and w.ndim == 2 and w is not head]
    assert {weight.dtype for weight in frozen} == {torch.bfloat16}
    assert {w.dtype for w in model.parameters() if w.requires_grad or w is head} == {torch.float32}


def test_a_gpu_with_too_old_a_driver_is_never_a_silent_cpu_run(lab, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="whl/cu126.*--device cpu"):
        patch.setattr(
            torch.cuda, "is_available", lambda: bool(warnings.warn("The NVIDIA driver is too old", stacklevel=1))
        )
        lab.run("rmt_lm", tmp_path, "--device auto")
    lab.run("rmt_lm", tmp_path, "--steps 1")
    assert capsys.readouterr().err.startswith("device: cpu")


def test_a_7b_model_fits_16_gb_only_by_recomputing():
    plain, recomputed = (count_memory.count(moe_sft, count_memory.QWEN_7B, f"--recompute {on}") for on in (False, True))
    assert sum(recomputed) < 16e9 < sum(plain)


def test_rmt_keeps_no_copy_of_a_frozen_backbone_for_each_segment():
    config = count_memory.LLAMA_1B | dict(num_hidden_layers=2, vocab_size=100)
    flags = "--freeze_model_weights --batch_size 1 --input_size 8 --max_n_segments 4"
    weights, _, update = count_memory.count(rmt_lm, config, flags)
    assert update < weights / 10


def test_per_layer_embeddings_are_refused_by_name(lab, tmp_path):
    config = tiny.LLAMA | dict(vocab_size=384, vocab_size_per_layer_input=384, hidden_size_per_layer_input=8)
    Gemma4TextConfig(**config).save_pretrained(tmp_path / "gemma")
    flags = ["--model_cfg", tmp_path / "gemma", "--tokenizer", lab.model("llama"), "--data", lab.data("rmt_lm")]
    with pytest.raises(SystemExit, match="gemma4_text has per-layer token embeddings"):
        tiny.main("rmt_lm", *flags, "--input_size 12 --out", tmp_path / "run")
