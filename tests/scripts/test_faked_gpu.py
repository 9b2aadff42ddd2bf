"""What happens only on a GPU, with the device or its kernel faked."""

import importlib
import itertools
import re

import count_memory
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen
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
@pytest.mark.parametrize("flag, dtype", [("auto", torch.bfloat16), ("fp32", torch.float32)])
def test_frozen_matrices_have_the_compute_dtype_but_for_the_head(script, flag, dtype, lab, tmp_path):
    module = importlib.import_module(script)
    flags = [f"--dtype bf16 --frozen_dtype {flag}", *["--use_lora"] * (script == "rmt_lm")]
    args = module.parse_args(lab.command(script, tmp_path, *flags))
    more = dict(rmt_lm=[range(9), {}], moe_sft=[torch.device("cpu")]).get(script, [])
    model = module.build_model(args, *more)
    head = model.lm.get_output_embeddings().weight
    frozen = [w for w in model.lm.parameters() if not w.requires_grad and w.ndim == 2 and w is not head]
    assert {weight.dtype for weight in frozen} == {dtype}
    assert {w.dtype for w in model.parameters() if w.requires_grad or w is head} == {torch.float32}


def stand_in_kernel(is_causal):
    def attend(q, k, v, bounds, *_, scale, window_size, enable_gqa):
        assert window_size == (-1, 0) and bounds.dtype == torch.int32
        outputs = []
        for low, high in itertools.pairwise(bounds.tolist()):
            parts = (x[low:high].transpose(0, 1) for x in (q, k, v))
            outputs.append(F.scaled_dot_product_attention(*parts, is_causal=is_causal, scale=scale, enable_gqa=True))
        return torch.cat(outputs, dim=1).transpose(0, 1)

    return attend


@pytest.mark.parametrize("kernel, kept", [("right", "varlen"), ("wrong", "packed"), ("missing", "packed")])
def test_the_one_kernel_attention_is_kept_only_if_it_gives_the_plain_result(kernel, kept, lab, tmp_path, monkeypatch):
    if kernel != "missing":
        monkeypatch.setattr(varlen, "varlen_attn", stand_in_kernel(is_causal=kernel == "right"))
    model = moe_sft.build_model(
        moe_sft.parse_args(lab.command("moe_sft", tmp_path, "--dtype fp32")), torch.device("cpu")
    )
    moe_sft.try_varlen(model, *moe_sft.probe(model))
    assert model.attention == kept


def test_a_7b_model_fits_24_gb_with_default_flags():
    sizes = count_memory.count(moe_sft, count_memory.QWEN_7B, "")
    assert 6.5e9 / 2 < sum(sizes) < 20e9


def test_rmt_keeps_no_copy_of_a_frozen_backbone_for_each_segment():
    config = count_memory.LLAMA_1B | dict(num_hidden_layers=2, vocab_size=100)
    flags = "--freeze_model_weights --batch_size 1 --input_size 8 --max_n_segments 4"
    weights, _, update = count_memory.count(rmt_lm, config, flags)
    assert update < weights / 10


def test_per_layer_embeddings_are_refused_by_name(lab, tmp_path):
    config = tiny.LLAMA | dict(vocab_size=384, vocab_size_per_layer_input=384, hidden_size_per_layer_input=8)
    Gemma4TextConfig(**config).save_pretrained(tmp_path / "gemma")
    flags = ["--model_cfg", tmp_path / "gemma", "--tokenizer", lab.model("llama"), "--data", lab.data("rmt_lm")]
    with pytest.raises(SystemExit, match="Gemma4ForCausalLM has per-layer token embeddings"):
        tiny.main("rmt_lm", *flags, "--input_size 12 --out", tmp_path / "run")
