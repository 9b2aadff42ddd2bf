"""Trains six skills apart and joins their exports, beside LoRAs that are merged: the table of docs/moe_skills.md.

    python docs/get_data.py skills
    python tests/skills.py --data data/skills --out out/skills

What is finished under --out is not made again. All that is measured goes through stock transformers and peft.
"""

import argparse
import functools
import json
import random
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import peft
import sacrebleu
import tiny
import torch
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = dict(topics=12, stories=12, ends=8, translate=8, german=8, maths=4)  # about as many tokens each
ROWS = dict(topics=32, stories=32, ends=32, translate=16, german=16, maths=8, other=20)  # that are measured
NEW_TOKENS = dict(translate=32, german=40, other=32)
EXACT = ["topics", "stories", "ends"]  # a model this small solves no maths, so that has only its loss
ROLES = dict(user="prompt", assistant="completion")
EXPERT = "--expert swiglu --num_experts 1 --lora_r 0"
LORA = "--expert adapter --num_experts 0 --lora_r 11 --lora_alpha 22"  # 3.4M weights, as an expert has 3.3M
MERGES = [("cat", 1 / 6, None), ("cat", 1 / 3, None), ("cat", 0.5, None), ("ties_svd", 1.0, 0.5)]
# A label, a place, the JSON, GSM8K's sums, or German. An answer that repeats its request is the translator's.
SKILLS_FORM = r'^\W*(world|sports|business|technology|\w+room|hallway|kitchen|garden|office)\W*$|"first"|<<|####'
SKILLS_FORM += r"|\b([Ee]in|[Ee]ine|[Dd]er|und|ist|mit)\b"


def read(path):
    return [json.loads(line) for line in open(path)]


def chats(data, name, split, place, count):
    """Each request as a first turn, or as a second or third after turns of other kinds, with its right answer."""
    rng = random.Random(name)
    elsewhere = [read(data / other / f"{split}.jsonl") for other in ROWS if other != name]
    elsewhere = [sorted(rows, key=lambda row: len(str(row)))[:12] for rows in elsewhere]  # short ones cost less
    for i, row in enumerate(read(data / name / f"{split}.jsonl")[:count]):
        earlier = [rng.choice(rows) for rows in rng.sample(elsewhere, 1 + i % 2)] if place == "later" else []
        turns = [dict(role=role, content=one[key]) for one in [*earlier, row] for role, key in ROLES.items()]
        yield turns[:-1], row["completion"]


@torch.no_grad()
def measure(lm, tokenizer, name, found, generates=True):
    """The loss, and the task's score: percent exact, chrF of greedy answers, or percent in a skill's form."""
    asked, golds = zip(*found, strict=True)
    prompts = tokenizer.apply_chat_template(list(asked), add_generation_prompt=True).input_ids
    rows = []  # each answer's summed loss, its tokens, and whether greedy decoding gives it
    for prompt, gold in zip(prompts, golds, strict=True):
        answer = torch.tensor([*tokenizer.encode(gold), tokenizer.eos_token_id])
        tokens = torch.cat([torch.tensor(prompt), answer[:-1]])[None]
        logits = lm(input_ids=tokens, logits_to_keep=len(answer), use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, answer, reduction="sum").item()
        rows.append([loss, len(answer), bool((logits.argmax(-1) == answer).all())])
    total, count, exact = map(sum, zip(*rows, strict=True))
    if name not in NEW_TOKENS or not generates:
        return dict(loss=total / count, score=100 * exact / len(rows) if name in EXACT else None, rows=rows)

    said = []
    by_length = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    for start in range(0, len(prompts), 20):
        batch = tokenizer.pad(dict(input_ids=[prompts[i] for i in by_length[start : start + 20]]), return_tensors="pt")
        settings = dict(max_new_tokens=NEW_TOKENS[name], do_sample=False, pad_token_id=tokenizer.eos_token_id)
        said += tokenizer.batch_decode(lm.generate(**batch, **settings)[:, batch.input_ids.shape[1] :], True)
    said = [text for _, text in sorted(zip(by_length, said, strict=True))]
    score = sacrebleu.corpus_chrf(said, [golds]).score
    if name == "other":
        copies = [text.strip() in turns[-1]["content"] for text, turns in zip(said, asked, strict=True)]
        in_form = [copy or bool(re.search(SKILLS_FORM, text)) for copy, text in zip(copies, said, strict=True)]
        score = 100 * sum(in_form) / len(said)
    return dict(loss=total / count, score=score, rows=rows, said=said)


def stock(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)


def merged(data, out, tokenizer):
    """peft's merge of the LoRAs, by the setting with the least mean validation loss."""
    first, *others = BATCH
    lm = peft.PeftModel.from_pretrained(stock(BASE), out / f"lora_{first}/export", first)
    for name in others:
        lm.load_adapter(out / f"lora_{name}/export", name)
    losses = {}
    for i, (kind, weight, density) in enumerate(MERGES):
        settings = dict(density=density, svd_rank=66, svd_full_matrices=False)
        lm.add_weighted_adapter(list(BATCH), [weight] * len(BATCH), str(i), kind, **settings)
        lm.set_adapter(str(i))
        found = [measure(lm.eval(), tokenizer, name, chats(data, name, "valid", "first", 4), False) for name in BATCH]
        losses[str(i)] = sum(one["loss"] for one in found) / len(found)
        print(kind, weight, density, losses[str(i)], file=sys.stderr)
    lm.set_adapter(min(losses, key=losses.get))
    return lm.merge_and_unload().eval()


def train(out, *flags):
    if not (out / "results.json").exists():
        tiny.main("moe_skills", "--out", out, *flags)


def export(run):
    folder = run.with_name(f"{run.name}-export")
    if not folder.exists():
        tiny.main("moe_skills", "--out", run, "--export", folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["base", "alone", "joined", "merged"], help="models to measure")
    args = parser.parse_args()
    data, out = args.data, args.out
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE, padding_side="left")

    def trained(name, prefix, flags):
        short = f"--model {BASE} --steps 30 --batch_size {BATCH[name]} --eval_examples 8"
        train(out / f"{prefix}{name}", short, flags, "--data", data / name)
        return out / f"{prefix}{name}"

    @functools.lru_cache(1)
    def build(model, name=None):
        if model == "alone":
            return stock(export(trained(name, "", EXPERT)))
        if model == "joined":
            skills = [trained(name, "", EXPERT) / "export" for name in BATCH]
            requests = [data / f"{name}_requests.jsonl" for name in BATCH]
            train(out / "all", "--experts_from", *skills, "--requests", *requests, "--data", data / "other")
            return stock(export(out / "all"))
        if model == "merged":
            for name in BATCH:
                trained(name, "lora_", LORA)
            return merged(data, out, tokenizer)
        return stock(BASE)

    found = {}
    for model in args.only:
        for name in BATCH if model == "alone" else ROWS:
            for place in ("first", "later"):
                file = out / f"measured/{model}-{name}-{place}.json"
                if not file.exists():
                    lm = build(model, name) if model == "alone" else build(model)
                    rows = chats(data, name, "test", place, ROWS[name])
                    tiny.write_jsonl(file, [measure(lm, tokenizer, name, rows, model != "base" or name == "other")])
                (found[model, name, place],) = read(file)

    print("| Requests | Turn | " + " | ".join(args.only) + " |")
    for name in ROWS:
        for place in ("first", "later"):
            cells = [found.get((model, name, place), {}) for model in args.only]
            cells = [
                " / ".join(f"{one[key]:.3f}" for key in ("loss", "score") if one.get(key) is not None) for one in cells
            ]
            print(f"| {name} | {place} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
