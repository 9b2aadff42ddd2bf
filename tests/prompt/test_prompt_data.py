"""The 25 tasks in the Hub's schemas and in the benchmarks' own, and users' tables."""

import json

import pytest
import tiny

import prompt_t5_ddp as dpt

SCRIPT = "prompt_t5_ddp"
PAIR, NLI = dict(sentence1="a", sentence2="b"), dict(premise="a", hypothesis="b")
QA, WSC = dict(question="a", context="b"), dict(span1_text="Ann", span1_index=0, span2_text="her", span2_index=3)
# A row in each data set's Hub schema, with the source and the target that it should give.
HUB = dict(
    cola=(dict(sentence="a", label=1), "sentence: a", "acceptable"),
    sst2=(dict(sentence="a", label=0), "sentence: a", "negative"),
    mrpc=(PAIR | dict(label=1), "sentence1: a sentence2: b", "equivalent"),
    qqp=(dict(question1="a", question2="b", label=0), "question1: a question2: b", "not duplicate"),
    stsb=(PAIR | dict(label=3.2699999809265137), "sentence1: a sentence2: b", "3.2"),
    mnli=(NLI | dict(label=1), "premise: a hypothesis: b", "neutral"),
    qnli=(dict(question="a", sentence="b", label=1), "question: a sentence: b", "not entailment"),
    rte=(PAIR | dict(label=0), "sentence1: a sentence2: b", "entailment"),
    wnli=(PAIR | dict(label=0), "sentence1: a sentence2: b", "not entailment"),
    boolq=(dict(question="a", passage="b", label=1), "question: a passage: b", "true"),
    cb=(NLI | dict(label=1), "premise: a hypothesis: b", "contradiction"),
    copa=(
        dict(premise="a", choice1="b", choice2="c", question="cause", label=1),
        "premise: a question: cause choice1: b choice2: c",
        "second",
    ),
    multirc=(
        dict(paragraph="c", question="a", answer="b", idx=dict(paragraph=0, question=0, answer=0), label=0),
        "question: a answer: b paragraph: c",
        "false",
    ),
    wic=(PAIR | dict(word="c", label=1), "sentence1: a sentence2: b word: c", "true"),
    wsc=(WSC | dict(text="Ann left. Call her.", label=1), "text: Ann left. Call *her*.", "Ann"),
    record=(
        dict(passage="Al met Bo", query="a", entities=["Al", "Bo"], answers=["Bo"]),
        "query: a entities: Al, Bo passage: Al met Bo",
        "Bo",
    ),
    squad=(QA | dict(answers=dict(text=["c", "d"], answer_start=[0, 0])), "question: a context: b", "c"),
    nq=(QA | dict(subset="NaturalQuestionsShort", answers=["c"]), "question: a context: b", "c"),
    hotpotqa=(QA | dict(subset="HotpotQA", answers=["c"]), "question: a context: b", "c"),
    searchqa=(QA | dict(subset="SearchQA", answers=["c"]), "question: a context: b", "c"),
    newsqa=(QA | dict(subset="NewsQA", answers=["c"]), "question: a context: b", "c"),
    winogrande=(dict(sentence="a", option1="b", option2="c", answer="1"), "sentence: a option1: b option2: c", "first"),
    scitail=(PAIR | dict(gold_label="neutral"), "sentence1: a sentence2: b", "neutral"),
    paws=(PAIR | dict(label=1), "sentence1: a sentence2: b", "paraphrase"),
    yelp=(dict(text="a", label=1), "text: a", "positive"),
)
ENTITIES = [dict(start=0, end=1), dict(start=7, end=8), dict(start=0, end=1)]
DOWNLOADS = [  # the same rows as the benchmarks ship them
    ("cola", "CoLA/train.tsv", "gj04\t1\t\ta\n"),
    ("cola", "CoLA/train.tsv", "label\tsentence\n1\ta\n"),
    ("mrpc", "MRPC/train.tsv", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\ta\tb\n"),
    ("qqp", "QQP/train.tsv", "id\tquestion1\tquestion2\tis_duplicate\n5\ta\tb\t0\n"),
    ("stsb", "STS-B/train.tsv", "index\tsentence1\tsentence2\tscore\n0\ta\tb\t3.250\n"),
    ("mnli", "MNLI/train.tsv", "sentence1\tsentence2\tlabel1\tgold_label\na\tb\tentailment\tneutral\n"),
    ("rte", "RTE/train.jsonl", NLI | dict(label="entailment")),
    ("boolq", "BoolQ/train.jsonl", dict(question="a", passage="b", label=True)),
    ("wsc", "WSC/train.jsonl", dict(text="Ann left. Call her.", target=WSC, label=True)),
    (
        "multirc",
        "MultiRC/train.jsonl",
        dict(passage=dict(text="c", questions=[dict(question="a", answers=[dict(text="b", label=0)])])),
    ),
    (
        "record",
        "ReCoRD/train.jsonl",
        dict(passage=dict(text="Al met Bo", entities=ENTITIES), qas=[dict(query="a", answers=[dict(text="Bo")])]),
    ),
    (
        "squad",
        "train-v1.1.json",
        dict(data=[dict(paragraphs=[dict(context="b", qas=[dict(question="a", answers=[dict(text="c")])])])]),
    ),
    (
        "newsqa",
        "train/NewsQA.jsonl",
        '{"header": {}}\n{"context": "b", "qas": [{"question": "a", "answers": ["c"]}]}\n',
    ),
]


def load(lab, *flags):
    """The examples of a command's only task, by split."""
    args = dpt.parse_args(tiny.split(["--wording plain --model", lab.model("t5"), *flags]))
    ((name, task),) = dpt.find_tasks(args, {}).items()
    sources = dpt.find_sources(name, args)
    return {split: dpt.read_examples(name, task, split, source, args) for split, source in sources.items()}


def test_every_tasks_hub_schema_on_local_parquet(lab, tmp_path, monkeypatch):
    for name in dpt.TASKS:
        (tmp_path / name).mkdir()
        check_hub_schema(name, lab, tmp_path / name, monkeypatch)


def check_hub_schema(name, lab, tmp_path, monkeypatch):
    import datasets

    row, source, target = HUB[name]
    row = row | {"qid" if "subset" in row else "id": "q7"}
    secret = row | {key: value for key, value in dict(label=-1, answers=[], subset="DROP").items() if key in row}
    files = dict(train=[row] * 3 + [secret] * ("subset" in row), validation=[row] * 2, test=[secret])
    if name in ("squad", "yelp", "winogrande", "scitail"):
        files = dict(train=files["train"], **{"test" if name == "yelp" else "validation": [row] * 2})
    if name == "mnli":
        files = dict(train=files["train"], validation_matched=[row], validation_mismatched=[row] * 2)
        files |= dict(test_matched=[secret], test_mismatched=[secret])
    for split, rows in files.items():
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / f"{split}.parquet")
    hub = {
        split: datasets.Dataset.from_parquet(str(tmp_path / f"{split}.parquet"), cache_dir=tmp_path.parent / "cache")
        for split in files
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda *id: {dpt.TASKS[name].hub: hub}[":".join(id)])
    for flags in ([], ["--data", tmp_path]):
        data = load(lab, "--datasets", name, *flags)
        assert [example[:2] for example in data["train"]] == [(f"{name} {source}", target)] * 3
        assert [example.id for example in data["val"]] == [row.get("idx", "q7")] * 2 and not data.get("test")


