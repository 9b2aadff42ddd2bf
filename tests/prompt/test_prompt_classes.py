"""The start from a text, T5's own wording, and classes chosen by likelihood."""

import json
import re

import pandas
import pytest
import tiny
import torch
from peft import PeftModel
from sklearn import metrics
from test_prompt import build, collate, examples
from test_prompt_data import HUB, load
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import common
import prompt_t5_ddp as dpt

SCRIPT = "prompt_t5_ddp"
NEW = "--prompt_init text --wording t5 --classes ranked --dropout 0"
LABELS = [[7, 1], [7, 8, 1], [7, 8, 9, 10, 1], [9, 8, 1], [7, 9, 1]]  # they share their first tokens


def table(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_text(content)
    header, *rows = content.splitlines(keepends=True)
    (tmp_path / f"other-{name}").write_text(
        header + "".join(re.sub("[a-z]+(?=[,\t][^,]*$)", r"\g<0> no", row) for row in rows)
    )
    return ["--data", tmp_path / f"other-{name}", "--val_data", tmp_path / name]


def predictions(out):
    return [json.loads(line) for line in (out / "val_predictions.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "family, flags", [("t5", "-el 3"), ("flan", "-el 3 --dec_prompt_tokens 2"), ("longt5", "-el 3")]
)
def test_likelihoods_and_their_gradient_equal_the_stock_models_on_each_label(lab, family, flags):
    model, data = build(lab, flags, family), examples((9, 1), (4, 1))
    assert model.is_fast == (family != "longt5")
    stock, rows = AutoModelForSeq2SeqLM.from_pretrained(lab.model(family)), []
    for example in data:
        source = torch.cat([model.encoder_prompt(), stock.shared(torch.tensor(example.source_ids))])[None]
        for label in map(torch.tensor, LABELS):
            target = torch.cat([model.decoder_prompt, stock.shared(stock._shift_right(label[None])[0])])[None]
            logits = stock(inputs_embeds=source, decoder_inputs_embeds=target).logits[0, -len(label) :]
            rows.append(-torch.nn.functional.cross_entropy(logits, label, reduction="sum"))
    expected, classes = torch.stack(rows).view(2, 5), torch.tensor([2, 4])
    batch = collate(data, model.lm)._replace(tree=dpt.label_tree(LABELS, model), classes=classes)
    ours = model.label_likelihoods(batch.tree, model.encode(batch.source, batch.mask))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)
    loss = -(expected.log_softmax(1) + 0.3 * expected)[[0, 1], classes].sum()
    gradients = [torch.autograd.grad(x, list(model.factors)) for x in (model(batch), loss)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("rank", [0, 3, 50])
def test_the_prompt_starts_near_the_embeddings_of_its_text(lab, rank):
    model = build(lab, f"-el 7 -bn {rank}")
    model.start_from([20, 30, 40])
    nearest = torch.cdist(model.encoder_prompt(), model.lm.shared.weight).argmin(1)
    assert nearest.tolist() == [20, 30, 40, 20, 30, 40, 20]
    assert [tuple(factor.shape) for factor in model.factors] == ([(7, rank), (rank, 32)] if rank else [(7, 32)])


def test_the_untrained_prompt_is_kept_when_training_gains_nothing(lab, tmp_path, capsys):
    flags = table(tmp_path, "text,label\n" + "red,yes\ndog,no\n" * 5)
    out = lab.run(SCRIPT, tmp_path / "run", NEW, *flags, "--lr 0 --steps 1000 --prompt_text", "sun map")
    assert (tiny.checkpoint(out, "best.pt")["step"], tiny.checkpoint(out)["step"]) == (0, 6 * 40)
    assert "the prompt starts as 'sun map'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, source, target",
    [
        ("rte", "rte hypothesis: b premise: a", "entailment"),
        ("cb", "cb hypothesis: b premise: a", "contradiction"),
        ("boolq", "boolq passage: b question: a", "True"),
        ("qnli", "qnli question: a sentence: b", "not_entailment"),
        ("copa", "copa choice1: b choice2: c premise: a question: cause", "choice2"),
        ("wsc", "wsc: Ann left. Call *her*.", "Ann"),
        ("squad", "question: a context: b", "c"),
    ],
)
def test_t5s_own_wording(name, source, target, lab, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [HUB[name][0]] * 3)
    assert load(lab, NEW, "--datasets", name, "--data", data, "--val_data", data)["train"][0][:2] == (
        source,
        target,
    )


def test_a_long_passage_keeps_its_question(lab, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [dict(passage="red " * 300, question="sun", label=1)] * 3)
    args = dpt.parse_args(lab.command(SCRIPT, tmp_path / "run", "--datasets boolq --data", data))
    ids = dpt.load_data(args, tiny.make_tokenizer("$A </s>"), {})[0].training["boolq"].sources[0]
    assert len(ids) == 256 and AutoTokenizer.from_pretrained(lab.model("t5")).decode(ids).endswith("question: sun</s>")


def test_an_earlier_run_keeps_its_wording_and_writes_its_classes(tmp_path):
    earlier = str(tiny.ROOT / "tests/format1" / SCRIPT)
    for flags in (["--out"], ["--eval_only", "--out"], ["--out", str(tmp_path), "--init_from"]):
        args = dpt.parse_args([*flags, earlier])
        assert (args.wording, args.classes, args.enc_prompt_tokens) == ("plain", "written", 5)


def test_a_classifier_from_the_command_line_and_from_python(lab, tmp_path, capsys):
    rows = [("red", "yes"), ("dog", "no good"), ("sun", "no bad"), ("map", "yes")] * 3
    flags = table(tmp_path, "id,text,label\n" + "".join(f"r{i},{a},{b}\n" for i, (a, b) in enumerate(rows)))
    whole = lab.run(SCRIPT, tmp_path / "whole", NEW, *flags)
    for steps in (3, 6):
        out = lab.run(SCRIPT, tmp_path / "run", NEW, *flags, f"--steps {steps}")
    tiny.assert_same_weights(whole, out)
    lines, log = predictions(out), capsys.readouterr().err
    assert [line["id"] for line in lines] == [f"r{i}" for i in range(12)]
    assert all(line["prediction"] == max(line["probabilities"], key=line["probabilities"].get) for line in lines)
    golds, said = [gold for _, gold in rows], [line["prediction"] for line in lines]
    precision, recall, *_ = metrics.precision_recall_fscore_support(golds, said, labels=["yes"], zero_division=0)
    shown = [line for line in log.splitlines() if line.startswith("yes ")][-1].split()
    assert [*map(float, shown[1:3])] == pytest.approx([100 * precision[0], 100 * recall[0]], abs=0.06)

    (tmp_path / "new.csv").write_text("id,text\na,red\n,\nc,dog\n")
    generate = ["--device cpu --out", out, "--generate", tmp_path / "new.csv"]
    tiny.main(SCRIPT, *generate, "--probabilities")
    first, blank, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert last["id"] == "c" and last["probabilities"] == pytest.approx(lines[1]["probabilities"], abs=1e-4)
    tiny.main(SCRIPT, *generate)
    assert capsys.readouterr().out.splitlines() == [first["label"], "", last["label"]] and blank == dict(label=None)
    one, empty = dpt.classify(*dpt.load(out), pandas.DataFrame(dict(text=["red", " "])))
    assert empty == dict(label=None, probabilities={})
    for answer in [one, *dpt.classify(*dpt.load(out), ["red", dict(Text="red")])]:
        assert answer["probabilities"] == pytest.approx(first["probabilities"], abs=1e-4)


def test_a_column_of_few_values_is_refused_and_a_null_is_an_empty_cell(lab, tmp_path):
    rows = [
        dict(title=f"t{i}", body=f"b{i}" if i else None, label=i % 2, reason="nyz"[i % 2 + i // 5]) for i in range(6)
    ]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    with pytest.raises(dpt.UserError, match="reason has few values.*pass --text_fields title,body or"):
        load(lab, "--data", data)
    first, second, *_ = load(lab, "--data", data, "--text_fields title,body")["train"]
    assert (first.source, second.source) == ("title: t0 body: ", "title: t1 body: b1")


def test_a_sample_of_a_sorted_table_is_mixed(lab, tmp_path):
    flags = table(tmp_path, "text,label\n" + "red,a\n" * 20 + "dog,b\n" * 20)
    sample = dpt.mixed_sample("val", load(lab, *flags)["val"], 8)
    assert [example.target for example in sample] == ["a"] * 4 + ["b"] * 4


def test_label_names_follow_the_numbers_or_are_refused(lab, tmp_path, capsys):
    load(lab, *table(tmp_path, "text,label\n" + "red,+1\ndog,-1\n" * 2), "--label_names bad,good")
    assert "labels: -1 is bad, 1 is good" in capsys.readouterr().err
    with pytest.raises(dpt.UserError, match="a word for each of the labels 1, 2, 3, 4"):
        load(lab, *table(tmp_path, "text,label\na,1\nb,2\nc,3\nd,4\n"), "--label_names one,two,three,four,five")


def test_the_f1_is_the_rare_classs_and_picks_the_best_prompt(lab, tmp_path, capsys):
    flags = table(tmp_path, "text,label\n" + "red,normal\n" * 19 + "red,fraud\n")
    results = tiny.results(lab.run(SCRIPT, tmp_path / "run", NEW, *flags))
    assert (results["val_f1_majority"], results["val_accuracy_majority"]) == (0, 95)
    assert tiny.checkpoint(tmp_path / "run")["extra"]["table"]["metrics"][0] == "f1"


def test_values_that_share_a_name_are_one_class():
    spec = dpt.Task("", ["text"], ["bad", "bad", "so", "good", "good"], ["macro_f1"])
    golds, said = ["bad", "bad", "so", "good", "so"], ["bad", "so", "so", "bad", "good"]
    ours = dpt.score(spec, said, [dpt.Example("", "", [gold], "") for gold in golds])["f1"]
    assert ours == pytest.approx(100 * metrics.f1_score(golds, said, average="macro"))


@pytest.mark.parametrize("answer, gold, score", [("35", "3.5", 0), ("5", "-5", 0), ("Red dog.", "red  dog", 100)])
def test_a_tables_free_text_keeps_its_numbers(answer, gold, score):
    spec = dpt.Task("", ["text"], [], ["exact_match", "token_f1"])
    assert dpt.score(spec, [answer], [dpt.Example("", "", [gold], "")]) == dict(exact_match=score, f1=score)


def test_a_secret_test_split_is_dropped(lab, tmp_path, capsys):
    for split, labels in dict(train=[0, 1] * 3, test=[-1] * 4).items():
        tiny.write_jsonl(tmp_path / f"{split}.jsonl", [dict(text="red", label=label) for label in labels])
    assert not load(lab, "--data", tmp_path)["test"]
    assert "test: dropped all 4" in capsys.readouterr().err


def test_two_unicode_forms_are_one_class(lab, tmp_path):
    flags = table(tmp_path, "text,label\n" + "a,caf\u00e9\nb,cafe\u0301\nc,tea\n" * 2)
    assert len({example.target for example in load(lab, *flags)["train"]}) == 2


def test_a_mistyped_label_and_a_row_with_no_text_are_named(lab, tmp_path, capsys):
    load(lab, *table(tmp_path, "text,label\n" + "a,tea\nb,milk\nc,milk\n" * 3 + "d,tea.\n,milk\n"))
    said = capsys.readouterr().err
    assert "rows in each class: tea. 1, tea 3, milk 7" in said
    assert "1 of 11 rows have no text" in said


def test_a_table_with_no_text_at_all_is_refused(lab, tmp_path):
    with pytest.raises(dpt.UserError, match="no row has any text in text"):
        load(lab, *table(tmp_path, "text,label\n" + ",tea\n,milk\n" * 3)[:2])


@pytest.mark.parametrize("flags, share", [("", 3 / 12), (" --repeat_rare 0", 1 / 10)])
def test_a_tables_rare_class_is_drawn_more_often(lab, tmp_path, flags, share):
    data = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [dict(text="red", label="milk" if i % 10 else "tea") for i in range(20)]
    )
    args = dpt.parse_args(lab.command(SCRIPT, tmp_path / "run", "--data", data, f"-ts 360{flags}"))
    sampler = dpt.Sampler(dpt.load_data(args, tiny.make_tokenizer("$A </s>"), {})[0].training, args)
    assert sampler.tasks["table"].classes[sampler[1][1]].mean() == pytest.approx(share)


def test_the_fast_path_equals_the_stock_one_in_bf16(lab):
    model, found = build(lab, "-el 3 --dtype bf16"), []
    batch = collate(examples((9, 1), (4, 1)), model.lm)._replace(
        tree=dpt.label_tree(LABELS, model), classes=torch.tensor([2, 4])
    )
    assert model.is_fast
    for model.is_fast in (True, False):
        with common.autocast(model.args, torch.device("cpu")):
            loss = model(batch)
        found.append(torch.cat([loss[None], torch.autograd.grad(loss, model.factors[0])[0].flatten()]))
    assert (found[0] - found[1]).norm() < 0.02 * found[1].norm() and torch.cosine_similarity(
        *(x[1:] for x in found), 0
    ) > 0.98


def test_t5gemma_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5gemma"}')
    with pytest.raises(dpt.UserError, match="is a t5gemma, not a T5"):
        dpt.build_model(dpt.parse_args(["--model", str(tmp_path)]))


@pytest.mark.hub
def test_on_t5_small_the_export_writes_the_ranked_labels_and_unknown_text_is_refused(hub, tmp_path):
    name, texts = hub("google-t5/t5-small"), ["a wonderful , moving film", "a dull , awful mess"]
    flags = table(tmp_path, "sentence\tlabel\n" + f"{texts[0]}\t1\n{texts[1]}\t0\n", "train.tsv")
    tiny.main(SCRIPT, "--datasets sst2 --steps 2 -ts 2 --device cpu", *flags, "--out", tmp_path / "run")
    assert tiny.column(tmp_path / "run", "val_accuracy")[0] == 100  # before any update
    stock = PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(name), tmp_path / "run/export")
    tokenizer, lines = AutoTokenizer.from_pretrained(name), predictions(tmp_path / "run")
    written = stock.generate(**tokenizer([line["input"] for line in lines], padding=True, return_tensors="pt"))
    assert tokenizer.batch_decode(written, skip_special_tokens=True) == ["positive", "negative"]
    with pytest.raises(SystemExit, match="100.0% of the characters are <unk>"):
        tiny.main(
            SCRIPT, *table(tmp_path, "text,label\n" + "天气不错,yes\n太吵了,no\n" * 3)[:2], "--out", tmp_path / "zh"
        )
