"""The sides of each benchmark: our script's own main(), the paper's recipe on stock models, and the peer.

A side builds itself, gives `turn.ready` its loss on a fixed probe, and calls `turn.updated` after each update.
"""

import itertools
import random
import re
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import tiny
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import common
import moe_sft
import prompt_t5_ddp
import rmt_lm
import seq2seq_pretrain
import stock_models
from common import chunks, order
from run_folder import Run

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
BF16 = DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
DTYPE = torch.bfloat16 if BF16 else torch.float32
autocast = partial(torch.autocast, DEVICE.type, torch.bfloat16, BF16)
T5_BASE = dict(d_model=768, d_kv=64, d_ff=3072, num_layers=12, num_heads=12, vocab_size=32128)


def matrices(module):
    """Multiply-adds per token. Attention's own products are left out, so the useful share is a floor."""
    weights = [w for name, w in module.named_parameters() if not re.search("embed|wte|wpe|shared", name)]
    return sum(weight.numel() for weight in weights if weight.ndim == 2)


def padded(rows, value, width=None):
    width = width or max(map(len, rows))
    return torch.tensor([[*map(int, row)] + [value] * (width - len(row)) for row in rows], device=DEVICE)


def tokens_in(batch):
    return batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel()


class Case:
    """What the four benchmarks share."""

    weighed = ""
    at_once = 9  # sides beside ours

    def __init__(self, options, side, weigh):
        self.size, self.weigh, self.folder = options.size, weigh, Path(options.folder)
        config = self.gpu_config if self.size == "gpu" else {}
        self.model = self.pretrained if self.size == "cpu" else tiny.Lab(self.folder).model(self.family, **config)
        self.out = self.folder / f"{side}-{weigh}"
        paths = ["--model", self.model, "--data", options.data or self.generated(random.Random(0)), "--out", self.out]
        quiet = f"--steps 1000 --log_every 0 --eval_every 0 --save_every 0 --dtype {'bf16' if BF16 else 'fp32'}"
        self.argv = tiny.split([*paths, quiet, *self.flags(options)])
        self.args = self.script.parse_args(self.argv)
        self.load()
        if DEVICE.type == "cpu":
            self.sides["ours, no CPU tricks"] = self.without_cpu_tricks

    def without_cpu_tricks(self, turn):
        with mock.patch.object(stock_models, "use_cpu_tricks"), mock.patch.object(common, "keep_freed_memory"):
            self.ours(turn)

    def ours(self, turn):
        """The script runs as a user runs it. We listen in where its loop fetches, starts and asks whether to stop."""
        fetched, fetch, steps = [], self.script.fetch, Run.steps

        def fetching(*args):
            fetched.append(fetch(*args))
            return fetched[-1]

        def starting(run):
            with torch.no_grad(), autocast():
                loss = self.probe(run.model.eval())
            turn.ready(loss)
            return steps(run)

        with (
            mock.patch.object(self.script, "fetch", fetching),
            mock.patch.object(Run, "steps", starting),
            mock.patch.object(common, "interrupted", lambda: turn.updated(sum(map(self.work, fetched.pop(0))))),
        ):
            self.script.main(self.argv)

    def loop(self, turn, model, optimizer, loss, probe, updates):
        """A plain loop. `updates` yields micro-batches and the work that they amount to."""
        with torch.no_grad(), autocast():
            model.eval()
            first = loss(probe)
        turn.ready(first)
        model.train()
        for batches, work in updates:
            for batch in batches:
                with autocast():
                    part = loss(batch) / len(batches)
                part.backward()
            nn.utils.clip_grad_norm_([weight for weight in model.parameters() if weight.requires_grad], 1.0)
            optimizer.step()
            optimizer.zero_grad()
            turn.updated(work)

    def trainer_options(self, **more):
        return dict(output_dir=str(self.out), max_steps=1000, save_strategy="no", report_to="none", bf16=BF16, **more)

    def drive(self, turn, trainer, probe, work):
        """A real Trainer's own loop. `work` measures one of its micro-batches."""
        done, training_step = [], trainer.training_step

        def counting(model, inputs, *args):
            done.append(work(inputs))
            return training_step(model, inputs, *args)

        class Listener(hf.TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                turn.updated(sum(done))
                done.clear()

        with torch.no_grad(), autocast():
            batch = hf.BatchEncoding(dict(trainer.data_collator(probe))).to(DEVICE)
            loss = trainer.model.eval()(**batch, use_cache=False).loss
        turn.ready(loss)
        trainer.add_callback(Listener())
        with mock.patch.object(trainer, "training_step", counting):
            trainer.train()


class RMT(Case):
    script, unit, weighed = rmt_lm, "tokens", " at 20 segments"
    pretrained, family = "distilbert/distilgpt2", "gpt2"
    gpu_config = dict(hidden_size=768, num_hidden_layers=12, num_attention_heads=12)
    gpu_config |= dict(vocab_size=50257, initializer_range=0.02)

    def generated(self, rng):
        return tiny.write_data(self.folder / "data", "rmt_lm", train=2000)

    def flags(self, options):
        length = "--curriculum 1 20 20 --steps 3" if self.weigh else "--max_n_segments 4"
        size = 16 if self.size == "gpu" else 2
        return [
            f"--memory paper --input_size 128 --num_mem_tokens 8 --batch_size {size} {length} --cache_dir",
            self.folder,
        ]

    def load(self):
        self.sides = dict(
            ours=self.ours,
            reference=partial(self.baseline, self.reference, False),
            peer=partial(self.baseline, self.peer, True),
        )
        self.tokenizer = rmt_lm.build_tokenizer(self.args)
        self.data = rmt_lm.load_data(self.args, self.tokenizer, 112)[0]["train"]
        self.example = torch.tensor(self.data.tokens[None, : 2 * 112 + 1], dtype=torch.long, device=DEVICE)

    def probe(self, model):
        return model(rmt_lm.collate(model, [self.data.window(0, 2 * 112, 112)]))[1] / 112

    def work(self, batch):
        return batch[0][:, 1:].numel()

    def flops_per_unit(self):
        lm = hf.AutoModelForCausalLM.from_pretrained(self.model)
        return 6 * (matrices(lm.base_model) * (4 * 128 - 8) + lm.lm_head.weight.numel() * 112) / (4 * 112)

    def baseline(self, loss, fused, turn):
        torch.manual_seed(self.args.seed)
        ours = rmt_lm.build_model(self.args, self.tokenizer, {})
        ours.lm = None  # it only deals the batches
        memory = ours.to(DEVICE).memory
        faster_gelu = dict(activation_function="gelu_pytorch_tanh") if fused else {}  # as our side has it
        lm = hf.AutoModelForCausalLM.from_pretrained(self.model, **faster_gelu).to(DEVICE)
        optimizer = torch.optim.AdamW([memory, *lm.parameters()], 1e-4, **dict(fused=True) if fused else {})
        batches = (rmt_lm.fetch(ours, self.data, step)[0] for step in itertools.count(1))
        updates = (([batch[0]], self.work(batch)) for batch in batches)
        self.loop(turn, lm, optimizer, partial(loss, lm, memory), self.example, updates)

    @staticmethod
    def reference(lm, memory, tokens):
        """Logits at every position of every segment, and all hidden states, joined; then the last segment's loss."""
        state, outputs = memory.expand(len(tokens), -1, -1), []
        for segment in tokens[:, :-1].split(112, dim=1):
            x = torch.cat([state, lm.get_input_embeddings()(segment), state], 1)
            out = lm(inputs_embeds=x, output_hidden_states=True)
            state = out.hidden_states[-1][:, -8:]
            outputs.append([x[:, 8:-8] for x in (out.logits, *out.hidden_states)])
        logits, *_ = [torch.cat(parts, dim=1) for parts in zip(*outputs, strict=True)]
        scored = torch.zeros_like(tokens[:, 1:], dtype=torch.bool)
        scored[:, -112:] = True
        return F.cross_entropy(logits[scored], tokens[:, 1:][scored])

    @staticmethod
    def peer(lm, memory, tokens):
        state, (*history, last) = memory.expand(len(tokens), -1, -1), tokens[:, :-1].split(112, dim=1)
        for segment in history:
            x = torch.cat([state, lm.get_input_embeddings()(segment), state], 1)
            out = lm(inputs_embeds=x, output_hidden_states=True, logits_to_keep=1, use_cache=False)
            state = out.hidden_states[-1][:, -8:]
        x = torch.cat([state, lm.get_input_embeddings()(last), state], 1)
        logits = lm(inputs_embeds=x, logits_to_keep=torch.arange(8, 120, device=DEVICE), use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, -112:].flatten())


