"""A file as people save it gives the clean file's result, or a message that names the cause."""

import gzip
import json
import tracemalloc

import pytest
import tiny

import common
from readers import Files, read_lines, read_rows

TURNS = [dict(role="user", content="a"), dict(role="assistant", content="b")]
TWO = [dict(text="a", label="1"), dict(text="b", label="2")]


def rows(tmp_path, name, content, columns="text label"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(Files([tmp_path / name]), columns.split()))


@pytest.mark.parametrize(
    "name, content, columns, expected",
    [
        ("a.json", json.dumps(dict(version=1, data=TWO), indent=1), "text", TWO),
        ("a.jsonl", f"{json.dumps(TURNS)}\n" * 2, "messages", [dict(messages=TURNS)] * 2),
        ("a.json", json.dumps([TURNS, TURNS]), "messages", [dict(messages=TURNS)] * 2),
        ("a.json", json.dumps(TURNS), "content", TURNS),
        ("a.json", '[{"text": "a", "label": NaN}]', "text", [dict(text="a")]),
        ("a.csv", "text|label\na|1\nb|2\n", "text label", TWO),
        ("a.csv", "text,label\na,1\ntext,label\nb,2\n", "text label", TWO),
        ("a.csv", "text,label\na,    return 1\n", "text label", [dict(text="a", label="    return 1")]),
        ("a.csv", 'text, label\na, "1, 2"\n', "text label", [dict(text="a", label="1, 2")]),
        ("a.csv", '"Sir,\nhi",a\nb,c\n', "0 1", [{"0": "Sir,\nhi", "1": "a"}, {"0": "b", "1": "c"}]),
        (
            "a.tsv",
            'text\tlabel\na\t1\t\n"b\t2\nc"\t3\n',
            "text label",
            [TWO[0], dict(text='"b', label="2"), dict(text='c"', label="3")],
        ),
    ],
    ids=range(11),
)
def test_files_that_are_read(name, content, columns, expected, tmp_path):
    assert rows(tmp_path, name, content, columns) == expected


@pytest.mark.parametrize(
    "content, columns, message",
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "text", "git lfs pull"),
        ("Доброе утро, что нового? Ничего.\n".encode("cp1251") * 3, "text", "save it as UTF-8"),
        ("明日は雨が降るでしょう。傘を持って行きます。\n".encode("shift_jis") * 3, "text", "save it as UTF-8"),
        ("a naïve café of the old town\n".encode() * 50 + b"caf\xe9\n", "text", "a.txt:51: damaged"),
        ('{"text": {"0": "a", "1": "b"}}', "text", 'orient="records"'),
        ("Hi, Al.\tA, b.\nYes, do.\tC, d.\tnote\nNo, sir.\tE, f.\n", "0 1", "a.txt:2 has 3 cells, and line 1 has 2"),
        ('text\tlabel\nshort\n"a\t1\nb\t2\nc"\t3\n', "text", "a.txt:3: a quote opens a cell"),
        ('{"train": [["a", "b"]], "test": [["c", "d"]]}', "text", "holds whole splits: save each as a file"),
        ("good red dog\nbad sun\n", "0 1", "only one column; part the cells by tabs or commas"),
        (gzip.compress(b"text\na\n" * 99)[:-9], "text", "can't read .*a.txt"),
    ],
    ids=range(10),
)
def test_files_that_are_refused(content, columns, message, tmp_path):
    with pytest.raises(common.UserError, match=message):
        rows(tmp_path, "a.txt", content, columns)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_text_that_spans_many_blocks(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr("readers.BLOCK", 256)
    lines = ["plain " * n for n in range(30)] + ["x" * 255, "Le café est fermé le dimanche, mais ouvert demain."] * 9
    (tmp_path / "a.txt").write_bytes("".join(line + "\r\n" for line in lines).encode(encoding))
    assert list(read_lines(tmp_path / "a.txt")) == lines


@pytest.mark.parametrize("name, start", [("a.jsonl", '{"text": "'), ("a.txt", '[{"text": "'), ("a.csv", "text\n")])
def test_the_record_limit_is_kept_while_reading(name, start, tmp_path, monkeypatch):
    monkeypatch.setattr("readers.MAX_RECORD", 2**20)
    (tmp_path / name).write_bytes(gzip.compress(start.encode() + b"a" * 2**26, 1))
    tracemalloc.start()
    with pytest.raises(common.UserError, match="at most 1,048,576 characters"):
        list(read_rows(Files([tmp_path / name]), ["text"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_an_array_on_one_line_may_be_longer_than_a_record(tmp_path, monkeypatch):
    monkeypatch.setattr("readers.MAX_RECORD", 100)
    monkeypatch.setattr("readers.BLOCK", 7)
    records = [dict(text="é" * (n % 9), n=n, ok=True) for n in range(500)]
    assert rows(tmp_path, "a.json", json.dumps(records)) == records


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_special_tokens_and_unread_columns_are_named_at_every_start(script, lab, tmp_path, capsys):
    names = dict(seq2seq_pretrain=("source", "target"), moe_sft=("prompt", "completion")).get(script, ("text", "label"))
    records = [{names[0]: f"red dog </s> sun {i}", names[1]: "yes", "idx": 1, "row_id": 1} for i in range(30)]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", records)
    for steps in (1, 2):
        lab.run(script, tmp_path / "run", f"--steps {steps} --data", data)
        log = capsys.readouterr().err
        assert "spells out </s>" in log and "row_id" in log.split("left out")[1].split("\n")[0]


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_the_tokenizer_never_sees_much_of_a_huge_record(script, lab, tmp_path, monkeypatch):
    from transformers import PreTrainedTokenizerBase

    names = dict(seq2seq_pretrain=("source", "target"), moe_sft=("completion", "prompt")).get(script, ("text", "label"))
    data = tiny.write_data(tmp_path / "data", script if script != "rmt_lm" else "prompt_t5_ddp", train=20)
    with open(data / "train.jsonl", "a") as file:
        file.write(json.dumps({names[0]: "red dog " * 2**16, names[1]: "sun"}))
    call, sizes = PreTrainedTokenizerBase.__call__, []

    def watched(tokenizer, text=None, **options):
        sizes.extend(map(len, text or options["text_target"]))
        return call(tokenizer, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerBase, "__call__", watched)
    lab.run(script, tmp_path / "run", "--steps 1 --data", data, *["--max_length 99"] * (script == "moe_sft"))
    assert 2**13 < max(sizes) <= 2**18
