"""Downloads the data that the docs use, and prepares it under data/.

python docs/get_data.py qa1 war_and_peace multi30k gsm8k
"""

import argparse
import csv
import gzip
import hashlib
import io
import json
import random
import sys
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


def babi(name: str, train: str, test: str) -> dict[str, str]:
    """A record for each question, with all earlier facts of its story. The last 500 of training validate."""

    def records(text: str) -> list[str]:
        found = []
        facts: list[str] = []
        for line in text.splitlines():
            number, sentence = line.split(" ", 1)
            facts = [] if number == "1" else facts
            if "\t" in sentence:
                question, target, _ = sentence.split("\t")
                found.append(json.dumps(dict(input=" ".join(facts), question=question.strip(), target=target)) + "\n")
            else:
                facts.append(sentence.strip())
        return found

    splits = dict(train=records(train)[:-500], valid=records(train)[-500:], test=records(test))
    return {f"babi/{name}/{split}.jsonl": "".join(lines) for split, lines in splits.items()}


def book(name: str, text: str) -> dict[str, str]:
    """Less Project Gutenberg's header and footer, and the contents, which name the first book too."""
    return {f"{name}.txt": text[text.rindex("BOOK ONE: 1805") : text.index("End of the Project Gutenberg")]}


def ag_news(name: str, text: str) -> dict[str, str]:
    """A shuffled sample of the titles, and for the few-rows example eight of each class."""
    rows = [(title, TOPICS[int(number) - 1]) for number, title, _ in csv.reader(text.splitlines())]
    random.Random(0).shuffle(rows)
    few = [row for topic in TOPICS for row in [row for row in rows[400:2400] if row[1] == topic][:8]]
    files = {}
    for path, part in {f"{name}/valid": rows[:400], f"{name}/train": rows[400:2400], f"{name}_few": few}.items():
        table = io.StringIO()
        csv.writer(table, lineterminator="\n").writerows([("text", "label"), *part])
        files[f"{path}.csv"] = table.getvalue()
    return files


def dialogsum(name: str, text: str) -> dict[str, str]:
    lines = text.splitlines(keepends=True)
    return {f"{name}/train.jsonl": "".join(lines[:-50]), f"{name}/valid.jsonl": "".join(lines[-50:])}


def saved_as(*paths: str) -> Callable[..., dict[str, str]]:
    return lambda name, *texts: dict(zip(paths, texts, strict=True))


class Source(NamedTuple):
    credit: str
    folder: str  # owner/name/commit/path, on GitHub
    files: dict[str, str]  # with how the SHA-256 of each begins
    prepare: Callable[..., dict[str, str]]  # from the set's name and the files' texts to our paths and texts


def babi_task(stem: str, train: str, test: str) -> Source:
    folder = "booydar/recurrent-memory-transformer/03a4dbcf2ef296945fe557a03d6194b25993eff0/data/tasks_1-20_v1-2/en-10k"
    files = {f"{stem}_train.txt": train, f"{stem}_test.txt": test}
    return Source("bAbI, by Weston et al. 2015 and Facebook. CC BY 3.0", folder, files, babi)


TOPICS = ["world", "sports", "business", "technology"]
SETS = dict(
    qa1=babi_task("qa1_single-supporting-fact", "749ea9f7c99070fe", "55acf66cef2f6d79"),
    qa2=babi_task("qa2_two-supporting-facts", "d4074c0c5d54f70c", "eff93fb9cd81ba02"),
    qa4=babi_task("qa4_two-arg-relations", "5d11b821d3523498", "07f0ca18ddeea9ee"),
    qa5=babi_task("qa5_three-arg-relations", "2506910935b701ba", "ec825c1c8a76e63a"),
    war_and_peace=Source(
        "Leo Tolstoy, translated by Louise and Aylmer Maude. Public domain in the USA",
        "GITenberg/War-and-Peace_2600/fa22ab90f00f627e83d14acabe32d91602d2365d",
        {"2600-0.txt": "6cbcc5ca5e590fb9"},
        book,
    ),
    multi30k=Source(
        "Elliott, Frank, Sima'an and Specia 2016. No licence is named: for non-commercial research and education",
        "multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw",
        {"train.de.gz": "726e39b2fa9eb9ff", "train.en.gz": "d79cfa999dd4c51d"}
        | {"val.de.gz": "f0cba2f995189cf5", "val.en.gz": "14f7d25ddd868909"}
        | {"test_2016_flickr.de.gz": "9204244e408ccb38", "test_2016_flickr.en.gz": "611d361c6334bc72"},
        saved_as(*(f"multi30k/{split}.{side}" for split in ("train", "valid", "test") for side in ("de", "en"))),
    ),
    gsm8k=Source(
        "Cobbe et al. 2021. MIT licence",
        "openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data",
        {"train.jsonl": "17f347dc51477c50", "test.jsonl": "3730d312f6e34405"},
        saved_as("gsm8k_train.jsonl", "gsm8k_test.jsonl"),
    ),
    ag_news=Source(
        "Gulli; Zhang, Zhao and LeCun 2015. For non-commercial research",
        "mhjabreel/CharCnn_Keras/555590db4219b1243abb1918effd6a7425a2d75f/data/ag_news_csv",
        {"test.csv": "521465c2428ed7f0"},
        ag_news,
    ),
    dialogsum=Source(
        "Chen, Liu, Chen and Zhang 2021. CC BY-NC-SA 4.0",
        "cylnlp/dialogsum/848cc8c05e0a04def79326539de827f1b28786a0/DialogSum_Data",
        {"dialogsum.dev.jsonl": "436721e0a3571eef"},
        dialogsum,
    ),
    chats=Source(
        "Wu et al. 2024, from Open-Orca and from sets of maths and code. The data's licence is not stated",
        "wuhy68/Parameter-Efficient-MoE/be5dd14fd4063ce48fd19cabc725dbd841b89c53/data",
        {"example.json": "aaf4e3bcb4b1baf3"},
        saved_as("chats.json"),
    ),
)


def download(url: str, sha: str) -> str:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            content = response.read()
    except Exception as error:
        sys.exit(f"error: can't download {url}: {error}. --base_url names a mirror")
    if not hashlib.sha256(content).hexdigest().startswith(sha):
        sys.exit(f"error: {url} is damaged or is another file: its SHA-256 should begin with {sha}")
    return (gzip.decompress(content) if url.endswith(".gz") else content).decode().replace("\r\n", "\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=SETS)
    parser.add_argument("--base_url", default="https://raw.githubusercontent.com", help="or a mirror with its layout")
    args = parser.parse_args(argv)
    for name in args.names:
        source = SETS[name]
        texts = [
            download(f"{args.base_url.rstrip('/')}/{source.folder}/{file}", sha) for file, sha in source.files.items()
        ]
        files = source.prepare(name, *texts)
        for path, text in files.items():
            partial = Path("data", path).with_name(".partial")
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(text, encoding="utf-8")
            partial.replace(Path("data", path))
        print(f"{name}: {source.credit}\n  wrote " + ", ".join(f"data/{path}" for path in files), file=sys.stderr)


if __name__ == "__main__":
    main()
