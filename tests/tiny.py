"""Tiny stock models, small data files, and short command lines for the four scripts."""

import functools
import importlib
import importlib.util
import json
import random
import sys
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).parent.parent
SCRIPTS = ["rmt_lm", "seq2seq_pretrain", "moe_sft", "prompt_t5_ddp"]
EXAMPLES = dict(rmt_qa="rmt_lm", moe_skills="moe_sft")  # and the scripts that they build on
WORDS = "red dog sun map tree fish book rain star milk road bird good bad yes no".split()
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
DECODER = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=512)
LLAMA = DECODER | dict(intermediate_size=64, num_key_value_heads=2, head_dim=8, initializer_range=0.1)
LINEAR_ATTENTION = dict(layer_types=["linear_attention", "full_attention"], head_dim=32, linear_key_head_dim=8)
LINEAR_ATTENTION |= dict(linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
BART = dict(d_model=32, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2)
BART |= dict(encoder_ffn_dim=64, decoder_ffn_dim=64, decoder_start_token_id=1, init_std=0.2)
T5 = dict(d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0)
VISION = dict(
    hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
)

FAMILIES = dict(
    gpt2=DECODER | dict(initializer_range=0.1),
    gpt_neox=DECODER | dict(intermediate_size=64, initializer_range=0.1),
    opt=DECODER | dict(ffn_dim=64, word_embed_proj_dim=32, init_std=0.1),
    bloom=dict(hidden_size=32, n_layer=2, n_head=4, initializer_range=0.1),
    llama=LLAMA,
    qwen2=LLAMA,
    qwen3=LLAMA,
    phi3=LLAMA,
    olmo2=LLAMA,
    smollm3=LLAMA,
    mistral=LLAMA | dict(sliding_window=12),
    mixtral=LLAMA | dict(num_local_experts=2),
    cohere=LLAMA,
    lfm2=LLAMA | dict(layer_types=["conv", "full_attention"]),
    qwen3_5_text=LLAMA | LINEAR_ATTENTION,
    mamba=dict(hidden_size=32, num_hidden_layers=2, state_size=4),
    gemma2=LLAMA | dict(final_logit_softcapping=2.0),
    granite=LLAMA
    | dict(embedding_multiplier=3.0, residual_multiplier=0.5, attention_multiplier=0.2, logits_scaling=2.0),
    t5=T5,
    longt5=T5 | dict(local_radius=3, global_block_size=4),
    flan=T5 | dict(model_type="t5", feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    bart=BART | dict(forced_eos_token_id=None),
    m2m_100=BART | dict(encoder_layerdrop=0.0, decoder_layerdrop=0.0),
)


def sentence(rng, low=1, high=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_data(folder, script, train=10, val=5, seed=0):
    """A folder of splits. Lengths differ widely, so that a wrong weighting of tokens shows."""
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in dict(train=train, valid=val).items():
        pairs = [(sentence(rng, 3), sentence(rng)) for _ in range(count)]
        if script == "rmt_lm":
            (folder / f"{split}.txt").write_text("".join(f"{a} {b}\n" for a, b in pairs))
        else:
            keys = dict(seq2seq_pretrain=("source", "target"), moe_sft=("prompt", "completion"))
            rows = [dict(zip(keys.get(script, ("text", "label")), pair, strict=True)) for pair in pairs]
            write_jsonl(folder / f"{split}.jsonl", rows)
    return folder


def make_tokenizer(template):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    specials = ["<pad>", "</s>", "<s>", "<|start|>", "<|end|>"]
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=360, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([" ".join(WORDS), *WORDS], trainer)
    bpe.post_processor = processors.TemplateProcessing(template, special_tokens=[("</s>", 1), ("<s>", 2)])
    pad = "</s>" if template == "<s> $A" else "<pad>"  # causal models often pad with EOS
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, pad_token=pad, eos_token="</s>", bos_token="<s>", chat_template=CHAT
    )


def multimodal(folder, family):
    import transformers

    text = LLAMA | dict(vocab_size=384, pad_token_id=0, eos_token_id=1, bos_token_id=2)
    vision = VISION
    options = dict(mm_tokens_per_image=4) if family == "gemma3" else {}
    if family == "mistral3":
        text, vision = text | dict(model_type="mistral"), VISION | dict(model_type="pixtral", head_dim=8)
    if family == "gemma4":
        text |= dict(global_head_dim=8, vocab_size_per_layer_input=384, hidden_size_per_layer_input=8)
        vision = None
    parts = dict(text_config=text, vision_config=vision, **options)
    auto = transformers.AutoModelForImageTextToText
    if family == "t5gemma2":
        parts = dict(encoder=parts | dict(mm_tokens_per_image=4), decoder=text)
        auto = transformers.AutoModelForSeq2SeqLM
    config = transformers.AutoConfig.for_model(family, **parts)
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    model.save_pretrained(folder)
    make_tokenizer("<s> $A").save_pretrained(folder)
    return model


class Lab:
    """Makes each model folder and data folder on first use."""

    def __init__(self, root):
        self.root = Path(root)

    def model(self, family, **changes):
        import transformers

        folder = self.root / "-".join([family, *map(str, changes.values())])
        if not folder.exists():
            pair = family in ("t5", "longt5", "flan", "bart", "m2m_100")
            tokenizer = make_tokenizer("$A </s>" if pair else "<s> $A")
            ids = dict(model_type=family, vocab_size=384, pad_token_id=0, eos_token_id=1, bos_token_id=2)
            config = transformers.AutoConfig.for_model(**ids | FAMILIES[family] | changes)
            torch.manual_seed(0)
            auto = transformers.AutoModelForSeq2SeqLM if pair else transformers.AutoModelForCausalLM
            model = auto.from_config(config)
            if family == "bart":
                model.final_logits_bias.normal_()  # or a head that forgot it would pass
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        return str(folder)

    def data(self, script):
        folder = self.root / f"data-{script}"
        return str(folder if folder.exists() else write_data(folder, script))

    def command(self, script, out, *more):
        """A few seconds' run on a CPU, with dropout on. Later flags replace earlier ones."""
        script = EXAMPLES.get(script, script)
        family, flags = dict(
            rmt_lm=("gpt2", "--input_size 12 --max_n_segments 3 --batch_size 2"),
            seq2seq_pretrain=("t5", "--max_tokens 48 --max_new_tokens 4 --num_beams 2"),
            moe_sft=("llama", "--batch_size 2 --lora_r 4 --adapter_dim 8 --num_experts 4 --dropout 0.1"),
            prompt_t5_ddp=(
                "t5",
                "--batch_size 2 --enc_prompt_tokens 5 --bottle_neck 2 --prompt_init uniform --dropout 0.1"
                " --max_target_length 16 --eval_batch_size 3",
            ),
        )[script]
        shared = "--device cpu --steps 6 --lr 1e-2 --schedule constant --warmup 2 --log_every 1"
        paths = ["--model", self.model(family), "--data", self.data(script), "--out", str(out)]
        more = split(more)
        if {"--data", "-d", "-lp"} & {*more}:  # the one flag that may not be given twice
            del paths[2:4]
        return [*paths, *f"{flags} {shared}".split(), *more]

    def run(self, script, out, *more):
        main(script, *self.command(script, out, *more))
        return Path(out)


def split(words):
    """Strings that start with a dash are split at spaces. Paths and other values stay whole."""
    return [part for word in words for part in (word.split() if str(word).startswith("-") else [str(word)])]


def main(script, *words):
    return importlib.import_module(script).main(split(words))


def path_of(script):
    return ROOT / ("examples" if script in EXAMPLES else "") / f"{script}.py"


def hack(script, folder, *changes, name=None):
    """A copy of a script with each (old, new) change made, imported."""
    source = path_of(script).read_text()
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = Path(folder, f"{name or script}.py")
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("hacked", path)
    sys.modules["hacked"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["hacked"])
    return sys.modules["hacked"]


def stopping_at(update):
    """As SIGTERM would, after so many updates of the next command."""
    return mock.patch("common.interrupted", side_effect=[False] * (update - 1) + [True])


def checkpoint(out, name="last.pt"):
    return torch.load(Path(out, name), weights_only=True)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def results(out):
    return json.loads(Path(out, "results.json").read_text())


def metrics(out, key="loss"):
    rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    return [row for row in rows if key in row]


def column(out, key):
    return [row[key] for row in metrics(out, key)]


def assert_same_weights(a, b, tolerance=0.0):
    torch.testing.assert_close(checkpoint(a)["model"], checkpoint(b)["model"], rtol=0, atol=tolerance)


def lower_the_loss_scale(patch=setattr):
    """From its usual start, an fp16 scaler may skip every update of a short test."""
    patch(torch.amp, "GradScaler", functools.partial(torch.amp.GradScaler, init_scale=16))


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def shake(model):
    """Move the weights that start at zero, so that every path carries a signal."""
    torch.manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad and not weight.any():
            weight.data.normal_(std=0.1)
    return model