class Seq2Seq(Case):
    script, unit = seq2seq_pretrain, "target tokens"
    pretrained, family, gpu_config = "google-t5/t5-small", "t5", T5_BASE

    def generated(self, rng):
        lengths = rng.choices(range(3, 30), k=8000)
        rows = [{side: tiny.sentence(rng, n, n + 8) for side in ("source", "target")} for n in lengths]
        return tiny.write_jsonl(self.folder / "pairs.jsonl", rows)

    def flags(self, options):
        suffixes = ["-s de en"] * bool(options.data and Path(options.data, "train.de").exists())
        return [f"--max_tokens {16384 if self.size == 'gpu' else 2048}", *suffixes, "--cache_dir", self.folder]

    def load(self):
        self.sides = dict(ours=self.ours, reference=self.reference, peer=self.peer)
        self.sides["peer, grouped"] = partial(self.peer, train_sampling_strategy="group_by_length")
        self.tokenizer = seq2seq_pretrain.build_tokenizer(self.args, {})
        data = seq2seq_pretrain.load_data(self.args, self.tokenizer)[0]["train"]
        self.pairs, self.means = [data.get(i, None) for i in range(len(data.lengths))], data.lengths.mean(0)

    def probe(self, model):
        batch = model.collate(self.pairs[:4])
        return model(batch) / len(batch.targets)

    def work(self, batch):
        return len(batch.targets)

    def flops_per_unit(self):
        lm = hf.AutoModelForSeq2SeqLM.from_pretrained(self.model)
        encoder = matrices(lm.encoder) * self.means[0] / self.means[1]
        return 6 * (encoder + matrices(lm.decoder) + lm.lm_head.weight.numel())

    def reference(self, turn):
        """Sorted by the sum of the lengths, with a budget that ignores padding, and logits on the padding too."""
        lm, batches, used = hf.AutoModelForSeq2SeqLM.from_pretrained(self.model).to(DEVICE), [[]], 0
        for pair in sorted(self.pairs, key=lambda pair: sum(map(len, pair))):
            if (used := used + sum(map(len, pair))) > self.args.max_tokens:
                batches, used = [*batches, []], sum(map(len, pair))
            batches[-1].append(pair)
        random.Random(0).shuffle(batches)

        def loss(pairs):
            source, labels = padded([s for s, _ in pairs], 0), padded([t for _, t in pairs], -100)
            shifted = lm.prepare_decoder_input_ids_from_labels(labels)
            logits = lm(source, attention_mask=source != 0, decoder_input_ids=shifted).logits * self.args.temperature
            return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1 * lm.training)

        updates = (([pairs], sum(len(t) for _, t in pairs)) for pairs in itertools.cycle(batches))
        self.loop(turn, lm, torch.optim.Adam(lm.parameters(), 1e-4), loss, self.pairs[:4], updates)

    def peer(self, turn, **more):
        lm = hf.AutoModelForSeq2SeqLM.from_pretrained(self.model)
        rows = [dict(input_ids=source.tolist(), labels=target.tolist()) for source, target in self.pairs]
        size = round(self.args.max_tokens / self.means.sum())
        options = hf.Seq2SeqTrainingArguments(
            **self.trainer_options(per_device_train_batch_size=size, label_smoothing_factor=0.1, **more)
        )
        trainer = hf.Seq2SeqTrainer(lm, options, hf.DataCollatorForSeq2Seq(self.tokenizer, lm), rows)
        self.drive(turn, trainer, rows[:4], lambda batch: int((batch["labels"] >= 0).sum()))


