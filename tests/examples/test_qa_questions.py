"""Questions about long texts, and hiding their facts in a book."""

import json
import random
import tracemalloc
from collections import Counter

import numpy as np
import processes
import pytest
import tiny
import torch
import torch.nn.functional as F
from test_rmt_memory import KINDS

import rmt_lm
import rmt_qa
from rmt_lm import build_tokenizer

NAMES, PLACES = ["red", "dog"], ["sun", "map", "tree"]


def write_task(folder, count=24):
    rng = random.Random(0)
    for split in ("train", "valid", "test"):
        rows = []
        for _ in range(count):
            facts = [(rng.choice(NAMES), rng.choice(PLACES)) for _ in range(rng.randint(1, 9))]
            name, answer = facts[-1][0], " ".join([facts[-1][1]] * rng.randint(1, 3))
            rows.append(dict(input=" ".join(f"{a} {b}." for a, b in facts), question=f"{name}?", target=answer))
        tiny.write_jsonl(folder / "task" / f"{split}.jsonl", rows)
    sentences = [" ".join(["rain"] * rng.randint(1, 4)) + "!" for _ in range(400)]
    (folder / "book.txt").write_text(" " + " ".join(sentences) + " star star!" * 200)
    return ["--data", folder / "task"], ["--filler", folder / "book.txt"]


def load(lab, tmp_path, *flags):
    args = rmt_qa.parse_args(lab.command("rmt_qa", tmp_path / "run", "--dropout 0 --dtype fp32", *flags))
    tokenizer = build_tokenizer(args)
    torch.manual_seed(0)
    return tiny.shake(rmt_qa.build_model(args, tokenizer, {})), tokenizer, rmt_qa.load_data(args, tokenizer, {})[0]


def step(model, texts):
    loss = model(rmt_qa.collate(model, texts))[1]
    loss.backward()
    return loss.item()


@pytest.mark.parametrize("kind", KINDS)
def test_a_record_scores_the_same_alone_and_among_longer_ones(lab, tmp_path, kind):
    model, _, data = load(lab, tmp_path, *write_task(tmp_path, 8)[0], KINDS[kind], "--overlap 1 --k2 2")
    texts = data["val"].cover(1)
    together, gradients = step(model, texts), tiny.gradients(model)
    model.zero_grad()
    assert sum(step(model, [one]) for one in texts) == pytest.approx(together, rel=1e-4)
    torch.testing.assert_close(tiny.gradients(model), gradients, rtol=1e-2, atol=1e-2)
    assert len(set(rmt_qa.collate(model, texts).begins)) > 2

    # Only the answer and its end count, and what is predicted is what generation writes.
    expected, answers = 0, []
    for context, question, answer, *_ in data["val"].records:
        reader, prompt = rmt_qa.Reader(model), [2, *context.tolist(), *question.tolist()]
        logits = [reader.read(torch.tensor([part])) for part in [prompt, *answer[:-1, None].tolist()]]
        expected += F.cross_entropy(torch.stack(logits), torch.tensor(answer).long(), reduction="sum").item()
        answers.append(rmt_qa.generate(model, prompt, 2 * len(answer) + 4, stop=1))
        assert answer[-1] == 1
    scores, right = rmt_lm.read_split(model, texts, use_memory=True)
    predicted = rmt_qa.answer_all(model, texts, right, stop=1)
    assert together == pytest.approx(expected, rel=1e-4) == scores["loss"] * sum(text.scored for text in texts)
    assert predicted == answers


def test_the_stories_are_read_in_short_segments_until_the_filler_comes(lab, tmp_path):
    flags = [*sum(write_task(tmp_path), []), "--memory associative --overlap 3 --num_mem_tokens 2 --steps 100"]
    model, _, data = load(lab, tmp_path, *flags, "--story_warmup 0.5 --input_size 17")
    batches = [rmt_qa.fetch(model, data["train"], step)[0] for step in range(1, 101)]
    lengths = [batch.segment_length for batch in batches]
    assert set(lengths[:11]) == set(lengths[50:]) == {12} and set(lengths[11:50]) == {2, 3, 4, 6}

    short = load(lab, tmp_path, *flags, "--input_size 9")[0]  # its segments are a third as long
    texts = data["train"].sample(0, 0, 6)
    assert model(rmt_qa.collate(model, texts, shrink=3))[1].item() == pytest.approx(step(short, texts))
    assert step(model, texts) != pytest.approx(step(short, texts))


def test_a_text_that_gets_no_noise_writes_as_usual_and_for_nothing():
    torch.manual_seed(0)
    association = tiny.shake(rmt_qa.Association(8, rmt_qa.Args(key_width=2, exact_writes=True)))
    state, m = torch.rand(2, 12, 9), torch.randn(2, 3, 8)
    noise = torch.tensor([0.0, 5.0]).view(2, 1, 1)
    pushed, plain = association.write(state, m, noise), association.write(state, m)
    assert torch.equal(pushed[0], plain[0]) and not torch.allclose(pushed[1], plain[1])
    torch.testing.assert_close(association.cost_of_writing(m, noise), association.cost_of_writing(m[1:], 5.0))


