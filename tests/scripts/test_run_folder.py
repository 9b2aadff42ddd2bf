"""A run replaces only what is its own, loses nothing that was trained, and knows its base."""

import concurrent.futures
import json
import shutil
import tempfile

import pytest
import tiny

import rmt_lm

SCRIPT = "rmt_lm"


@pytest.mark.parametrize("name", ["config.json", "best.pt", "common.py", "export/notes.txt"])
def test_a_users_file_is_not_replaced(name, lab, tmp_path):
    mine = tiny.write_jsonl(tmp_path / name, [1])
    with pytest.raises(SystemExit, match=f"would replace .*{name.split('/')[0]}"):
        lab.run(SCRIPT, tmp_path)
    assert mine.read_text() == "1\n"


def test_starting_again_sets_the_best_weights_aside(lab, tmp_path):
    best = (lab.run(SCRIPT, tmp_path) / "best.pt").read_bytes()
    (tmp_path / "last.pt").unlink()
    with pytest.raises(SystemExit, match="repeat `rmt_lm.py --model"):  # and not the demo
        tiny.main(SCRIPT, "--out", tmp_path)
    assert (lab.run(SCRIPT, tmp_path, "--seed 1") / "earlier/1/best.pt").read_bytes() == best


def test_going_back_sets_aside_what_came_later_and_does_so_once(lab, tmp_path):
    lab.run(SCRIPT, tmp_path, "--save_every 2 --keep 9")
    back = ["--resume", tmp_path / "step_00000002.pt"]
    for steps in (3, 5):  # as a job that is requeued
        lab.run(SCRIPT, tmp_path, *back, f"--steps {steps}")
    assert [path.name for path in tmp_path.glob("earlier/*")] == ["1"]
    assert (tiny.checkpoint(tmp_path / "earlier/1")["step"], tiny.checkpoint(tmp_path)["step"]) == (6, 5)


def test_out_and_steps_alone_resume_from_a_thread_and_may_be_any_objects(lab, tmp_path):
    out = lab.run(SCRIPT, tmp_path / "parts", "--steps 3")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(rmt_lm.main, ["--out", out, "--steps", 6, "--device", "cpu"]).result()
    tiny.assert_same_weights(out, lab.run(SCRIPT, tmp_path / "whole"))


def test_every_score_says_what_it_scored_and_a_card_has_only_its_own(lab, tmp_path):
    out, other = lab.run(SCRIPT, tmp_path / "run"), tiny.write_data(tmp_path / "other", SCRIPT, seed=1) / "valid.txt"
    trained, later = tiny.results(out), tiny.main(SCRIPT, "--eval_only --out", out, "--data", other)
    rows = [json.loads(line) for line in open(out / "evaluations.jsonl")]
    assert [(row["step"], row["results"]) for row in rows] == [(6, trained), (6, later)] and trained != later
    tiny.main(SCRIPT, "--out", out, "--export", tmp_path / "export")
    assert f"`val_loss` | {trained['val_loss']:.4g}" in (tmp_path / "export/README.md").read_text()


def test_scoring_needs_no_folder_to_write_to(lab, tmp_path, monkeypatch):
    out = lab.run(SCRIPT, tmp_path)
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/", "w"))
    assert tiny.main(SCRIPT, "--eval_only --device cpu --out", out) == pytest.approx(tiny.results(out))
    assert before == {path: path.read_bytes() for path in out.rglob("*.*")}


def test_a_base_may_move_but_not_change(lab, tmp_path):
    base = shutil.copytree(lab.model("llama"), tmp_path / "base")
    out = lab.run(SCRIPT, tmp_path / "run", "--use_lora --model", base)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(SystemExit, match="if it has moved, say where with --model"):
        tiny.main(SCRIPT, "--eval_only --out", out)
    score = ["--eval_only --device cpu --out", out, "--model", moved]
    assert tiny.results(out) == pytest.approx(tiny.main(SCRIPT, *score))
    shutil.copy(f"{lab.model('llama', initializer_range=0.2)}/model.safetensors", moved)
    with pytest.raises(SystemExit, match="the weights of .*moved changed"):
        tiny.main(SCRIPT, *score)
    (moved / "tokenizer.json").write_text((moved / "tokenizer.json").read_text().replace("<|end|>", "<|stop|>"))
    with pytest.raises(SystemExit, match="the tokenizer of .*moved changed"):
        tiny.main(SCRIPT, *score)
