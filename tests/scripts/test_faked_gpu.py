"""What happens only on a GPU, with the device or its kernel faked."""

import importlib
import os
import re
import socket
import subprocess
import sys
import warnings
from unittest import mock

import count_memory
import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Gemma4TextConfig
from transformers.integrations import hub_kernels
from transformers.models.lfm2 import modeling_lfm2

import common
import moe_sft
import rmt_lm
import rmt_qa
import stock_models

SDPA = torch.nn.functional.scaled_dot_product_attention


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


@pytest.mark.parametrize("capability, wheel", [((7, 0), "cu126"), ((12, 0), "cu130")])
def test_a_wheel_without_kernels_for_the_card_is_refused_with_the_right_one(capability, wheel, monkeypatch):
    card = dict(is_available=True, device_count=1, set_device=None, get_device_name="card")
    for name, value in (card | dict(get_device_capability=capability)).items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))
    failure = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=failure))
    with pytest.raises(common.UserError, match=f"no kernels for the card: run `pip install .*whl/{wheel}`"):
        common.setup(common.Args(device="auto", export=None, tf32=False, seed=0))


def test_the_tiny_model_needs_no_kernel_of_causal_conv1d(lab, tmp_path, monkeypatch):
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(**rmt_qa.TINY_CONFIG, vocab_size=50))
    tokens = torch.arange(30)[None]
    expected = stock(tokens).logits
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):  # what stock code calls where the package is installed
        monkeypatch.setattr(modeling_lfm2, name, mock.Mock(side_effect=RuntimeError("only supports width 2 to 4")))
    model = ["--model_cfg tiny --memory associative --input_size 24 --tokenizer", lab.model("llama")]
    run = ["--device cpu --out", tmp_path / "run"]
    tiny.main("rmt_qa", *model, "--steps 2 --curriculum 2 --batch_size 2 --data", lab.data("rmt_lm"), *run)
    tiny.main("rmt_qa", *run, "--max_new_tokens 20 --generate", f"{lab.data('rmt_lm')}/valid.txt")

    stock_models.keep_convolutions_plain(stock)
    assert torch.equal(stock(tokens).logits, expected)
    cache = stock(tokens[:, :3], use_cache=True).cache
    steps = [stock(part, cache=cache, use_cache=True).logits for part in tokens[:, 3:].split([1, 1, 20, 5], dim=1)]
    torch.testing.assert_close(torch.cat(steps, dim=1), expected[:, 3:], atol=1e-5, rtol=1e-4)


WITH_AVX512_BF16 = """
import importlib.machinery, runpy, sys

load = importlib.machinery.SourceFileLoader.exec_module


def load_as_on_that_cpu(loader, module):
    load(loader, module)
    if module.__name__ == "bitsandbytes.functional":
        module.has_avx512bf16 = lambda: True


importlib.machinery.SourceFileLoader.exec_module = load_as_on_that_cpu
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("script, flags", [("moe_sft", "--bits 4"), ("rmt_lm", "--use_lora"), ("prompt_t5_ddp", "")])
def test_a_local_model_starts_without_asking_the_hub(script, flags, lab, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = os.environ | dict(HF_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}", PYTHONPATH=str(tiny.ROOT))
        words = [tiny.ROOT / f"{script}.py", *lab.command(script, tmp_path, f"--steps 1 {flags}")]
        command = [sys.executable, "-c", WITH_AVX512_BF16, *words]
        job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
        assert job.returncode == 0 and "kernels" not in job.stderr, job.stderr
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_keys_and_values_are_repeated_where_there_is_no_flash_kernel(monkeypatch):
    for capability, dtype, has_it in [
        ((7, 5), torch.half, False),
        ((8, 0), torch.float, False),
        ((8, 0), torch.half, True),
    ]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, found=capability: found)
        assert stock_models.has_flash(mock.Mock(is_cuda=True, dtype=dtype)) == has_it
    inputs = torch.randn(1, 4, 9, 8), *torch.randn(2, 1, 2, 9, 8), None
    settings = dict(example_lengths=[4, 5], scaling=0.3, dropout=0.0)
    grouped, _ = moe_sft.attention(None, *inputs, **settings)
    monkeypatch.setattr(stock_models, "has_flash", lambda x: False)
    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", wraps=SDPA) as sdpa:
        torch.testing.assert_close(moe_sft.attention(None, *inputs, **settings)[0], grouped)
    assert sdpa.call_args.args[1].shape[1] == 4 and not sdpa.call_args.kwargs["enable_gqa"]


def test_recomputing_saves_most_of_a_7b_models_activations():
    config = count_memory.QWEN_7B | dict(num_hidden_layers=6)
    plain, recomputed = (count_memory.count(moe_sft, config, f"--recompute {on}") for on in (False, True))
    assert recomputed.update < 0.6 * plain.update


@pytest.mark.parametrize("config, flags", [(count_memory.GEMMA_2, ""), (count_memory.QWEN_7B, count_memory.JOIN)])
def test_logits_take_under_a_gigabyte(config, flags):
    assert 1e8 < count_memory.count(moe_sft, config | dict(num_hidden_layers=1), flags).logits < 1e9


def test_the_clusters_lines_name_the_network_and_the_cpus():
    """gloo and the rendezvous would bind to what the host's name resolves to, which may be loopback."""
    _, nodes, slurm = re.findall(r"```bash\n(.*?)```", (tiny.ROOT / "docs/clusters.md").read_text(), re.S)
    assert "GLOO_SOCKET_IFNAME" in nodes and "GLOO_SOCKET_IFNAME" in slurm and "--local_addr" in slurm
    assert re.search(r"^srun --cpus-per-task", slurm, re.M)
    subprocess.run(["bash", "-n"], input=nodes + slurm, text=True, check=True)


def test_rmt_keeps_no_copy_of_a_frozen_backbone_for_each_segment():
    config = count_memory.LLAMA_1B | dict(num_hidden_layers=2, vocab_size=100)
    flags = "--freeze_model_weights --batch_size 1 --input_size 8 --max_n_segments 4"
    sizes = count_memory.count(rmt_lm, config, flags)
    assert sizes.update < sizes.weights / 10


def test_per_layer_embeddings_are_refused_by_name(lab, tmp_path):
    config = tiny.LLAMA | dict(vocab_size=384, vocab_size_per_layer_input=384, hidden_size_per_layer_input=8)
    Gemma4TextConfig(**config).save_pretrained(tmp_path / "gemma")
    flags = ["--model_cfg", tmp_path / "gemma", "--tokenizer", lab.model("llama"), "--data", lab.data("rmt_lm")]
    with pytest.raises(SystemExit, match="gemma4_text has per-layer token embeddings"):
        tiny.main("rmt_lm", *flags, "--input_size 12 --out", tmp_path / "run")
