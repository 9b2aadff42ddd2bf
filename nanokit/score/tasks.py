"""The prompt script's metrics and reports."""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from common import Args, UserError, say
from nanokit.prepare.labels import Example, Extra, class_targets, find_tasks, plain
from nanokit.prepare.tasks import Task
from nanokit.score.answers import exact_words, token_f1, words

DETERMINERS = "a an the few her his each every many much my our some that their these this those which whose your"


class Answers(NamedTuple):
    labels: list[str]  # or free text
    probabilities: list[dict[str, float]]  # empty if no classes were ranked
    loss: float  # of writing the targets, summed


def correlation(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x * 1.0) and np.ptp(y * 1.0) else 0.0


def ranks(x: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(x), x, "left") + np.searchsorted(np.sort(x), x, "right")  # ties share their mean


def f1(said: np.ndarray, true: np.ndarray) -> float:
    return 2 * (said & true).sum() / max(said.sum() + true.sum(), 1)


def as_numbers(texts: np.ndarray) -> np.ndarray:
    return np.array([float(text) if re.fullmatch(r"[0-5](\.\d*)?", text) else -1 for text in texts])


def positive_class(spec: Task) -> str:
    return spec.positive or spec.labels[-1]


def measure(metric: str, spec: Task, answers: list[str], examples: list[Example]) -> float:
    """From 0 to 1."""
    ours = np.array(answers, object)
    golds = np.array([example.golds[0] for example in examples], object)
    right = ours == golds
    pairs = zip(answers, examples, strict=True)
    split = words if spec.hub else exact_words
    match metric:
        case "accuracy":
            return right.mean()
        case "f1" | "matthews":
            true = golds == positive_class(spec)
            said = right == true  # an answer that is no label counts as the wrong one
            return f1(said, true) if metric == "f1" else correlation(said, true)
        case "macro_f1":
            seen = [label for label in spec.classes if label in ours or label in golds]
            return np.mean([f1(ours == label, golds == label) for label in seen]).item()
        case "question_exact_match":
            questions = [example.group for example in examples]
            return 1 - len(set(itertools.compress(questions, ~right))) / len(set(questions))
        case "pearson":
            return correlation(as_numbers(ours), as_numbers(golds))
        case "spearman":
            return correlation(ranks(as_numbers(ours)), ranks(as_numbers(golds)))
        case "token_f1":
            best = [max(token_f1(answer, gold, split) for gold in example.golds) for answer, example in pairs]
            return sum(best) / len(best)
        case "exact_match":
            return sum(split(answer) in map(split, example.golds) for answer, example in pairs) / len(answers)
    raise UserError(f"there is no metric named {metric}")


SHORT_NAMES = dict(macro_f1="f1", token_f1="f1", question_exact_match="exact_match")  # as the results have them


def score(spec: Task, answers: list[str], examples: list[Example]) -> dict[str, float]:
    """The task's metrics, from 0 to 100."""
    return {SHORT_NAMES.get(name, name): 100 * float(measure(name, spec, answers, examples)) for name in spec.metrics}


def report_classes(title: str, spec: Task, answers: list[str], examples: list[Example]) -> None:
    """Precision and recall for each class, and the commonest confusions."""
    golds = [example.golds[0] for example in examples]
    pairs = Counter(zip(golds, answers, strict=True))
    width = max(map(len, [title, *spec.labels]))
    say(f"{title:<{width}}  precision  recall     F1   rows")
    for label in dict.fromkeys(spec.labels):
        right = pairs[label, label]
        said = answers.count(label)
        true = golds.count(label)
        precision = right / max(said, 1)
        recall = right / max(true, 1)
        both = 2 * right / max(said + true, 1)
        say(f"{label:<{width}}{100 * precision:>11.1f}{100 * recall:>8.1f}{100 * both:>7.1f}{true:>7,}")
    confusions = [f"{gold} taken for {said} {n:,} times" for (gold, said), n in pairs.most_common() if gold != said]
    say("commonest confusions: " + ("; ".join(confusions[:5]) or "none"))


def interpret(name: str, spec: Task, output: str, example: Example, args: Args) -> str:
    """What T5 wrote, as a label's word if it is one. On WSC: whether it names the candidate."""
    if spec.names_referent and example.group:
        said = set(words(output, DETERMINERS))
        asked = set(words(example.group, DETERMINERS))
        return str(bool(said) and (said <= asked or asked <= said)).lower()
    return written_labels(tuple(class_targets(spec, args)), tuple(spec.labels)).get(plain(output), output.strip())


@functools.cache
def written_labels(targets: tuple[str, ...], labels: tuple[str, ...]) -> dict[str, str]:
    return dict(zip(map(plain, targets), labels, strict=True))


def key(split: str, name: str, metric: str, args: Args) -> str:
    metric = SHORT_NAMES.get(metric, metric)
    return f"{split}_{name}_{metric}" if len(args.datasets or []) > 1 else f"{split}_{metric}"


def split_metrics(
    split: str, tasks: dict[str, list[Example]], answers: dict[str, Answers], args: Args, extra: Extra
) -> dict[str, float]:
    scored = sum(len(example.target_ids) for examples in tasks.values() for example in examples)
    metrics = {f"{split}_loss": sum(answered.loss for answered in answers.values()) / max(scored, 1)}
    for name, examples in tasks.items():
        scores = score(find_tasks(args, extra)[name], answers[name].labels, examples)
        metrics |= {key(split, name, metric, args): value for metric, value in scores.items()}
    return metrics


def prediction_lines(name: str, examples: list[Example], answers: Answers) -> Iterator[str]:
    for i, example in enumerate(examples):
        line: dict[str, Any] = dict(task=name, input=example.source, prediction=answers.labels[i], gold=example.golds)
        if answers.probabilities:
            line["probabilities"] = answers.probabilities[i]
        if example.id is not None:
            line["id"] = example.id
        yield json.dumps(line, ensure_ascii=False) + "\n"
