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
import re
import sys
import tempfile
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


# ---- Sets that are made of others


def four_tasks(files: dict[str, str]) -> dict[str, str]:
    """Each split is a folder, with a file for each task."""
    return {re.sub(r"babi/(\w+)/(\w+)", r"four_tasks/\2/\1", path): text for path, text in files.items()}


WORDINGS = dict(
    maths=["{}"],
    translate=["Translate into English: {}", "What is this in English? {}", "{}\n\nPut that into English."],
    german=["Translate into German: {}", "What is this in German? {}", "{}\n\nPut that into German."],
    topics=["What is the topic of this headline? {}", "{}\n\nWhich section of the news is that from?"],
    stories=["{}"],
    ends=["Give the first and the last word as JSON: {}", "{}\n\nI need its first and last word in JSON."],
    other=["{}"],
)


def skills(files: dict[str, str]) -> dict[str, str]:
    """Six skills, each with 48 of its training requests unanswered, and requests of no skill."""

    def lines(path: str) -> list[str]:
        return files[path].splitlines()

    def captions(split: str) -> list[tuple[str, str]]:
        return list(zip(lines(f"multi30k/{split}.de"), lines(f"multi30k/{split}.en"), strict=True))

    def ends(sentence: str) -> str:
        words = re.findall(r"\w+", sentence)
        return json.dumps(dict(first=words[0], last=words[-1]))

    sentences = captions("train")[:6600]  # each skill has its own
    stories = [json.loads(line) for line in lines("babi/qa1/train.jsonl")]
    pairs = dict(
        maths=[(row["question"], row["answer"]) for row in map(json.loads, lines("gsm8k_train.jsonl"))],
        translate=sentences[0::3],
        german=[(english, german) for german, english in sentences[1::3]],
        topics=[(row["text"], row["label"]) for row in csv.DictReader(lines("ag_news/train.csv"))],
        stories=[(f"{row['input']} {row['question']}", row["target"]) for row in stories if len(row["input"]) < 140],
        ends=[(english, ends(english)) for _, english in sentences[2::3]],
        other=other_requests(files["chats.json"]),
    )
    made = {}
    rng = random.Random(0)
    for name, found in pairs.items():
        distinct = list(dict(found).items())[:2000]
        rng.shuffle(distinct)
        rows = [dict(prompt=rng.choice(WORDINGS[name]).format(text), completion=answer) for text, answer in distinct]
        parts = {f"{name}/test": rows[:60], f"{name}/valid": rows[60:84], f"{name}/train": rows[84:]}
        if name != "other":
            parts[f"{name}_requests"] = [dict(prompt=row["prompt"]) for row in rows[-48:]]
        for path, part in parts.items():
            made[f"skills/{path}.jsonl"] = "".join(json.dumps(row) + "\n" for row in part)
    return made


def other_requests(chats: str) -> list[tuple[str, str]]:
    """Short ones, less those that ask for sums or translations, with the first sentences of their answers."""
    turns = [record["conversation"][0] for record in json.loads(chats) if record["dataset"] != "math"]
    found = []
    for turn in turns:
        start = re.match(r".{0,299}[.!?:;](?=\s|$)", turn["output"], re.S)
        if start and len(turn["input"]) < 800 and not re.search("translat|how m(uch|any)", turn["input"], re.I):
            found.append((turn["input"], start[0]))
    return found


MADE = dict(
    four_tasks=(["qa1", "qa2", "qa4", "qa5"], four_tasks),
    skills=(["gsm8k", "multi30k", "ag_news", "qa1", "chats"], skills),
)

# ---- Fetching


def download(url: str, sha: str) -> str:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            content = response.read()
    except Exception as error:
        sys.exit(f"error: can't download {url}: {error}. --base_url names a mirror")
    if not hashlib.sha256(content).hexdigest().startswith(sha):
        sys.exit(f"error: {url} is damaged or is another file: its SHA-256 should begin with {sha}")
    return (gzip.decompress(content) if url.endswith(".gz") else content).decode().replace("\r\n", "\n")


def fetch(name: str, base_url: str) -> dict[str, str]:
    """A set's files, by their paths under data/."""
    if name in MADE:
        parts, prepare = MADE[name]
        return prepare({path: text for part in parts for path, text in fetch(part, base_url).items()})
    source = SETS[name]
    texts = [download(f"{base_url}/{source.folder}/{file}", sha) for file, sha in source.files.items()]
    print(f"{name}: {source.credit}", file=sys.stderr)
    return source.prepare(name, *texts)


def save(path: Path, content: bytes) -> str:
    """Whole or not at all, and never over another file. Returns what was done."""
    try:
        if path.exists():
            is_same = path.read_bytes() == content
            return f"{path} is there already" if is_same else f"{path} differs, and is left alone: move it to get ours"
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            partial = Path(folder, path.name)
            partial.write_bytes(content)
            partial.rename(path)
    except OSError as error:
        sys.exit(f"error: can't write {path} (check the free space and the permissions): {error.strerror}")
    return f"wrote {path}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*SETS, *MADE])
    parser.add_argument("--base_url", default="https://raw.githubusercontent.com", help="or a mirror with its layout")
    args = parser.parse_args(argv)
    for name in args.names:
        for path, text in fetch(name, args.base_url.rstrip("/")).items():
            print(f"  {save(Path('data', path), text.encode())}", file=sys.stderr)


if __name__ == "__main__":
    main()