def test_facts_keep_their_order_between_the_sentences_of_an_unseen_part(lab, tmp_path):
    task, filler = write_task(tmp_path)
    _, tokenizer, data = load(lab, tmp_path, *task, *filler)
    texts = data["test"].cover(200)  # more than the book's last fifth, which then repeats
    rows, firsts = [json.loads(line) for line in open(tmp_path / "task/test.jsonl")], []
    assert {text.length for text in texts} == {200 * 8}
    for i, tokens in enumerate(text.tokens(0, text.length + 1) for text in texts):
        text, ending = tokenizer.decode(tokens), f" {rows[i]['question']} {rows[i]['target']}</s>"
        assert text.endswith(ending) and "rain" not in text
        story = text.removesuffix(ending).replace(" star star!", "")
        assert story.replace(" star", "").replace("!", "").replace("\n", "") == "<s> " + rows[i]["input"]
        firsts.append(text.index(".") / len(text))
    assert min(firsts) < 0.1 and max(firsts) > 0.5
    texts = data["train"].sample(9, 0, 8)
    assert "rain" in tokenizer.decode(texts[0].tokens(0, 72)) + tokenizer.decode(texts[1].tokens(0, 72))
    assert all(64 < text.length <= 72 for text in texts)


@pytest.mark.parametrize(
    "sentences",
    [
        [" Dr. Smith paid 3.5 dollars.", " Ann paid 4.", " 20 men left."],
        [" J. R. Smith lives in St. Ives, i.e. at a.org now!", "\nDoes Bob?", " Yes."],
    ],
)
def test_filler_comes_only_between_a_storys_sentences(lab, tmp_path, sentences):
    _, tokenizer, data = load(lab, tmp_path, *sum(write_task(tmp_path), []))
    story = np.array(tokenizer.encode("".join(sentences), add_special_tokens=False))
    pieces = data["train"].book.hide(story, 500, np.random.default_rng(0))
    assert [tokenizer.decode(piece) for piece in pieces if np.shares_memory(piece, story)] == sentences


@pytest.mark.parametrize("before, expected", [("red.\n", True), ("他来了。", True), ("red.", False)])
def test_a_sentence_may_end_with_no_space_after_it(lab, tmp_path, before, expected):
    tokenizer = load(lab, tmp_path, *write_task(tmp_path)[0])[1]
    tokens, (after,) = (tokenizer.encode(text, add_special_tokens=False) for text in (before, "x"))
    assert rmt_qa.ends_sentence(tokenizer, tuple(tokens), after) == expected


@pytest.mark.parametrize("names", [("qa.easy.jsonl", "qa.hard.jsonl"), ("qa/1_a.jsonl", "qa_1/a.jsonl")])
def test_files_with_like_names_are_all_kept(lab, tmp_path, names):
    for split in ("train", "valid"):
        for name, count in zip(names, (7, 3), strict=True):
            rows = [dict(input=f"{split} {count} {i}.", question="red?", target="sun") for i in range(count)]
            tiny.write_jsonl(tmp_path / "task" / split / name, rows)
    data = load(lab, tmp_path, "--data", tmp_path / "task")[2]
    for split in data.values():
        assert Counter(record.file for record in split.records) == {names[0]: 7, names[1]: 3}


@pytest.mark.parametrize("flag", ["--decoys 0.1", "--val_segments 9"])
def test_a_flag_of_the_filler_is_refused_without_one(lab, tmp_path, flag):
    with pytest.raises(rmt_qa.UserError, match="name a book with --filler"):
        load(lab, tmp_path, *write_task(tmp_path)[0], flag)


@pytest.mark.parametrize("val_segments, best_step", [(9, 19), (0, 17)])
def test_the_best_weights_are_those_whose_memory_lasts(lab, tmp_path, monkeypatch, val_segments, best_step):
    """Step 17 has the lowest loss on short texts. On long ones, steps 19 and 20 tie, and 19 has the lower loss."""
    short_losses = iter([3.0] * 16 + [1.0, 2.0, 2.0, 2.0])
    long_scores = iter([(60.0, 1.1), (61.0, 5.0), (61.0, 6.0)])

    def evaluate(model, data, n):
        if n != 9:
            return dict(loss=next(short_losses))
        return dict(zip(["accuracy", "ppl"], next(long_scores), strict=True))

    monkeypatch.setattr(rmt_qa, "evaluate", evaluate)
    monkeypatch.setattr(rmt_qa, "final_results", lambda *_: dict(val_loss=1.0))
    task, filler = write_task(tmp_path)
    out = lab.run(
        "rmt_qa", tmp_path / "run", *task, *filler, f"--steps 20 --eval_every 1 --val_segments {val_segments}"
    )
    assert torch.load(out / "best.pt")["step"] == best_step


