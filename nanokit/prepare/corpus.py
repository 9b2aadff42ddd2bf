"""From files to RMT's texts and questions."""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import common
from common import Args, UserError, say, warn
from nanokit import released
from nanokit.models import pretrained_tokenizer
from nanokit.origin import checkpoint_notes, origin, trains
from nanokit.paths import digest, files_of
from nanokit.prepare.windows import (
    FACT,
    KEY_ALPHABETS,
    LOOKS,
    QUESTION,
    THINGS,
    Asked,
    Book,
    Corpus,
    Data,
    PassKeys,
    Questions,
    Record,
)
from nanokit.read.cache import cached_tokens, remembered
from nanokit.read.records import holds_rows, is_documents, read_rows, start_of
from nanokit.read.splits import find_splits, first_of, held_out, list_splits, parted, warn_of_overlap
from nanokit.read.tables import Row, as_list, naming_columns
from nanokit.read.text import read_blocks, read_lines
from nanokit.read.tokens import SpecialText, encode
from nanokit.score.answers import token_f1
from nanokit.score.answers import words as answer_words

# Columns beside input_ids, with the value by which each masks a token.
MASKS = dict(attention_mask=0, labels=-100, loss_mask=0, completion_mask=0, assistant_masks=0)


def build_tokenizer(args: Args) -> Any:
    if args.tokenizer or args.model:
        return pretrained_tokenizer(args.tokenizer or args.model, args, split_special_tokens=True)
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = dict.fromkeys(["<unk>", *"".join(KEY_ALPHABETS), ".", *(FACT + QUESTION).split(), *THINGS, *LOOKS])
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>")


