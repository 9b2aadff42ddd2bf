"""No example is on both sides of a split in silence, and a restart reads no data file."""

import builtins
import importlib
import io
import json
import random

import pytest
import tiny

pytestmark = pytest.mark.parametrize("script", tiny.SCRIPTS)
FIELDS = dict(rmt_lm=("question", "target"), seq2seq_pretrain=("source", "target"), moe_sft=("prompt", "completion"))


def records(script, inputs):
    asked, answer = FIELDS.get(script, ("text", "label"))
    context = dict(input="red dog.") if script == "rmt_lm" else {}
    return [context | {asked: text, answer: tiny.sentence(random.Random(i), 3, 5)} for i, text in enumerate(inputs)]


def inputs_by_split(script, argv):
    module = importlib.import_module(script)
    args = module.parse_args(argv)
    tokenizer = tiny.make_tokenizer("$A </s>")
    if script == "rmt_lm":
        return {
            s: [r.question.tobytes() for r in part.records] for s, part in module.load_data(args, tokenizer).items()
        }
    if script == "seq2seq_pretrain":
        data = module.load_data(args, tokenizer)
        return {s: [tuple(part.get(i, None)[0]) for i in range(len(part.lengths))] for s, part in data.items()}
    if script == "moe_sft":
        data = module.load_data(args, module.Template(tokenizer, "reference"))
        return {s: [e.tokens[~e.scored].tobytes() for e in part] for s, part in data.items()}
    return {s: [e.source for e in part["table"]] for s, part in module.load_data(args, tokenizer, {}).items() if part}


def test_equal_inputs_stay_on_one_side_of_a_new_hold_out(script, lab, tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", records(script, tiny.WORDS * 5))
    argv = lab.command(script, tmp_path / "run", "--data", data)
    new = inputs_by_split(script, argv)
    assert "also in the training data" not in capsys.readouterr().err
    earlier = inputs_by_split(script, [*argv, "--data_version", "1"])
    assert len(new["train"]) + len(new["val"]) == 80 and len(new["val"]) >= 5
    assert not set(new["train"]) & set(new["val"])
    assert set(earlier["train"]) & set(earlier["val"])
    assert "also in the training data" in capsys.readouterr().err


def test_an_overlap_of_given_splits_is_counted(script, lab, tmp_path, capsys):
    tiny.write_jsonl(tmp_path / "data/train.jsonl", records(script, tiny.WORDS[:10]))
    tiny.write_jsonl(tmp_path / "data/valid.jsonl", records(script, tiny.WORDS[7:]))
    for _ in range(2):  # from the cache too
        inputs_by_split(script, lab.command(script, tmp_path / "run", "--data", tmp_path / "data"))
        assert "val: 3 of 9 examples have an input that is also in the training data" in capsys.readouterr().err


@pytest.mark.parametrize("has_val", [True, False])
def test_a_restart_only_glances_at_the_data(script, has_val, lab, tmp_path, monkeypatch):
    data = tiny.write_data(tmp_path / "data", script, train=40)
    (train,) = data.glob("train.*")
    train.write_text(train.read_text() + "\n" * 2**18)
    if not has_val:
        next(data.glob("valid.*")).unlink()
    real_open, furthest = open, []

    class Watched(io.BufferedReader):
        def close(self):
            furthest.extend([] if self.closed else [self.tell()])
            super().close()

    def watching(file, *args, **options):
        return Watched(io.FileIO(file)) if file == train else real_open(file, *args, **options)

    monkeypatch.setattr(builtins, "open", watching)
    for steps, reads_through in ((1, True), (2, False)):
        furthest.clear()
        lab.run(script, tmp_path / "run", f"--steps {steps} --data", data)
        assert (max(furthest, default=0) > 2**17) == reads_through
    assert json.loads((tmp_path / "run/config.json").read_text())["args"]["steps"] == 2