@pytest.mark.parametrize("name, file, content", DOWNLOADS)
def test_the_benchmarks_own_downloads(name, file, content, lab, tmp_path):
    for path in (tmp_path / file, tmp_path / file.replace("train", "dev")):
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    data = load(lab, "--datasets", name, "--data", tmp_path)
    assert [e[:2] for e in data["train"] + data["val"]] == [(f"{name} {HUB[name][1]}", HUB[name][2])] * 2


def test_several_tasks_and_their_options(lab, tmp_path, capsys):
    for split in ("train", "val"):
        tiny.write_jsonl(
            tmp_path / "CB" / f"{split}.jsonl", [HUB["cb"][0] | dict(label=i % 3, hypothesis=split) for i in range(6)]
        )
        tiny.write_jsonl(
            tmp_path / "WSC" / f"{split}.jsonl",
            [HUB["wsc"][0] | dict(label=i % 2, span1_text=str(i), text=f"{split} left. Call her.") for i in range(4)],
        )
    flags = ["--datasets cb,wsc --data", tmp_path]
    data = load(lab, *flags, "--datasets cb --targets digits -vb --add_task_prefix False")
    legend = "labels: 0 is entailment, 1 is contradiction, 2 is neutral."
    assert data["train"][1][:2] == (f"{legend} premise: a hypothesis: train", "1")
    results = tiny.results(lab.run(SCRIPT, tmp_path / "run", *flags, "--hold_out_test --steps 12"))
    assert {
        "val_cb_accuracy",
        "val_cb_f1_majority",
        "test_wsc_accuracy",
        "test_wsc_accuracy_untrained",
    } <= results.keys()
    log = capsys.readouterr().err
    assert "cb test: kept 3" in log and "wsc train: kept 2," in log
    tiny.main(SCRIPT, "--datasets cb --out", tmp_path / "run", "--generate", tmp_path / "CB" / "val.jsonl")
    assert capsys.readouterr().out.count("\n") == 6