def test_the_logged_score_on_long_texts_is_the_final_evaluations(lab, tmp_path):
    task, filler = write_task(tmp_path)
    out = lab.run(
        "rmt_qa", tmp_path / "run", *task, *filler, "--steps 2 --eval_every 1 --val_segments 9 --eval_lengths 9"
    )
    assert tiny.column(out, "val_loss_at_9") == [pytest.approx(tiny.results(out)["val_loss_at_9"])]


def test_a_long_text_is_never_held_in_memory(lab, tmp_path):
    task, filler = write_task(tmp_path)
    (tmp_path / "book.txt").write_text(" rain star!" * 100_000)
    data = load(lab, tmp_path, *task, *filler)[2]["val"]
    tracemalloc.start()
    texts = data.cover(125_000)
    texts[0].tokens(500_000, 500_100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert texts[0].length == 10**6 and peak < 10**6


def test_the_tiny_model_learns_and_answers_a_question_about_a_file(lab, tmp_path, capsys):
    (task, filler), out = write_task(tmp_path, 40), tmp_path / "run"
    asked = dict(train="red?", valid="red? red?", test="red? red? red?")
    for file in (tmp_path / "task").iterdir():  # one fact, under the fields' other names
        tiny.write_jsonl(
            file, [dict(context=f"red {word}.", question=asked[file.stem], answer=word) for word in PLACES] * 8
        )
    flags = "--model_cfg tiny --memory associative --input_size 16 --num_mem_tokens 4 --overlap 3"
    flags += " --curriculum 2 3 --batch_size 8"
    flags += " --steps 150 --warmup 5 --story_warmup 0.2 --device cpu --eval_lengths 4 --eval_examples 21"
    flags += " --val_segments 6"
    tiny.main("rmt_qa", flags, "--tokenizer", lab.model("gpt2"), *task, *filler, "--out", out)
    results, lines = tiny.results(out), [json.loads(line) for line in open(out / "test_predictions.jsonl")]
    assert results["test_accuracy"] > 85 > results["test_accuracy_no_memory"] and "test_accuracy_at_4" in results
    assert results["test_accuracy"] == pytest.approx(100 * np.mean([x["prediction"] == x["gold"] for x in lines]))
    assert len(lines) == 21

    (tmp_path / "story.txt").write_text("rain! red map. rain rain! rain rain rain! rain rain!\n")
    tiny.main("rmt_qa", "--device cpu --out", out, "--generate", tmp_path / "story.txt", "--question", "red?")
    assert capsys.readouterr().out == "map\n"
    (tmp_path / "other.txt").write_text(" milk!" * 50)
    tiny.main("rmt_qa", "--device cpu --eval_only --out", out, "--filler", tmp_path / "other.txt")
    assert "filler: 102 tokens for val" in capsys.readouterr().err


def test_questions_keep_the_loops_promises(lab, tmp_path):
    flags = [*sum(write_task(tmp_path, 5), []), KINDS["associative"], "--optimizer muon --story_warmup 0.4"]
    one = lab.run("rmt_qa", tmp_path / "one", *flags, "--grad_accum 2 --save_every 1 --keep 6")
    resumed = lab.run("rmt_qa", tmp_path / "resumed", *flags, "--resume", one / "step_00000001.pt")
    tiny.assert_same_weights(one, resumed)
    processes.run("rmt_qa", lab.command("rmt_qa", tmp_path / "two", *flags), tmp_path / "log", ranks=2)
    assert tiny.results(tmp_path / "two") == pytest.approx(tiny.results(one), rel=1e-2)
    (tmp_path / "book.txt").write_text(" milk!" * 50)
    with pytest.raises(SystemExit, match="is not what"):
        lab.run("rmt_qa", one, *flags)


@pytest.mark.parametrize(
    "row, message",
    [
        (dict(input="red", question="dog", target=" "), "task.jsonl:1: the question or its answer is blank"),
        (dict(input="red", question="dog"), "task.jsonl:1: no field 'target'"),
        (dict(input="where?", context="red", answers=["dog"]), "has both 'input' and 'context'"),
        (dict(input="a", context="red", question="where?", answer="dog"), "has both 'input' and 'context'"),
        (dict(text="red"), "--filler needs --data with records"),
    ],
)
def test_a_bad_record_is_named(row, message, lab, tmp_path):
    data = tiny.write_jsonl(tmp_path / "task.jsonl", [row])
    with pytest.raises(SystemExit, match=message):
        lab.run("rmt_qa", tmp_path / "run", "--data", data, *write_task(tmp_path)[1])


def test_the_padding_before_a_short_text_pays_no_cost_of_writing(lab, tmp_path):
    model, _, data = load(lab, tmp_path, *write_task(tmp_path, 8)[0], KINDS["associative"])
    for association in model.associations:
        association.value.weight.data.zero_()  # so the noise changes nothing but the cost
    texts = data["val"].cover(1)
    together, *alone = (
        model(rmt_qa.collate(model, some), noise=3.0)[3].item() for some in [texts, *([text] for text in texts)]
    )
    assert together == pytest.approx(sum(alone), rel=1e-4) and together > 0
