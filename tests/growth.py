"""How time and memory grow with the segment count, the size of the data and the number of ranks. Linux only.

    python tests/growth.py segments --text wiki.train.raw
    python tests/growth.py startup --text wiki.train.raw
    python tests/growth.py records --text wiki.train.raw
    python tests/growth.py ranks --text wiki.train.raw
    python tests/growth.py files --text wiki.train.raw

Each figure comes from a real run of a script on the CPU. Larger inputs are made by shuffling the text's sentences.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tiny

GPT2 = "--model distilbert/distilgpt2"


def measure(script, *words, until=None):
    """Seconds to each line that the run prints, up to the one that starts with `until`, and its peak memory in MiB."""
    command = [sys.executable, tiny.ROOT / f"{script}.py", "--device", "cpu", *tiny.split(words)]
    start, times = time.perf_counter(), {}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        for line in job.stderr:
            times[line] = time.perf_counter() - start
            if line.startswith(until):
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())[1]
                job.kill()
                return list(times.values()), int(peak) / 1024
    sys.exit("".join(times))


def write_input(folder, script, size, sentences):
    """`size` is in bytes for the two corpus scripts, and in records for the others."""
    rng, path = random.Random(0), folder / f"{script}-{size}.txt"
    keys = dict(seq2seq_pretrain=("source", "target"), moe_sft=("prompt", "completion"))
    with open(path, "w") as file:
        for count in range(1, size + 1):
            a, b = rng.choices(sentences, k=2)
            row = dict(zip(keys.get(script, ("text", "label")), (a, b if script in keys else count % 2), strict=True))
            file.write(f"{a} {b}\n" if script == "rmt_lm" else json.dumps(row, ensure_ascii=False) + "\n")
            if script in tiny.SCRIPTS[:2] and count % 100 == 0 and file.tell() > size:
                break
    return path


def segments(folder, text, sentences):
    flags = [GPT2, "--input_size 32 --batch_size 1 --cache_dir", folder, "--data", text]
    print("segments  update s  update MiB  stream s  stream MiB")
    for n in (2, 20, 200):
        train = f"--max_n_segments {n} --recompute --steps 4 --log_every 1 --out {folder}/{n}"
        times, peak = measure("rmt_lm", *flags, train, until="step 3")  # by then step 2 is in the log
        stream = f"--eval_only --stream --eval_tokens {28 * n} --out {folder}/stream"
        streamed, stream_peak = measure("rmt_lm", *flags, stream, until="val ppl")
        seconds = 28 * n / tiny.column(folder / str(n), "tokens_per_s")[1]
        print(f"{n:>8}{seconds:>10.1f}{peak:>12,.0f}{streamed[-1]:>10.1f}{stream_peak:>12,.0f}", flush=True)


def startup(folder, text, sentences, scripts=tiny.SCRIPTS[:2], sizes=(10**5, 10**7, 10**8)):
    print("script                   size  first s  first MiB  second s  second MiB")
    for script, size in itertools.product(scripts, sizes):
        flags = ["--data", write_input(folder, script, size, sentences), "--out", folder / f"{script}-{size}"]
        flags += [GPT2] * (script == "rmt_lm")
        (first, peak), (second, again) = (measure(script, *flags, until="training ") for _ in range(2))
        print(f"{script:<17}{size:>12,}{first[-1]:>9.1f}{peak:>11,.0f}{second[-1]:>10.1f}{again:>12,.0f}", flush=True)


def records(folder, text, sentences):
    """The same for the two scripts that read records, each of two short phrases."""
    phrases = [" ".join(sentence.split()[:5]) for sentence in sentences]
    startup(folder, text, phrases, tiny.SCRIPTS[2:], (40, 40_000, 400_000))


def ranks(folder, text, sentences):
    """One thread a rank, and the same update on both sides."""
    runs = dict(
        rmt_lm=f"{GPT2} --batch_size 2 --eval_tokens 8 --steps 4",
        seq2seq_pretrain="--max_new_tokens 1 --num_beams 1 --steps 30",
        moe_sft="--batch_size 2 --eval_examples 2 --steps 5",
        prompt_t5_ddp="--batch_size 4 --eval_examples 2 --steps 6",
    )
    print("script             one rank  two ranks (tokens/s)")
    for script, flags in runs.items():
        data, rates = write_input(folder, script, 10**6 if script in tiny.SCRIPTS[:2] else 1000, sentences), []
        for n in (1, 2):
            out = folder / f"{script}-{n}"
            words = [f"--standalone --nproc_per_node {n}", tiny.ROOT / f"{script}.py", flags, "--data", data, "--out"]
            words += [out, f"--device cpu --log_every 1 --grad_accum {2 // n}"]
            command = [sys.executable, "-m", "torch.distributed.run", *tiny.split(words)]
            subprocess.run(command, env=os.environ | dict(OMP_NUM_THREADS="1"), check=True, capture_output=True)
            rates.append(statistics.median(tiny.column(out, "tokens_per_s")[1:]))
        print(f"{script:<17}{rates[0]:>10.1f}{rates[1]:>11.1f}{rates[1] / rates[0]:>7.2f}x", flush=True)


def files(folder, text, sentences):
    """10 MB as one file and as a thousand, and records at and past the limit."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(sentences, k=100))[:9999] + "\n" for _ in range(1000)]
    layouts = dict(one=lambda i: "train.txt", shards="train-{:05}-of-01000.txt".format, documents="page{}.txt".format)
    print("input                        s      MiB")
    for name, file_name in layouts.items():
        (folder / name).mkdir()
        for i, part in enumerate(texts):
            with open(folder / name / file_name(i), "a") as file:
                file.write(part)
        times, peak = measure(
            "rmt_lm", GPT2, "--data", folder / name, "--out", folder / f"{name}-run", until="training "
        )
        print(f"{name:<24}{times[-1]:>6.1f}{peak:>9,.0f}", flush=True)

    def huge(name, first, second, size):
        with gzip.open(folder / name, "wt", compresslevel=1) as file:
            file.writelines(json.dumps({first: sentence, second: "yes"}) + "\n" for sentence in sentences[:40])
            file.write(f'{{"{second}": "yes", "{first}": "')
            file.writelines("red dog " * 2**10 for _ in range(size // 2**13))
            file.write('"}\n')
        return ["--data", folder / name, "--out", folder / f"{name}-run"]

    times, peak = measure("moe_sft", *huge("past.jsonl.gz", "completion", "prompt", 671 * 10**6), until="error")
    print(f"{'671 MB record, refused':<24}{times[-1]:>6.1f}{peak:>9,.0f}", flush=True)
    fields = dict(seq2seq_pretrain=("source", "target"), moe_sft=("completion", "prompt"))
    for script in tiny.SCRIPTS:
        flags = huge(f"{script}.jsonl.gz", *fields.get(script, ("text", "label")), 2**27 - 2**13)
        times, peak = measure(script, *flags, *[GPT2] * (script == "rmt_lm"), until="training ")
        print(f"{script:<24}{times[-1]:>6.1f}{peak:>9,.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["segments", "startup", "records", "ranks", "files"])
    parser.add_argument("--text", type=Path, required=True, help="a plain text of 100 kB or more")
    options = parser.parse_args()
    found = re.findall(r"[A-Z][^.\n]{20,200}\.", options.text.read_text())
    with tempfile.TemporaryDirectory() as scratch:
        globals()[options.what](Path(scratch), options.text, found)