@pytest.mark.parametrize(
    "content, flags, expected",
    [
        ("id,Title,body,Label\n1,a,b,Good\n2,c,d, good\n3,e,f,BAD\n4,g,h,bad\n", [], ("title: a body: b", "good")),
        (
            "a;b;stars\nred;x;5\ndog;y;1\nsun;z;5.0\nmap;z;1\n",
            ["--label_field stars --text_fields a --label_names bad,good"],
            ("a: red", "good"),
        ),
        (
            "1\tred\n0\tdog\n1\tsun\n0\tmap\n",
            ["--label_field 0 --text_fields 1 --label_names no,yes"],
            ("1: red", "yes"),
        ),
        ("text,label\nred,-1\ndog,1\nsun,-1\nmap,1\n", ["--targets digits"], ("text: red", "0")),
        ("question,answer\na,Red dog\nb,sun\nc,map\nd,tree\n", [], ("question: a", "Red dog")),
    ],
)
def test_a_users_table(content, flags, expected, lab, tmp_path):
    (tmp_path / "table.csv").write_text(content)
    data = load(lab, "--data", tmp_path / "table.csv", *flags)
    examples = data["train"]
    assert len(examples) == 4 and examples[0][:2] == expected
    assert len({example.target for example in examples}) == (4 if "question" in content else 2)


def test_a_labelled_test_split_and_an_unknown_label(lab, tmp_path):
    for split in ("train", "valid", "test"):
        rows = "red,yes\ndog,no\nsun,yes\nmap,yes\n"
        (tmp_path / f"{split}.csv").write_text(
            "text,label\n" + (rows.replace(",", " a,") if split == "train" else rows)
        )
    results = tiny.results(lab.run(SCRIPT, tmp_path / "run", "--data", tmp_path))
    assert results["test_accuracy_majority"] == 75 and results["test_loss"] == results["val_loss"]
    (tmp_path / "valid.csv").write_text("text,label\nred,yes\ndog,maybe\n")
    with pytest.raises(SystemExit, match="valid.csv:3: the label 'maybe' is none of: no, yes"):
        lab.run(SCRIPT, tmp_path / "other", "--data", tmp_path)


def test_a_later_table_may_name_its_columns_otherwise(lab, tmp_path):
    (tmp_path / "old.csv").write_text("text,label\n" + "red,yes\ndog,no\n" * 5)
    (tmp_path / "new.csv").write_text("body,label,checked\nsun,yes,no\n")
    out = lab.run(SCRIPT, tmp_path / "run", "--steps 1 --data", tmp_path / "old.csv")
    tiny.main(SCRIPT, "--eval_only --text_fields body --label_field checked --data", tmp_path / "new.csv", "--out", out)
    line = json.loads((out / "val_predictions.jsonl").read_text())
    assert (line["input"], line["gold"]) == ("text: sun", ["no"])
