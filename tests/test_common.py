"""The two readers, the example order, the schedules and Muon."""

import csv
import gzip
import io
import json
import re

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import common

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
LINE = st.text(st.sampled_from("ab ,;\t\"'é中\u2028\x0c\x85\\{["), max_size=12)


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def write(content, name="file.txt"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return write


@seeded
@given(st.lists(LINE, min_size=1), ENCODINGS, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans())
def test_lines_survive_any_way_of_saving(save, lines, encoding, end, zipped):
    content = "".join(line + end for line in lines).encode(encoding)
    assert list(common.read_lines(save(gzip.compress(content) if zipped else content))) == lines


def test_stray_returns_old_encodings_and_damage(save, capsys):
    assert list(common.read_lines(save("a\rb\nc"))) == ["a\rb", "c"]
    assert list(common.read_lines(save("café\n“ok”\n".encode("cp1252")))) == ["café", "“ok”"]
    assert "Windows-1252" in capsys.readouterr().err
    for content, message in [
        ("é\n".encode() + b"caf\xe9\n", "file.txt:2: damaged utf-8"),
        (b"PK\x03\x04\0\0", "not text"),
    ]:
        with pytest.raises(common.UserError, match=message):
            list(common.read_lines(save(content)))


@seeded
@given(
    st.lists(st.tuples(LINE | st.sampled_from(["NA", "None", "007", "two\nlines"]), LINE), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from(["", "My data, 2024\r\n\r\n", "sep=;\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ENCODINGS,
)
def test_tables_survive_any_way_of_saving(save, rows, separator, title, quoting, encoding):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerows([[" Text", "LABEL ", "n"], *([*row, "1"] for row in rows), ["", "", ""], []])
    read = common.read_rows(save((title + text.getvalue()).encode(encoding)), ["text", "label"])
    assert [(row["text"].strip(), row["label"].strip()) for row in read] == [(a.strip(), b.strip()) for a, b in rows]


@seeded
@given(
    st.lists(st.fixed_dictionaries(dict(text=LINE, n=st.integers())), min_size=1), st.sampled_from([None, 1, "lines"])
)
def test_json_is_known_by_its_content(save, rows, style):
    lines = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert list(common.read_rows(save(lines if style == "lines" else json.dumps(rows, indent=style), "a.csv"))) == rows


@pytest.mark.parametrize("cells", [['"Go', "on", 'now"'], ['"Go," he said', "b"], ['a "b" c', '"'], ["a\rb", "c"]])
def test_bare_quotes_in_a_tsv_are_text(save, cells):
    rows = common.read_rows(save("text\tlabel\n" + "".join(f"{cell}\t1\n" for cell in cells)), ["label"])
    assert [row["text"] for row in rows] == cells


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"text": 1}\n\n{"txt": 2}\n', "file.txt:3: no field 'text'; found: txt"),
        ('[\n{"text": 1},\n\n{"txt": 2}\n]', "file.txt:4: no field 'text'"),
        ('{"text": 1}\n{"text": \n', "file.txt:2: not valid JSON"),
        ('[\n{"text": 1},\n{"text": 2}', "not valid JSON"),
        ('{"text": 1}\n7\n', "file.txt:2: expected a record"),
        ('{"text": "\\ud83d"}\n', "file.txt:1: 'text' should be valid text"),
        ('{"text": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested too deeply"),
        ("Title\ntext,label\na,1\nb, c,2\n", "file.txt:4: 3 cells under 2 columns"),
        ('text,label\n"a,1\nb,2\n', "file.txt:2: a badly quoted"),
        ("text,Text\na,b\n", "two columns are named 'text'"),
        ("\n \n", "is empty"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_named(save, content, message):
    with pytest.raises(common.UserError, match=re.escape(message)):
        [row.text("text") for row in common.read_rows(save(content), ["text"])]


def test_the_record_limit(save, monkeypatch):
    monkeypatch.setattr(common, "MAX_RECORD", 50)
    for content in (json.dumps(dict(text="a" * 60)), "text,label\n" + "a" * 60 + ",1\n"):
        with pytest.raises(common.UserError, match="at most|oversized"):
            list(common.read_rows(save(content), ["text"]))


@seeded
@given(st.integers(1, 300), st.integers(0, 9), st.integers(0, 500), st.integers(1, 500))
def test_order_is_shuffled_epochs_however_it_is_cut(size, seed, start, count):
    whole = common.order(size, seed, 0, start + count + 2 * size).tolist()
    assert common.order(size, seed, start, count).tolist() == whole[start : start + count]
    assert sorted(whole[:size]) == sorted(whole[size : 2 * size]) == list(range(size))
    assert size < 9 or whole[:size] != whole[size : 2 * size]


@pytest.mark.parametrize("name", ["linear", "cosine", "cosine_with_restarts", "inverse_sqrt", "constant_with_warmup"])
def test_schedules_equal_transformers(name):
    """Ours count from 1, so that no update has a rate of zero."""
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = transformers.get_scheduler(name, optimizer, 10, 100).lr_lambdas[0]
    args = common.Args(lr=2.0, warmup=0.1, steps=100, schedule=name)
    expected = [2 * theirs(step if step <= 10 or name == "inverse_sqrt" else step - 1) for step in range(1, 101)]
    assert [common.learning_rate(args, step) for step in range(1, 101)] == pytest.approx(expected)


def test_dropout_drops_its_share_and_keeps_the_mean():
    model = common.distribute(torch.nn.Sequential(torch.nn.Dropout(0.2)), common.Args(compile=False))
    x = torch.ones(100_000, requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert isinstance(model[0], common.Dropout) and y.unique().tolist() == [0, 1.25] and torch.equal(x.grad, y)
    assert y.mean().item() == pytest.approx(1, abs=0.01) and torch.equal(model.eval()(x), x)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_muon_is_torchs_muon_beside_adamw(has_bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict(avx512_bf16=has_bf16))
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(8, 16), (16, 8), (8, 16), (4, 16)]]
    ours, theirs = ([torch.nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    optimizers = [
        common.Muon([dict(params=ours[:3], muon=True), dict(params=ours[3:])], 0.1, (0.9, 0.99), 0.2),
        torch.optim.Muon(theirs[:3], 0.1, 0.2, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], 0.1, (0.9, 0.99), weight_decay=0.2),
    ]
    for _ in range(3):
        for i, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            one.grad = torch.randn_like(one) * 10**i  # each matrix must be normalised by itself
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-3)  # theirs rounds to bf16
    assert (ours[0] - start[0]).abs().max() > 0.1


def test_warmup_stable_decay_falls_over_the_last_30_percent():
    args = common.Args(lr=1.0, warmup=10, steps=110, schedule="warmup_stable_decay")
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    (factor,) = transformers.get_wsd_schedule(optimizer, 10, 30, 110, decay_type="linear").lr_lambdas
    ours = [common.learning_rate(args, step) for step in range(11, 111)]
    assert ours == pytest.approx([factor(done) for done in range(10, 110)])