class LoopedExperts(nn.Module):
    """The reference's block: a Python loop over the experts, each picking its tokens by a boolean mask."""

    def __init__(self, mlp, d):
        super().__init__()
        self.mlp, self.router = mlp, nn.Linear(d, 8, bias=False)
        down, up = partial(nn.Linear, d, 64, bias=False), partial(nn.Linear, 64, d, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Dropout(0.1), down(), nn.GELU(), up()) for _ in range(8))
        for expert in self.experts:
            nn.init.zeros_(expert[-1].weight)

    def forward(self, x):
        h = self.mlp(x).flatten(0, 1)
        top, chosen = self.router(x.flatten(0, 1)).topk(2)
        copies = h.repeat_interleave(2, dim=0)
        out = torch.empty_like(copies)
        for i, expert in enumerate(self.experts):
            mine = chosen.flatten() == i
            out[mine] = (copies[mine] + expert(copies[mine])).to(out.dtype)
        return (out.view(len(h), 2, -1) * top.softmax(-1)[..., None]).sum(1).view_as(x)


class MoE(Case):
    """Records differ much in their scored share, so work is counted in tokens, times the data's mean share."""

    script, unit, weighed = moe_sft, "scored tokens", ", with recomputation on both sides"
    pretrained, family = "HuggingFaceTB/SmolLM2-135M", "llama"
    at_once = 2
    gpu_config = dict(hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_attention_heads=32)
    gpu_config |= dict(head_dim=64, num_key_value_heads=4, vocab_size=32000, initializer_range=0.02)

    def generated(self, rng):
        rows = [dict(prompt=tiny.sentence(rng, 5, 150), completion=tiny.sentence(rng, 5, 400)) for _ in range(500)]
        return tiny.write_jsonl(self.folder / "chats.jsonl", rows)

    def flags(self, options):
        size = 16 if self.size == "gpu" else 4
        return [
            f"--max_length 512 --batch_size {size} --recompute {self.weigh} --bits {options.bits} --template reference"
        ]

    def load(self):
        self.sides = {
            "ours": self.ours,
            "reference": self.reference,
            "reference, batch 1": partial(self.reference, size=1),
            "peer": self.peer,
            "peer, padding-free": partial(self.peer, padding_free=True, gradient_checkpointing=False),
            "peer, tuned": partial(self.peer, size=1, gradient_checkpointing=False),
        }
        template = moe_sft.build_template(self.args, {})
        self.tokenizer = template.tokenizer
        self.data = moe_sft.load_data(self.args, template, None)[0]["train"]
        self.share = sum(e.scored.sum() for e in self.data) / sum(len(e.tokens) for e in self.data)
        self.example = sorted(self.data, key=lambda example: len(example.tokens))[:2]

    def probe(self, model):
        batch = moe_sft.collate(self.example, DEVICE)
        return model(batch)[0] / len(batch.targets)

    def work(self, batch):
        return (batch.tokens.numel() + len(batch.lengths)) * self.share

    def flops_per_unit(self):
        """Frozen matrices need no gradient of their own: 4 operations a weight, not 6."""
        lm = hf.AutoModelForCausalLM.from_pretrained(self.model)
        lora = sum(64 * sum(layer.weight.shape) for layer in lm.model.modules() if isinstance(layer, nn.Linear))
        experts = lm.config.num_hidden_layers * 2 * 2 * 64 * lm.config.hidden_size
        return (4 * matrices(lm.model) + 6 * (lora + experts)) / self.share + 4 * lm.lm_head.weight.numel()

    def base(self, dropout):
        import peft

        nf4 = hf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=DTYPE
        )
        lm = hf.AutoModelForCausalLM.from_pretrained(
            self.model,
            quantization_config=nf4 if self.args.bits else None,
            dtype=torch.float32,
            device_map={"": DEVICE},
        )
        for module in lm.modules():
            module.support_avx512bf16_for_cpu = False
        return lm, peft.LoraConfig(
            r=64, lora_alpha=16, lora_dropout=dropout, target_modules="all-linear", task_type="CAUSAL_LM"
        )

    def reference(self, turn, size=None):
        import bitsandbytes
        import peft

        base, lora = self.base(0.1)
        base.activation_checkpointing_enable()
        lm, n, size = peft.get_peft_model(base, lora), self.args.batch_size, size or self.args.batch_size
        for layer in base.model.layers:
            layer.mlp = LoopedExperts(layer.mlp, base.config.hidden_size).to(DEVICE)

        def loss(examples):
            tokens = padded([e.tokens for e in examples], 0)
            mask = padded([np.ones_like(e.tokens) for e in examples], 0)
            labels = padded([np.where(e.scored, e.tokens, -100) for e in examples], -100)
            return lm(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss

        drawn = ([self.data[i] for i in order(len(self.data), 0, step * n, n)] for step in itertools.count())
        updates = ((chunks(rows, size), self.share * sum(len(e.tokens) for e in rows)) for rows in drawn)
        optimizer = bitsandbytes.optim.PagedAdamW32bit([w for w in lm.parameters() if w.requires_grad], 2e-4)
        self.loop(turn, lm, optimizer, loss, self.example, updates)

    def peer(self, turn, size=None, **more):
        import datasets
        import trl

        (base, lora), n = self.base(self.args.dropout), self.args.batch_size
        rows = [
            dict(input_ids=e.tokens.tolist(), labels=np.where(e.scored, e.tokens, -100).tolist())
            for e in self.example + [self.data[i] for i in order(len(self.data), 0, 0, 100 * n)]  # as ours draws them
        ]
        more |= dict(train_sampling_strategy="sequential")
        more |= dict(
            per_device_train_batch_size=size or n, gradient_accumulation_steps=n // (size or n), max_length=None
        )
        options, data = trl.SFTConfig(**self.trainer_options(**more)), datasets.Dataset.from_list(rows[2:])
        trainer = trl.SFTTrainer(base, options, train_dataset=data, processing_class=self.tokenizer, peft_config=lora)
        for weight in trainer.model.parameters() if not BF16 else ():
            weight.data = weight.data.float() if weight.requires_grad else weight.data  # a CPU would crawl in bf16
        self.drive(turn, trainer, rows[:2], lambda batch: self.share * int(tokens_in(batch)))


class Prompt(Case):
    """A batch of like lengths may be short or long, so work is counted in examples of the data's mean length.

    Every side has our default prompt length and no dropout. Ours alone also scores the wrong labels.
    """

    script, unit = prompt_t5_ddp, "examples"
    pretrained, family, gpu_config = "google-t5/t5-small", "t5", T5_BASE

    def generated(self, rng):
        texts = ((tiny.sentence(rng, 10, rng.choice([40, 60, 170])), tiny.sentence(rng, 4, 12)) for _ in range(1000))
        return tiny.write_jsonl(
            self.folder / "rte.jsonl", [dict(premise=a, hypothesis=b, label=rng.randrange(2)) for a, b in texts]
        )

    def flags(self, options):
        return [f"--prompt_init uniform --datasets rte --batch_size {dict(gpu=64, cpu=16, tiny=2)[self.size]}"]

    def load(self):
        self.sides = dict(ours=self.ours, reference=self.reference, peer=self.peer)
        self.sides["peer, grouped"] = partial(self.peer, grouped=True, train_sampling_strategy="sequential")
        self.tokenizer = stock_models.load_tokenizer(self.model, self.args)
        self.training = prompt_t5_ddp.load_data(self.args, self.tokenizer, {})[0].training
        sides = zip(*self.training["rte"][:2], strict=True)
        self.data = [prompt_t5_ddp.Example("", "", [], source_ids=s, target_ids=t) for s, t in sides]
        self.length = self.args.enc_prompt_tokens
        self.mean = self.length + np.mean([len(example.source_ids) for example in self.data])

    def probe(self, model):
        batch = prompt_t5_ddp.collate(*(list(side[:2]) for side in self.training["rte"][:2]), model.lm)
        return model(batch) / len(batch.targets)

    def work(self, batch):
        return (self.length * len(batch.mask) + int(batch.mask.sum())) / self.mean

    def flops_per_unit(self):
        lm = hf.AutoModelForSeq2SeqLM.from_pretrained(self.model)
        targets = np.mean([len(e.target_ids) for e in self.data])
        return 4 * (matrices(lm.encoder) * self.mean + (matrices(lm.decoder) + lm.lm_head.weight.numel()) * targets)

    def base(self):
        torch.manual_seed(self.args.seed)
        factors = [nn.Parameter(factor.data.to(DEVICE)) for factor in prompt_t5_ddp.build_model(self.args).factors]
        lm = hf.AutoModelForSeq2SeqLM.from_pretrained(self.model, dropout_rate=self.args.dropout)
        return lm.requires_grad_(False).to(DEVICE), factors

    def reference(self, turn):
        """Every source is padded to 256 tokens, and every target to 128."""
        (lm, (a, b)), n = self.base(), self.args.batch_size

        def loss(examples):
            source = padded([e.source_ids for e in examples], 0, 256)
            labels = padded([e.target_ids for e in examples], -100, 128)
            x = torch.cat([(a @ b).expand(len(source), -1, -1), lm.shared(source)], dim=1)
            mask = F.pad(source != 0, (self.length, 0), value=True)
            return lm(inputs_embeds=x, attention_mask=mask, labels=labels).loss

        drawn = ([self.data[i] for i in order(len(self.data), 0, step * n, n)] for step in itertools.count())
        self.loop(turn, lm, torch.optim.AdamW([a, b], 0.3), loss, self.data[:2], (([rows], n) for rows in drawn))

    def peer(self, turn, grouped=False, **more):
        """`grouped` by length, it gets our very batches."""
        import peft

        base, (a, b) = self.base()
        shape = dict(num_virtual_tokens=self.length, num_transformer_submodules=1)
        lm = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", **shape))
        lm.prompt_encoder.default.embedding.weight.data.copy_(a @ b)
        sampler = prompt_t5_ddp.Sampler(self.training, self.args)
        examples = [self.data[i] for step in range(1, 100) for i in sampler[step][1]] if grouped else list(self.data)
        rows = [dict(input_ids=e.source_ids.tolist(), labels=e.target_ids.tolist()) for e in self.data[:2] + examples]
        options = hf.Seq2SeqTrainingArguments(
            **self.trainer_options(per_device_train_batch_size=self.args.batch_size, learning_rate=0.3, **more)
        )
        trainer = hf.Seq2SeqTrainer(lm, options, hf.DataCollatorForSeq2Seq(self.tokenizer), rows[2:])

        def work(batch):
            return int((self.length + batch["attention_mask"].sum(1)).sum()) / self.mean

        self.drive(turn, trainer, rows[:2], work)


CASES = dict(rmt=RMT, seq2seq=Seq2Seq, moe=MoE, prompt=Prompt)
