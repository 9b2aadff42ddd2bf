"""docs/get_data.py, against a mirror of made-up files on loopback."""

import functools
import hashlib
import http.server
import json
import runpy
import threading
from pathlib import Path
from unittest import mock

import pytest
import tiny

STORY = "1 Al ran home.\n2 Where is Al? \thome\t1\n3 Bo hid.\n4 Who hid?\tBo\t3\n"


@pytest.fixture
def mirror(tmp_path):
    script = runpy.run_path(str(tiny.ROOT / "docs/get_data.py"))
    source = script["SETS"]["qa1"]
    (tmp_path / source.folder).mkdir(parents=True)
    for name, text in zip(source.files, [STORY * 251, STORY], strict=True):
        (tmp_path / source.folder / name).write_text(text)
        source.files[name] = hashlib.sha256(text.encode()).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield lambda name: script["main"]([name, "--base_url", f"http://127.0.0.1:{server.server_port}"])
        server.shutdown()


def test_a_question_gets_the_earlier_facts_of_its_story(mirror, capsys):
    mirror("qa1")
    train, valid, test = ([*map(json.loads, open(f"data/babi/qa1/{s}.jsonl"))] for s in ("train", "valid", "test"))
    first = dict(input="Al ran home.", question="Where is Al?", target="home")
    assert train == test == valid[-2:] == [first, dict(input="Al ran home. Bo hid.", question="Who hid?", target="Bo")]
    assert len(valid) == 500 and "CC BY 3.0" in capsys.readouterr().err


def test_a_wrong_or_missing_download_is_refused_and_leaves_no_file(mirror, tmp_path):
    next(tmp_path.rglob("*_test.txt")).write_text(STORY[:-5])
    with pytest.raises(SystemExit, match="qa1_single-supporting-fact_test.txt is damaged"):
        mirror("qa1")
    with pytest.raises(SystemExit, match="can't download .*2600-0.txt"):
        mirror("war_and_peace")
    assert not Path("data").exists()


def test_an_edited_file_is_left_alone_and_a_full_disk_is_one_message(mirror, capsys, monkeypatch):
    mirror("qa1")
    Path("data/babi/qa1/valid.jsonl").write_text("mine")
    mirror("qa1")
    assert Path("data/babi/qa1/valid.jsonl").read_text() == "mine"
    assert "valid.jsonl differs, and is left alone" in capsys.readouterr().err

    Path("data/babi/qa1/test.jsonl").unlink()
    monkeypatch.setattr(Path, "write_bytes", mock.Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(SystemExit, match="can't write .*test.jsonl.*No space left"):
        mirror("qa1")
    assert sorted(path.name for path in Path("data/babi/qa1").iterdir()) == ["train.jsonl", "valid.jsonl"]


def test_sets_that_are_made_of_others():
    script = runpy.run_path(str(tiny.ROOT / "docs/get_data.py"))
    assert script["four_tasks"]({"babi/qa2/valid.jsonl": "a"}) == {"four_tasks/valid/qa2.jsonl": "a"}

    def lines(pattern):
        return "".join(pattern.replace("#", str(i)) + "\n" for i in range(600))

    chats = [dict(dataset="orca", conversation=[dict(input=f"Why {i}?", output="So. And")]) for i in range(99)]
    files = {f"multi30k/train.{side}": lines(f"{side} # end.") for side in ("de", "en")}
    files["gsm8k_train.jsonl"] = lines('{"question": "sum #", "answer": "#"}')
    files["babi/qa1/train.jsonl"] = lines('{"input": "Al #.", "question": "Who?", "target": "Al"}')
    files |= {"ag_news/train.csv": "text,label\n" + lines("news #,world"), "chats.json": json.dumps(chats)}
    made = {path: [*map(json.loads, text.splitlines())] for path, text in script["skills"](files).items()}
    assert {row["completion"] for row in made["skills/ends/test.jsonl"]} == {'{"first": "en", "last": "end"}'}
    assert {row["completion"] for row in made["skills/other/train.jsonl"]} == {"So."}
    requests, train = ({row["prompt"] for row in made[f"skills/german{end}.jsonl"]} for end in ("_requests", "/train"))
    assert len(requests) == 48 and requests < train