def cut_text(parts: Iterable[str], size: int = 2**15) -> Iterator[str]:
    """The joined parts, in pieces for the tokenizer. A piece ends before a space, where tokens end too."""
    text = ""
    for part in parts:
        text = text + part
        at = 0
        while len(text) - at > size:
            word_end = re.search(r"\S \S", text[at + size // 2 : at + size])
            cut = at + size // 2 + word_end.start() + 1 if word_end else at + size
            yield text[at:cut]
            at = cut
        text = text[at:]
    yield text


def start_tokens(tokenizer: Any, args: Args) -> list[int]:
    """The start token, if the tokenizer would put it before a text. A model that has one does badly without."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] and not released.reads_as_before(args) else []


def read_pieces(source: Any, tokenizer: Any, field: str, start: list[int] | None = None) -> Iterator[str | list[int]]:
    """Text, and what is tokens already. Each document opens with `start`. None is for --data_version 1."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if is_documents(source):
        for path in source:
            yield start or []
            yield from cut_text(read_blocks(path))
            yield end
    elif not holds_rows(source):
        yield start or []
        yield from cut_text(line + "\n" for line in read_lines(source))
    else:
        is_line = False  # WikiText's records are lines, not documents
        for row in naming_columns(source, read_rows(source, [field], only=[field, "input_ids", *MASKS])):
            if "input_ids" in row:
                ids = ready_tokens(row, len(tokenizer))
                yield ids if start is None else _unpadded(ids, row, tokenizer.pad_token_id)
                continue
            text = row.text(field)
            yield [] if is_line else start or []
            yield from cut_text([text])
            is_line = text.find("\n") == len(text) - 1
            yield [] if is_line else end


def ready_tokens(row: Row, vocabulary: int) -> list[int]:
    ids = row["input_ids"]
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < vocabulary for token in ids):
        raise UserError(f"{row.where}: input_ids should be a list of this tokenizer's {vocabulary} ids")
    return ids


def _unpadded(ids: list[int], row: Row, pad: int | None) -> list[int]:
    """Less what the record's own columns mark as padding. Every other token is scored, so other masks are refused."""
    tokens = np.array(ids, int)
    real = np.ones(len(ids), bool)
    for name in [name for name in MASKS if isinstance(dict(row).get(name), list)]:
        if len(row[name]) != len(ids):
            raise UserError(f"{row.where}: {name} and input_ids differ in length")
        masked = real & (np.array(row[name]) == MASKS[name])
        if name != "attention_mask" and (tokens[masked] != pad).any():
            raise UserError(f"{row.where}: {name} masks real tokens, and all are scored here: remove that column")
        real &= ~masked
    return tokens[real].tolist()


def encode_pieces(pieces: Iterator[str | list[int]], tokenizer: Any) -> Iterator[list[int]]:
    """Many at a time, so that the tokenizer can use all cores."""
    special = SpecialText(tokenizer)
    while chunk := list(itertools.islice(pieces, 64)):
        texts = [piece for piece in chunk if isinstance(piece, str)]
        special.count(*texts)
        encoded = iter(encode(tokenizer, texts, add_special_tokens=False))
        yield from (next(encoded) if isinstance(piece, str) else piece for piece in chunk)
    special.report("the text")


def corpus_tokens(source: Any, tokenizer: Any, args: Args) -> np.ndarray:
    start = None if released.reads_as_before(args) else start_tokens(tokenizer, args)
    pieces = encode_pieces(read_pieces(source, tokenizer, args.text_field, start), tokenizer)
    content = (np.array(ids, np.int32).tobytes() for ids in pieces)
    return cached_tokens([source], tokenizer, [args.text_field, start], content, args)


CONTEXTS = ("input", "context")
ANSWERS = ("target", "answer", "answers")
QUESTION_FIELDS = [*CONTEXTS, "question", *ANSWERS]


def asks_questions(source: Any, args: Args) -> bool:
    """By the first record. One that has a text to model is read as that."""
    if not holds_rows(source):
        return False
    fields = [args.text_field.strip().lower(), "input_ids"]
    row = next(read_rows(source, [*fields, *QUESTION_FIELDS], only=[*fields, *QUESTION_FIELDS]), None)
    return row is not None and "question" in row and not any(field in row for field in fields)


def encode_text(text: str, tokenizer: Any) -> np.ndarray:
    """A part of a question's record. After a space, so that its first word has the tokens that it has in a sentence."""
    pieces = cut_text([" " + text.strip()] if text.strip() else [])
    rows = (encode(tokenizer, [piece], add_special_tokens=False)[0] for piece in pieces)
    return np.concatenate([np.array(ids, np.int32) for ids in rows])


def _golds(row: Row) -> list[str]:
    """One answer, a list of them, or SQuAD's {"text": [...]}. The first is trained on."""
    found = row[next((name for name in ANSWERS if name in row), ANSWERS[0])]
    found = found.get("text") if isinstance(found, dict) else found
    answers = [Row(one if isinstance(one, dict) else dict(text=one), row.where) for one in as_list(found)]
    return [answer.text("text").strip() for answer in answers] or [""]


def _golds_and_files(source: Any) -> list[tuple[list[str], str]]:
    files = files_of(source)
    if len(files) < 2 or all(re.search(r"(shard|part|chunk)[\W_]*\d|\d-of-\d", file.name) for file in files):
        return [(_golds(row), "") for row in read_rows(source, QUESTION_FIELDS, only=QUESTION_FIELDS)]
    folder = os.path.commonpath(files)
    found = []
    for file in filter(start_of, files):
        name = re.sub(r"(\.[a-z]\w*)+$", "", os.path.relpath(file, folder)).replace("/", "_")
        found += [(golds, name) for golds, _ in _golds_and_files(file)]
    return found


def encode_records(source: Any, tokenizer: Any) -> Iterator[bytes]:
    """Each record as three lengths, then its context, question and answer."""
    special = SpecialText(tokenizer)
    for row in naming_columns(source, read_rows(source, QUESTION_FIELDS, only=QUESTION_FIELDS)):
        texts = row.text(*CONTEXTS), row.text("question"), _golds(row)[0]
        special.count(*texts)
        context, question, answer = (encode_text(text, tokenizer) for text in texts)
        if not len(question) or not len(answer):
            raise UserError(f"{row.where}: the question or its answer is blank")
        lengths = [len(context), len(question), len(answer) + 1]
        yield np.concatenate([lengths, context, question, answer, [tokenizer.eos_token_id]]).astype(np.int32).tobytes()
    special.report(source)


def read_records(source: Any, tokenizer: Any, args: Args) -> list[Record]:
    tokens = np.asarray(cached_tokens([source], tokenizer, "questions", encode_records(source, tokenizer), args))
    records: list[Record] = []
    at = 0
    for golds, file in remembered([source], "answers", lambda: _golds_and_files(source), args):
        bounds = at + 3 + np.cumsum([0, *tokens[at : at + 3]])
        record = Asked(*(tokens[low:high] for low, high in itertools.pairwise(bounds)))
        record.golds = golds
        record.file = file
        records.append(record)
        at = bounds[-1]
    return records


def load_books(args: Args, tokenizer: Any, ends_sentence: np.ndarray) -> dict[str, Book]:
    """Evaluation has the last fifth of the book, or all of one that isn't the book noted in the checkpoint."""
    sources = list_splits(args.filler)
    texts = {split: corpus_tokens(source, tokenizer, args) for split, source in sources.items()}
    first, *others = texts.values()
    fingerprint = digest(first)
    notes = checkpoint_notes(args)
    if trains(args):
        notes["filler"] = fingerprint
    if others:  # a folder with splits of its own
        parts = dict(train=first, val=others[0], test=others[-1])
    elif notes.get("filler", fingerprint) != fingerprint:
        parts = dict(val=first, test=first)
    else:
        cut = len(first) * 4 // 5
        parts = dict(train=first[:cut], val=first[cut:], test=first[cut:])
    if min(map(len, parts.values())) < 2:
        raise UserError(f"--filler {args.filler} has too little text")
    say("filler: " + ", ".join(f"{len(tokens):,} tokens for {split}" for split, tokens in parts.items()))
    return {split: Book(tokens, ends_sentence) for split, tokens in parts.items()}


def load_questions(sources: dict[str, Any], tokenizer: Any, args: Args, size: int = 0) -> dict[str, Data]:
    size = size or released.stock_segment_length(args)
    if args.stream or args.sum_loss or args.sliding_window and not args.filler:
        raise UserError("questions take neither --stream nor --sum_loss, and --sliding_window only with --filler")
    if tokenizer.eos_token_id is None:
        raise UserError("the tokenizer has no end token, so answers couldn't end: name another with --tokenizer")
    records = {split: read_records(source, tokenizer, args) for split, source in sources.items()}
    inputs = {split: [record.key for record in records[split]] for split in records}
    for split in [split for split in records if split != "train"]:
        warn_of_overlap(split, inputs[split], inputs.get("train", []))
    if "val" not in records and "train" in records:
        records["train"], records["val"] = parted(records["train"], held_out(inputs["train"], args))
    words = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    ends_sentence = np.array([bool(re.search(r"[.!?。]\W*$", word)) for word in words])
    books = load_books(args, tokenizer, ends_sentence) if args.filler else {}
    by_file = not released.reads_as_before(args)  # --eval_examples limits each file
    data: dict[str, Data] = {}
    for split, kept in records.items():
        if split != "train":
            files = itertools.groupby(kept, lambda record: getattr(record, "file", "") if by_file else "")
            kept = [one for _, group in files for one in first_of(split, list(group), args.eval_examples)]
        lengths = [sum(map(len, record)) for record in kept]
        if args.sliding_window and max(lengths) > min(args.curriculum) * size:
            raise UserError(f"a {split} record has {max(lengths):,} tokens, more than a window of --sliding_window")
        say(f"{split}: kept {len(kept):,} questions of {min(lengths):,} to {max(lengths):,} tokens, truncated 0")
        data[split] = Questions(kept, books.get(split), ends_sentence, args, size, start_tokens(tokenizer, args))
    return data


def load_corpus(sources: dict[str, Any], tokenizer: Any, args: Args, size: int = 0) -> dict[str, Data]:
    size = size or released.stock_segment_length(args)
    tokens = {split: corpus_tokens(source, tokenizer, args) for split, source in sources.items()}
    if "val" not in tokens and "train" in tokens:  # one piece, since scattered windows would overlap training's
        cut = len(tokens["train"]) - min(len(tokens["train"]) // 20, 100_000)
        tokens |= dict(train=tokens["train"][:cut], val=tokens["train"][cut:])
    for split, text in tokens.items():
        needed = max(args.curriculum) * size + 1 if split == "train" and not args.eval_only else 2
        if len(text) < needed:
            own = np.count_nonzero(text != tokenizer.bos_token_id)
            raise UserError(f"the {split} text of {args.data} has {own} tokens and needs {needed}: add more")
        if split != "train" and args.eval_tokens:
            tokens[split] = text[: args.eval_tokens + 1]
        dropped = len(text) - len(tokens[split])
        reason = " past --eval_tokens" if dropped else ""
        say(f"{split}: kept {len(tokens[split]):,} tokens, dropped {dropped:,}{reason}")
    return {split: Corpus(text, args, size) for split, text in tokens.items()}


def load_splits(args: Args, tokenizer: Any, size: int) -> dict[str, Data]:
    """`size` is the number of tokens in a segment."""
    sources = find_splits(args) if args.data else {}
    kinds = set()
    for source in sources.values():
        asks = functools.partial(asks_questions, source, args)
        kinds.add(remembered([source], ["asks", args.text_field], asks, args))
    if len(kinds) > 1:
        raise UserError("some splits of --data and --val_data are questions and some are text: make them alike")
    if kinds == {True}:
        return load_questions(sources, tokenizer, args, size)
    if args.filler and "filler" not in origin(args).inherited:
        raise UserError("--filler needs --data with records of input, question and target")
    if sources:
        if vars(args).get("hurry") and "hurry" in origin(args).given - origin(args).inherited:
            warn("--hurry does nothing on a corpus: it goes by the share of questions that are answered right")
        return load_corpus(sources, tokenizer, args, size)
    if args.stream:
        raise UserError("--stream needs --data: without it this is the pass-key demo")
    train = PassKeys(tokenizer, 2**17, [args.seed, 0], args, size)
    val = PassKeys(tokenizer, args.eval_keys, [1, 1], args, size)
    needed = max(val.facts.shape[1], val.endings.shape[1])
    if size < needed:
        raise UserError(f"the pass-key task needs segments of {needed} tokens: raise --input_size")
    return dict(train=train, val=val)


def fingerprint(data: dict[str, Data]) -> str:
    """Of the training and validation examples. The demo's depend on the flags alone."""
    arrays: list[np.ndarray] = []
    for split in (data["train"], data["val"]):
        if isinstance(split, Corpus):
            arrays.append(split.tokens)
        elif not isinstance(split, PassKeys):
            arrays += itertools.chain(*split.records, [split.book.tokens] if split.book else [])
    return digest(*arrays)


def read_prompts(args: Args, tokenizer: Any) -> tuple[list[int], list[list[int]]]:
    """--generate's file, and the prompts that go on from it: each --question or, with none, the file's last token."""
    text = "\n".join(read_lines(args.generate))
    if not text.strip():
        raise UserError(f"--generate {args.generate} is empty: write a text in it")
    tokens = start_tokens(tokenizer, args)
    if not args.question:
        tokens += [token for piece in encode_pieces(cut_text([text]), tokenizer) for token in piece]
        return tokens[:-1], [tokens[-1:]]
    questions = [encode_text(question, tokenizer).tolist() for question in as_list(args.question)]
    if not all(questions):
        raise UserError("a --question is blank")
    return tokens + encode_text(text, tokenizer).tolist(), questions


def write_predictions(path: Path, data: Questions, answers: dict[int, list[int]], tokenizer: Any) -> None:
    lines = []
    for i, record in enumerate(data.records):
        parts = dict(question=record.question, prediction=answers[i], gold=record.answer[:-1])
        line = {name: tokenizer.decode(tokens).strip() for name, tokens in parts.items()}
        line["golds"] = getattr(record, "golds", [line["gold"]])
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    common.write(path, "".join(lines))


def answer_scores(data: Questions, answers: dict[int, list[int]], tokenizer: Any) -> dict[str, float]:
    """SQuAD's two scores, against the best of each question's right answers."""
    f1 = []
    exact = []
    for i, record in enumerate(data.records):
        answer = tokenizer.decode(answers[i])
        golds = getattr(record, "golds", [tokenizer.decode(record.answer[:-1])])
        f1.append(max(token_f1(answer, gold) for gold in golds))
        exact.append(answer_words(answer) in map(answer_words, golds))
    return percentages(data, "f1", f1) | percentages(data, "exact_match", exact)


def percentages(data: Questions, metric: str, values: Sequence[float]) -> dict[str, float]:
    """The mean of a value for each question: of each file, where there are several, and then of all."""
    files = np.array([getattr(record, "file", "") for record in vars(data).get("records", [])])
    means = {f"{file}_{metric}": np.array(values)[files == file].mean() for file in dict.fromkeys(files) if file}
    return {name: 100 * float(mean) for name, mean in (means | {metric: np.mean(values)}).items()}


def describe_length(data: Data, n: int, args: Args) -> str:
    if args.stream or type(data) is Questions and not args.filler:
        return "read whole"
    length = f"{n:>6,} segments, {n * data.size:>9,} tokens"
    if type(data) is Questions and data.longest > n * data.size:
        length += f" or a longer record's own, up to {data.longest:,}"
    return length
