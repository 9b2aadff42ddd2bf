"""Scores of generated texts, through optional libraries."""

import importlib.util
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import common
from common import say, warn
from nanokit.read.tables import as_list

ROUGES = ["rouge1", "rouge2", "rougeL"]


def has_sacrebleu() -> bool:
    return importlib.util.find_spec("sacrebleu") is not None


def bleu_for(references: list[str]) -> Any:
    """With the tokeniser that the references' script needs: the usual one splits only at spaces and punctuation."""
    from sacrebleu import BLEU

    text = "".join(references)
    han = len(re.findall("[\u4e00-\u9fff]", text))
    others = len(re.findall("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]", text))  # kana, Thai and its like
    if 5 * (han + others) <= len(text):
        return BLEU()
    return BLEU(tokenize="char" if 10 * others > han else "zh")


def as_scored(outputs: list[str], references: Sequence[Any]) -> tuple[list[str], list[list[str]]]:
    """Both in one form: on one line, as outputs are written, and as words if the references are subword pieces.

    Each of the `references` is a text, or a list of several.
    """
    rows = [[output, *as_list(golds)] for output, golds in zip(outputs, references, strict=True)]
    rows = [[" ".join(text.splitlines()) for text in row] for row in rows]
    if any("@@ " in row[1] for row in rows):
        warn("the references have BPE's @@ marks, so both they and the outputs are joined into words for the scores")
        rows = [[re.sub("@@( |$)", "", text) for text in row] for row in rows]
    elif any(row[1].startswith("\u2581") for row in rows):
        warn("the references are SentencePiece's pieces, so both they and the outputs are joined for the scores")
        rows = [[text.replace(" ", "").replace("\u2581", " ").strip() for text in row] for row in rows]
    return [row[0] for row in rows], [row[1:] for row in rows]


def bleu(outputs: list[str], references: Sequence[Any]) -> float:
    outputs, golds = as_scored(outputs, references)
    return bleu_for([texts[0] for texts in golds]).corpus_score(outputs, [*itertools.zip_longest(*golds)]).score


def _rouge(pairs: list[tuple[str, list[str]]]) -> dict[str, float]:
    """F1 with stemming, against each line's best reference."""
    if not importlib.util.find_spec("rouge_score"):
        say("for ROUGE, `pip install rouge-score` and run again with --eval_only", once=True)
        return {}
    from rouge_score import rouge_scorer, tokenizers

    scorer = rouge_scorer.RougeScorer(ROUGES, tokenizer=tokenizers.DefaultTokenizer(use_stemmer=True))
    lines = [scorer.score_multi(golds, output) for output, golds in pairs]
    return {name: 100 * sum(line[name].fmeasure for line in lines) / max(len(lines), 1) for name in ROUGES}


def text_scores(outputs: list[str], references: Sequence[Any], out: Path) -> dict[str, float]:
    outputs, golds = as_scored(outputs, references)
    counted = [(output, texts) for output, texts in zip(outputs, golds, strict=True) if output or any(texts)]
    scores = dict(exact_match=100 * sum(output in texts for output, texts in counted) / max(len(counted), 1))
    scores |= _rouge(counted)
    if not has_sacrebleu():
        say("for BLEU and chrF, `pip install sacrebleu` and run again with --eval_only")
        return scores
    from sacrebleu import CHRF

    metrics = dict(bleu=bleu_for([texts[0] for texts in golds]), chrf=CHRF())
    for name, metric in metrics.items():
        scores[name] = metric.corpus_score(outputs, [*itertools.zip_longest(*golds)]).score
    signatures = "\n".join(f"{name} {metric.get_signature()}" for name, metric in metrics.items())
    common.write(out / "signatures.txt", signatures + "\n")
    say(signatures)
    return scores
