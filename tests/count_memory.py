"""Counts the memory of an update on a large model, on fake tensors: no weights are made, and no GPU is needed.

    python tests/count_memory.py

The scripts' own models run under bf16 autocast, with the branches that they take on CUDA. NF4 can't be faked, so its
layers run in bf16, which keeps the same activations, and their weights are counted at NF4's size. Counts leave out the
CUDA context and the allocator's slack.
"""

import sys
import tempfile
import weakref
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))
sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import numpy as np
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import common
import moe_sft
import moe_skills
import rmt_lm
import stock_models

NF4_BYTES = 4.127 / 8  # a weight, with its share of the scales
QWEN_7B = dict(model_type="qwen2", vocab_size=152064, hidden_size=3584, intermediate_size=18944)
QWEN_7B |= dict(num_hidden_layers=28, num_attention_heads=28, num_key_value_heads=4)
LLAMA_1B = dict(model_type="llama", vocab_size=128256, hidden_size=2048, intermediate_size=8192)
LLAMA_1B |= dict(num_hidden_layers=16, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
GEMMA_2 = dict(model_type="gemma2", vocab_size=256000, hidden_size=2304, intermediate_size=9216)
GEMMA_2 |= dict(num_hidden_layers=26, num_attention_heads=8, num_key_value_heads=4)
JOIN = "--expert swiglu --lora_r 0 --num_experts 7"


class Sizes(NamedTuple):
    """In bytes."""

    weights: float
    optimizer: float
    update: float  # the peak of the gradients and activations
    logits: float  # the peak of those among them that are as wide as the vocabulary


class Peak(TorchDispatchMode):
    """The most bytes alive at once, among the tensors that are made inside it and are `wanted`."""

    def __init__(self, weights, wanted=lambda tensor: True):
        super().__init__()
        self.wanted = wanted
        self.known = weakref.WeakSet(weight.untyped_storage() for weight in weights)
        self.now = self.most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        for storage in (
            leaf.untyped_storage() for leaf in tree_leaves(out) if torch.is_tensor(leaf) and self.wanted(leaf)
        ):
            if storage not in self.known:
                self.known.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return out

    def add(self, size):
        self.now += size
        self.most = max(self.most, self.now)


def unloaded(auto_class, name, args, dtype=None, **options):
    config = transformers.AutoConfig.from_pretrained(name)
    return (auto_class.from_config(config, dtype=dtype), dict(missing_keys=[])) if dtype else config


def pack_unchecked(model):
    """Fake tensors have no values to check by."""
    model.packs = model.runs_head_apart = True
    model.has_plain_head = model.lm.config.model_type != "gemma2"
    if model.lm.config.model_type in moe_sft.ONLY_CAUSAL:
        moe_sft.attend_apart(model)


def cuda_dropout(x, p=0.5, training=True, inplace=False):
    """It keeps a mask of one byte a number."""
    return torch.native_dropout(x, p, True)[0] if training and p else x


def cast_in_place(module, function, recurse=True):
    """Module._apply can't swap fake tensors."""
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            setattr(part, name, torch.nn.Parameter(function(weight.detach()), weight.requires_grad))
    return module


def moe_update(args):
    config = moe_sft.build_config(args)
    quantised, args.bits = moe_sft.base_bits(args, config), 0
    is_join = args.expert == "swiglu"  # JOIN, on requests of no skill, which cost the most
    model = moe_sft.build_model(args, config, torch.device("cpu"), False, moe_skills.Joined if is_join else moe_sft.MoE)
    if stock_models.should_recompute(model.lm, 4 * 512, args):
        model.lm.activation_checkpointing_enable()
    tokens = np.ones(512, int)
    example = moe_skills.Conversation(tokens, tokens > 0, np.full(512, args.num_experts - 1))
    batch = (moe_skills if is_join else moe_sft).collate([example] * args.batch_size, torch.device("cpu"))
    matrices = {weight for weight in moe_sft.backbone(model.lm).layers.parameters() if weight.ndim == 2}
    return model, lambda: sum(model(batch)[:2]), matrices & model.stock if quantised else set()


def rmt_update(args):
    model = rmt_lm.build_model(args, range(100), {})
    length = args.max_n_segments * model.segment_length
    batch = rmt_lm.collate(model, [rmt_lm.Text([np.ones(length + 1, int)], model.segment_length)] * args.batch_size)
    return model, lambda: model(batch)[1], set()


def count(script, config, flags):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(stock_models, "from_pretrained", unloaded),
        mock.patch.object(moe_sft, "choose_fast_paths", pack_unchecked),
        mock.patch.object(torch.nn.functional, "dropout", cuda_dropout),
        mock.patch.object(torch.nn.Module, "_apply", cast_in_place),
    ):
        transformers.AutoConfig.for_model(**config).save_pretrained(folder)
        args = script.parse_args(["--model", folder, "--data", folder, "--out", folder, "--dtype=bf16", *flags.split()])
        with FakeTensorMode(allow_non_fake_inputs=True):
            model, loss, in_nf4 = (moe_update if script is moe_sft else rmt_update)(args)
            weights = list(model.train().parameters())
            V = config["vocab_size"]
            with Peak(weights) as peak, Peak(weights, lambda tensor: tensor.shape[-1:] == (V,)) as logits:
                with common.autocast(args, torch.device("cpu")):
                    total = loss()
                total.backward()
    stored = sum(w.numel() * (NF4_BYTES if w in in_nf4 else w.element_size()) for w in weights)
    return Sizes(stored, sum(8 * w.numel() for w in weights if w.requires_grad), peak.most, logits.most)


CASES = [(moe_sft, QWEN_7B, flags) for flags in ("", "--recompute False", "--bits 0", JOIN)]
CASES += [(moe_sft, GEMMA_2, "")]
CASES += [(rmt_lm, LLAMA_1B, f"--max_n_segments 4 {flags}") for flags in ("", "--use_lora", "--use_lora --recompute")]

if __name__ == "__main__":
    print(f"{'GB':<68}" + "".join(f"{name:>10}" for name in [*Sizes._fields, "in all"]))
    for script, config, flags in CASES:
        sizes = count(script, config, flags)
        cells = "".join(f"{size / 1e9:>10.2f}" for size in (*sizes, sum(sizes[:3])))
        title = f"{script.__name__} {config['model_type']} {flags}"
        print(f"{title:<68}{cells}", flush=True)
