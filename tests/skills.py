"""Trains skills apart and joins them, beside LoRAs that are merged or trained together: the table of docs/moe.md.

    python docs/get_data.py gsm8k multi30k ag_news
    python tests/skills.py --data data --other alpaca_en_demo.json --out out/skills

What is finished under --out is not trained again.
"""

import argparse
import csv
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import peft
import sacrebleu
import tiny
import torch
import transformers

import moe_sft

BASE = "HuggingFaceTB/SmolLM2-135M"
SKILLS = ["maths", "translate", "topics"]
BATCH = dict(maths=4, translate=8, topics=12, german=8)  # about as many tokens each
STEPS = 30
EXPERT = "--expert swiglu --num_experts 1 --lora_r 0"
LORA = "--num_experts 0 --lora_r 11 --lora_alpha 22 --lr 2e-3 --schedule linear"  # 3.4M weights, as an expert has 3.3M
MERGES = [
    ("cat", 1 / 3, None),
    ("cat", 0.6, None),
    ("cat", 1.0, None),
    ("ties_svd", 1.0, 0.5),
    ("dare_linear", 1 / 3, 0.5),
]


def write_records(data, other, out):
    """Each kind's training, validation and test records."""

    def lines(name):
        return (data / name).read_text().splitlines()

    def translations(split, source, target, request):
        pairs = zip(lines(f"multi30k/{split}.{source}"), lines(f"multi30k/{split}.{target}"), strict=True)
        return [(f"{request}: {a}", b) for a, b in pairs]

    maths, unseen = (
        [tuple(json.loads(line).values()) for line in lines(f"gsm8k_{s}.jsonl")] for s in ("train", "test")
    )
    news, later = (
        [(f"What is the topic of this headline? {row['text']}", row["label"]) for row in csv.DictReader(lines(name))]
        for name in ("ag_news/train.csv", "ag_news/valid.csv")
    )
    requests = [(f"{row['instruction']}\n\n{row['input']}".strip(), row["output"]) for row in json.load(open(other))]
    requests = [pair for pair in requests if len("".join(pair)) < 700]
    kinds = dict(
        maths=(maths[16:1500], maths[:16], unseen[:24]),
        topics=(news, later[:16], later[16:116]),
        other=(requests[56:], requests[:16], requests[16:56]),
    )
    for name, sides in dict(
        translate=("de", "en", "Translate into English"), german=("en", "de", "Translate into German")
    ).items():
        train, valid, test = (translations(split, *sides) for split in ("train", "valid", "test"))
        kinds[name] = train[:2000], valid[:16], test[:48]
    drawn = [pair for name in SKILLS for pair in kinds[name][0][: STEPS * BATCH[name]]] + kinds["other"][0][: 2 * STEPS]
    kinds["together"] = drawn, [pair for name in SKILLS for pair in kinds[name][1][:4]], []
    for name, splits in kinds.items():
        for file, pairs in zip((f"{name}/train", f"{name}/valid", f"held/{name}"), splits, strict=True):
            if not (out / f"records/{file}.jsonl").exists():
                tiny.write_jsonl(out / f"records/{file}.jsonl", [dict(prompt=a, completion=b) for a, b in pairs])


def train(out, name, data, *flags):
    if not (out / name / "results.json").exists():
        tiny.main("moe_sft", "--data", out / "records" / data, "--out", out / name, *flags)
    return out / name


@torch.no_grad()
def measure(lm, tokenizer, file, generates=True):
    """The loss on a file's answers and, where they are short, the accuracy or BLEU of greedy ones. Stock code only."""
    rows = [json.loads(line) for line in open(file)]
    chats = [[dict(role="user", content=row["prompt"])] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    total = count = 0
    for prompt, row in zip(prompts, rows, strict=True):
        answer = torch.tensor([*tokenizer.encode(row["completion"]), tokenizer.eos_token_id])
        logits = lm(input_ids=torch.cat([torch.tensor(prompt), answer[:-1]])[None], logits_to_keep=len(answer)).logits
        total += torch.nn.functional.cross_entropy(logits[0], answer, reduction="sum").item()
        count += len(answer)
    scores = dict(loss=total / count)
    if generates and file.stem in ("topics", "translate"):
        batch = tokenizer.pad(dict(input_ids=prompts), return_tensors="pt")
        stop = dict(eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.eos_token_id)
        new = lm.generate(**batch, max_new_tokens=4 if file.stem == "topics" else 30, **stop)[
            :, batch.input_ids.shape[1] :
        ]
        said = [text.strip().split("\n")[0] for text in tokenizer.batch_decode(new, skip_special_tokens=True)]
        golds = [row["completion"] for row in rows]
        right = sum(a == b for a, b in zip(said, golds, strict=True))
        scores["score"] = (
            100 * right / len(rows) if file.stem == "topics" else sacrebleu.corpus_bleu(said, [golds]).score
        )
    return scores


def merged(out, tokenizer):
    """peft's merge of the three LoRAs, by the setting with the least mean validation loss."""
    lm = peft.PeftModel.from_pretrained(stock_base(), out / "lora_maths/export", "maths")
    for name in SKILLS[1:]:
        lm.load_adapter(out / f"lora_{name}/export", name)
    losses = {}
    for i, (kind, weight, density) in enumerate(MERGES):
        lm.add_weighted_adapter(
            SKILLS, [weight] * 3, str(i), kind, density=density, svd_rank=33, svd_full_matrices=False
        )
        lm.set_adapter(str(i))
        losses[i] = (
            sum(measure(lm.eval(), tokenizer, out / f"records/{name}/valid.jsonl")["loss"] for name in SKILLS) / 3
        )
        print(kind, weight, density, losses[i], file=sys.stderr)
    lm.set_adapter(str(min(losses, key=losses.get)))
    return lm.eval()


def stock_base():
    return transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in ("--data", "--other", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    options = parser.parse_args()
    out = options.out
    write_records(options.data, options.other, out)
    runs = {name: train(out, name, name, EXPERT, f"--steps {STEPS} --batch_size {BATCH[name]}") for name in BATCH}
    train(out, "three", "other", "--experts_from", *(runs[name] for name in SKILLS))
    train(out, "four", "other", "--experts_from", *runs.values())
    for name in SKILLS:
        train(out, f"lora_{name}", name, LORA, f"--steps {STEPS} --batch_size {BATCH[name]}")
    train(out, "together", "together", LORA, f"--steps {4 * STEPS} --batch_size 7")  # as three skills and a join

    tokenizer = moe_sft.load(runs["maths"])[1]
    kinds = [*SKILLS, "other"]
    rows = {"base": (stock_base, [*kinds, "german"]), "merged": (lambda: merged(out, tokenizer), kinds)}
    own = {name: [name] for name in BATCH} | {f"lora_{name}": [name] for name in SKILLS}
    for run, names in (own | dict(three=kinds, four=[*kinds, "german"], together=kinds)).items():
        rows[run] = (lambda run=run: moe_sft.load(out / run)[0]), names
    for title, (build, names) in rows.items():
        file = out / f"{title}.json"
        if not file.exists():
            lm = build()
            file.write_text(
                json.dumps({name: measure(lm, tokenizer, out / f"records/held/{name}.jsonl") for name in names})
            )
        cells = [
            f"{name} " + "/".join(f"{x:.3f}" for x in found.values())
            for name, found in json.loads(file.read_text()).items()
        ]
        print(f"{title:<16}" + "  ".join(cells), flush=True)


if __name__ == "__main__":
    main()
