"""A dense model with SwiGLU experts, written as Granite's stock mixture of experts.

Its feed-forward block becomes the shared expert. The files have the names and keys that llama.cpp's converter reads.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import Args, UserError

FAMILIES = ["llama", "mistral", "granite", "qwen2"]
SAME = "vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act".split()
SAME += "max_position_embeddings rms_norm_eps rope_parameters tie_word_embeddings attention_bias".split()
SAME += "bos_token_id eos_token_id pad_token_id".split()
SAME += "embedding_multiplier residual_multiplier attention_multiplier logits_scaling".split()
# Only the hybrid class has Qwen2's biases in llama.cpp. It wants sizes for its Mamba layers, though there are none.
HYBRID = dict(model_type="granitemoehybrid", architectures=["GraniteMoeHybridForCausalLM"], attention_bias=True)
HYBRID |= dict(position_embedding_type="rope", mamba_n_heads=1, mamba_n_groups=1, mamba_expand=2)
HYBRID |= dict(mamba_d_state=16, mamba_d_conv=4)


def check_family(config: Any, name: str) -> None:
    is_plain = not getattr(config, "sliding_window", None) and not getattr(config, "mlp_bias", False)
    if not (config.model_type in FAMILIES and is_plain and config.hidden_act == "silu"):
        needs = f"a {', '.join(FAMILIES)} with SiLU, no sliding window and no feed-forward bias"
        raise UserError(f"--expert swiglu needs {needs}, and {name} is a {config.model_type}: leave the flag out")


def write_granite(lm: Any, args: Args, dtype: torch.dtype, folder: Path) -> None:
    """`lm` has LoRA merged into it, and its `experts`."""
    from huggingface_hub import save_torch_state_dict

    tensors = {name: w for name, w in lm.state_dict().items() if not name.startswith("experts.")}
    if lm.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    for i, experts in enumerate(lm.experts):
        layer = f"model.layers.{i}"
        gate, up, down = (tensors.pop(f"{layer}.mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
        tensors[f"{layer}.shared_mlp.input_linear.weight"] = torch.cat([gate, up])
        tensors[f"{layer}.shared_mlp.output_linear.weight"] = down
        tensors |= {f"{layer}.block_sparse_moe.{name}.weight": w for name, w in _folded(experts).items()}
        if lm.config.model_type == "qwen2":
            tensors[f"{layer}.self_attn.o_proj.bias"] = torch.zeros(lm.config.hidden_size)
    save_torch_state_dict({name: w.detach().to(dtype).contiguous() for name, w in tensors.items()}, folder)

    config = _config(lm.config.to_dict(), args) | dict.fromkeys(["dtype", "torch_dtype"], str(dtype).split(".")[1])
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    lm.generation_config.save_pretrained(folder)


def _folded(experts: Any) -> dict[str, Tensor]:
    """With the constants in the weights."""
    return {
        "router.layer": experts.router.weight,  # (E, d)
        "input_linear": experts.down / experts.x_size,  # (E, 2r, d)
        "output_linear": experts.up.mT * experts.scale * experts.h_size,  # (E, d, r)
    }


def _config(dense: dict[str, Any], args: Args) -> dict[str, Any]:
    width = dense.get("head_dim") or dense["hidden_size"] // dense["num_attention_heads"]
    config: dict[str, Any] = dict(model_type="granitemoeshared", architectures=["GraniteMoeSharedForCausalLM"])
    config |= dict(attention_multiplier=width**-0.5, embedding_multiplier=1.0, residual_multiplier=1.0)
    config |= dict(logits_scaling=1.0, head_dim=width)
    config |= {name: dense[name] for name in SAME if dense.get(name) is not None}
    config |= dict(intermediate_size=args.adapter_dim, shared_intermediate_size=dense["intermediate_size"])
    config |= dict(num_local_experts=args.num_experts, num_experts_per_tok=args.topk)
    config["rope_theta"] = dense["rope_parameters"]["rope_theta"]  # for readers from before transformers 5
    if dense["rope_parameters"]["rope_type"] != "default":
        config["rope_scaling"] = dense["rope_parameters"]
    if dense["model_type"] == "qwen2":
        config |= HYBRID | dict(layer_types=["attention"] * dense["num_hidden_layers"])
        config["mamba_d_head"] = 2 * dense["hidden_size"]
    return config
