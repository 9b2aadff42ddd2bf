"""What every export holds beside its weights: a README, and what lets our scripts open it."""

import copy
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import DTYPES, EXPORT_FLAGS, EXPORT_TENSORS, FORMAT, Args
from nanokit.logs import read_log
from nanokit.origin import checkpoint_notes, origin
from nanokit.resume import script_that_trained
from nanokit.run import Run


def export_dtype(args: Args, cache_dir: str | None = None) -> torch.dtype:
    """The base model's own, unless another is typed with --export."""
    from transformers import PreTrainedConfig

    if args.export and origin(args).given & {"dtype", *DTYPES}:
        return DTYPES[args.dtype]
    if not args.model:
        return torch.float32
    config, _ = PreTrainedConfig.get_config_dict(args.model, cache_dir=cache_dir)
    return getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")


def for_serving(tokenizer: Any, causal: bool) -> Any:
    """A copy that reads special tokens as the base's does and, for a causal model, pads a batch on the left."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.split_special_tokens = False
    tokenizer.init_kwargs.pop("split_special_tokens", None)
    if causal:
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def mend_adapter(folder: Path, lm: Any, has_experts: bool) -> None:
    """Make a saved LoRA fit the model that peft's users would load, and make peft warn if it is only half a model."""
    from safetensors.torch import load_file, save_file

    config = json.loads((folder / "adapter_config.json").read_text())
    if hasattr(lm, "was_multimodal"):
        tensors = load_file(folder / "adapter_model.safetensors")
        tensors = {name.replace(".model.model.", ".model.model.language_model.", 1): w for name, w in tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors", dict(format="pt"))
        layers = {name.removeprefix("base_model.model.").split(".lora_")[0] for name in tensors}
        config["target_modules"] = sorted(layers)  # by their last names, the towers' layers would match too
    if has_experts:  # peft names the keys that it doesn't know, in a warning
        config["THIS LORA LACKS ITS EXPERTS IN PEFT: open it with moe_sft.load, or use --export"] = True
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def make_portable(
    run: Run,
    folder: Path,
    tensors: dict[str, Tensor],
    stock_prefix: str,
    in_stock_files: dict[str, str] | None = None,
    **flags: Any,
) -> None:
    """Add to an export what lets our scripts open it, with no path of this machine.

    Its stock files have the weights that start with `stock_prefix`, and `tensors` are the rest. `in_stock_files`
    has our names for tensors there that --model won't load. `flags` replace the run's, and "./" stands for the export.
    """
    from safetensors.torch import save_file

    known = origin(run.args)
    args = {name: value for name, value in vars(run.args).items() if known.kinds.get(name) != "once"}
    for name, value in args.items():
        if name not in known.texts and isinstance(value, str) and os.path.isabs(value):
            args[name] = f"./{Path(value).name}"
    if tensors:
        save_file({name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}, folder / EXPORT_TENSORS)
    opens_exports = "notes" in run.saved  # the first release's scripts don't
    shutil.copy(script_that_trained(run.script, Path(run.scored["weights"])) if opens_exports else run.script, folder)
    about = dict(
        format=FORMAT,
        script=run.script.stem,
        step=run.scored["step"],
        args=args | dict(init_from=None) | flags,
        extra={name: value for name, value in run.extra.items() if name not in ("config", "tokenizer")},
        notes={
            name: value for name, value in checkpoint_notes(run.args).items() if name != "base" or "model" not in flags
        },
        stock_prefix=stock_prefix,
        in_stock_files=in_stock_files or {},
        texts=sorted(name for name in known.texts if str(args.get(name)).startswith("./")),
        run=checkpoint_notes(run.args)["run"],
        files=sorted({EXPORT_FLAGS, "README.md", *(file.name for file in folder.iterdir())}),
    )
    (folder / EXPORT_FLAGS).write_text(json.dumps(about, indent=1))


def public_name(place: str) -> str:
    """A Hub id as it is, and a local path without its folders."""
    return Path(place).name if os.path.isabs(place) else place


def literal(text: str) -> str:
    """Users' text as Python would write it, which can end neither a line nor a piece of code in a README."""
    return repr(text).replace("`", r"\x60")


def write_readme(run: Run, folder: Path, what: str, inputs: str, code: str, library: str = "transformers") -> None:
    """An export's README: the Hub's metadata, the scores of these weights, the input format and how to load it."""
    from huggingface_hub import ModelCardData

    step = run.scored["step"]
    logs = Path(run.scored["weights"]).parent
    scores = {}
    for row in read_log(logs / "metrics.jsonl"):
        if row["step"] == step and "val_loss" in row:
            scores = row
    for row in read_log(logs / "evaluations.jsonl"):
        if row.get("end_of_training") and (row["step"], row.get("weights_id")) == (step, run.weights_id):
            scores = row["results"]
    table = [f"| `{name}` | {value:.4g} |" for name, value in scores.items() if isinstance(value, float)]
    base = f"`{public_name(run.args.model)}`" if run.args.model else "none, a random start"
    data = public_name(run.args.data or "") or ", ".join(vars(run.args).get("datasets") or ["the script's demo"])
    card = ModelCardData(library_name=library, pipeline_tag="text-generation", tags=["nano-methods"])
    card.base_model = public_name(run.args.model or "") or None
    sections = [
        f"---\n{card.to_yaml()}\n---",
        f"# {what}",
        f"Trained by `{run.script.name}` of nano-methods for {step:,} updates. Base model: {base}. Data: {data}.",
        "## Scores",
        "\n".join(["| Score | Value |", "|---|---|", *table]) if table else "These weights were not evaluated.",
        "## Input",
        inputs,
        "## Loading",
        "In this folder:",
        f"```python\n{code.strip()}\n```\n",
    ]
    (folder / "README.md").write_text("\n\n".join(sections), encoding="utf-8")
