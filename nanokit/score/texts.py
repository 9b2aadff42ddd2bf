"""Scores of generated texts, through optional libraries."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path
from typing import Any

import common
from common import say, warn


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


def as_scored(outputs: list[str], references: list[str]) -> tuple[list[str], list[str]]:
    """Both in one form: on one line, as outputs are written, and as words if the references are subword pieces."""
    texts = [" ".join(text.splitlines()) for text in [*outputs, *references]]
    if any("@@ " in reference for reference in references):
        warn("the references have BPE's @@ marks, so both they and the outputs are joined into words for the scores")
        texts = [re.sub("@@( |$)", "", text) for text in texts]
    elif any(reference.startswith("\u2581") for reference in references):
        warn("the references are SentencePiece's pieces, so both they and the outputs are joined for the scores")
        texts = [text.replace(" ", "").replace("\u2581", " ").strip() for text in texts]
    return texts[: len(outputs)], texts[len(outputs) :]


def text_scores(outputs: list[str], references: list[str], out: Path) -> dict[str, float]:
    outputs, references = as_scored(outputs, references)
    counted = [
        (output, reference) for output, reference in zip(outputs, references, strict=True) if output or reference
    ]
    scores = dict(exact_match=100 * sum(output == reference for output, reference in counted) / max(len(counted), 1))
    if not has_sacrebleu():
        say("for BLEU and chrF, `pip install sacrebleu` and run again with --eval_only")
        return scores
    from sacrebleu import CHRF

    metrics = dict(bleu=bleu_for(references), chrf=CHRF())
    for name, metric in metrics.items():
        scores[name] = metric.corpus_score(outputs, [references]).score
    signatures = "\n".join(f"{name} {metric.get_signature()}" for name, metric in metrics.items())
    common.write(out / "signatures.txt", signatures + "\n")
    say(signatures)
    return scores
