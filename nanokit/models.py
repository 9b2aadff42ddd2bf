"""Loading stock models and their tokenizers."""

import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common import DTYPES, Args, UserError, blame, warn
from nanokit.origin import checkpoint_notes
from nanokit.paths import is_gone


def pretrained(auto_class: Any, name: str, args: Args, **options: Any) -> Any:
    """`from_pretrained` in fp32, with an error where transformers would start a tensor at random."""
    usual = dict(dtype=torch.float32, trust_remote_code=args.trust_remote_code, output_loading_info=True)
    usual["use_kernels"] = False  # on CUDA it would download them from the Hub, and fail on a node that is offline
    with blame(f"can't load --model {name} {advice_on(name)}"):
        model, report = auto_class.from_pretrained(name, **usual | options)
    if report["missing_keys"]:
        raise UserError(f"--model {name} has no weights for {min(report['missing_keys'])}: is it the right kind?")
    model.fingerprint = note_base(name, args, options.get("cache_dir"))
    for module in model.modules():  # see `weights_to_save`
        module.stock_weights = {name for name, _ in module.named_parameters(recurse=False)}
    return model


def note_base(name: str, args: Args, cache_dir: str | None) -> str:
    """A new run notes its base model in its checkpoints, and later commands compare theirs with that."""
    found = weights_fingerprint(name, cache_dir)
    if checkpoint_notes(args).setdefault("base", found) != found:
        warn(f"the weight files of --model {name} are not those that this run was trained on")
    return found


def weights_to_save(model: nn.Module) -> set[nn.Parameter]:
    """All that trains, and all else that loading the base model wouldn't bring back."""
    weights = set()
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.requires_grad or weight.numel() and name not in vars(module).get("stock_weights", ()):
                weights.add(weight)
    return weights


def check_vocabulary(tokenizer: Any, lm: Any, used: Iterable[int] = ()) -> None:
    """Special tokens may lie beyond the model's, as Gemma 3's for images does, unless they are `used`."""
    size = lm.get_input_embeddings().num_embeddings
    if len(tokenizer) > size:
        spare = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        spare -= {*used, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        if not spare.issuperset(range(size, len(tokenizer))):
            raise UserError(f"the tokenizer has {len(tokenizer)} tokens, more than the model's {size}: is it its own?")


def frozen(auto_class: Any, name: str, args: Args, **options: Any) -> Any:
    """`pretrained` for weights that won't train: in the compute dtype, but with a head that computes in fp32."""
    dtype = DTYPES.get(args.dtype, torch.float32)
    if args.frozen_dtype == "fp32" or dtype == torch.float32 or vars(args).get("export"):
        return pretrained(auto_class, name, args, **options)
    model = pretrained(auto_class, name, args, dtype=dtype, **options)
    head = model.get_output_embeddings()
    tied = head.weight
    head.weight = nn.Parameter(tied.float(), requires_grad=False)  # a tied embedding stays as it is
    tied.untied = [head.weight]  # so that a checkpoint's embedding reaches the head too
    for module in model.modules():
        if module is head or isinstance(module, nn.LayerNorm):  # these take fp32 inputs
            module.float()
    return model


def keep_head_precise(lm: Any) -> None:
    """The head computes in its own dtype, under autocast too. A bf16 head alone takes Pythia's loss from 4.5 to 6."""
    head = lm.get_output_embeddings()
    head.forward = functools.partial(_without_autocast, head, head.forward)


def _without_autocast(head: Any, forward: Any, hidden: torch.Tensor) -> torch.Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return forward(hidden.to(head.weight.dtype))


def has_idle_weights(lm: Any) -> bool:
    """A tower for images or sound, or layers that are dropped at random. DDP must be told, or it waits for them."""
    drops_layers = any(value for name, value in lm.config.to_dict().items() if name.endswith("layerdrop"))
    return drops_layers or any(re.search("vision|visual|audio", name) for name, _ in lm.named_modules())


def keep_lora_inputs(model: nn.Module) -> None:
    """peft would keep an fp32 copy of each input, which autocast then casts back."""
    module: Any
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False


def advice_on(name: str) -> str:
    if is_gone(name):
        return "(it isn't there: if it has moved, say where with --model, or with load(path, model=...))"
    if name and Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        return "(it is a peft adapter: name its base model, or a folder that peft's merge_and_unload() was saved to)"
    return "(check the id or folder, and the network)"


def weights_fingerprint(name: str, cache_dir: str | None) -> str:
    """Of 64 samples from each weight file, so that it costs nothing on a large model."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(name)
    if not folder.is_dir():
        folder = Path(str(try_to_load_from_cache(name, "config.json", cache_dir))).parent
    sha = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        with open(path, "rb") as file:
            for i in range(64):
                file.seek(i * path.stat().st_size // 64)
                sha.update(file.read(2**14))
    return sha.hexdigest()[:16]


def pretrained_tokenizer(name: str, args: Args, **options: Any) -> Any:
    from transformers import AutoTokenizer

    with blame(f"can't load the tokenizer of {name} {advice_on(name)}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=args.trust_remote_code, **options)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name} holds no tokenizer: save one there, or name another")
    return tokenizer
