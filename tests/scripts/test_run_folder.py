"""A run owns only what it wrote, loses nothing trained, takes its flags from its checkpoint and says what it scored."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import processes
import pytest
import tiny
import torch

import common

pytestmark = pytest.mark.parametrize("script", tiny.SCRIPTS)
SNAPSHOTS = "--save_every 2 --eval_every 2 --keep 3"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def own_model(lab, script, tmp_path):
    return Path(shutil.copytree(lab.command(script, "unused")[1], tmp_path / "base"))


def evaluations(out):
    return [json.loads(line) for line in (out / "evaluations.jsonl").read_text().splitlines()]


def test_a_base_model_is_not_overwritten(script, lab, tmp_path):
    model = own_model(lab, script, tmp_path)
    before = contents(model)
    with pytest.raises(SystemExit, match="would replace .*config.json"):
        lab.run(script, model, "--model", model)
    assert contents(model) == before


@pytest.mark.parametrize("name", ["export/train.jsonl", "config.json", "results.json", "best.pt", "metrics.jsonl"])
def test_a_users_file_is_not_replaced(script, name, lab, tmp_path):
    file = tiny.write_jsonl(tmp_path / name, [dict(mine=1)])
    with pytest.raises(SystemExit, match=f"would replace .*{name}"):
        lab.run(script, tmp_path)
    assert contents(tmp_path) == {file: b'{"mine": 1}\n'}


def test_a_file_put_into_a_runs_export_is_not_deleted(script, lab, tmp_path):
    lab.run(script, tmp_path, "--steps 1")
    notes = tiny.write_jsonl(tmp_path / "export" / "notes.json", [1])
    with pytest.raises(SystemExit, match="notes.json"):
        lab.run(script, tmp_path)
    assert notes.exists()


def test_starting_again_sets_the_best_weights_aside(script, lab, tmp_path, capsys):
    best = (lab.run(script, tmp_path) / "best.pt").read_bytes()
    (tmp_path / "last.pt").unlink()
    lab.run(script, tmp_path, "--steps 1")
    assert (tmp_path / "earlier/1/best.pt").read_bytes() == best
    assert len(tiny.metrics(tmp_path / "earlier/1")) == 6
    assert f"set aside in {tmp_path}/earlier/1" in capsys.readouterr().err


def test_going_back_sets_aside_what_came_later_and_does_so_once(script, lab, tmp_path, capsys):
    out = lab.run(script, tmp_path / "run", SNAPSHOTS)
    later = {path.name: path.read_bytes() for path in out.glob("*.pt") if tiny.checkpoint(out, path.name)["step"] > 2}
    lab.run(script, out, "--steps 3 --resume", out / "step_00000002.pt")
    assert {path.name: path.read_bytes() for path in (out / "earlier/1").glob("*.pt")} == later
    assert evaluations(out)[-1]["step"] <= 3

    capsys.readouterr()
    lab.run(script, out, "--steps 12 --resume", out / "step_00000002.pt")
    assert "resuming after step 3" in capsys.readouterr().err
    assert not (out / "step_00000002.pt").exists()  # --keep has rotated it out, and the command still works
    lab.run(script, out, "--steps 13 --resume", out / "step_00000002.pt")
    tiny.assert_same_weights(out, lab.run(script, tmp_path / "whole", "--steps 13"))


def test_resuming_another_runs_checkpoint_reports_this_runs_score(script, lab, tmp_path):
    other = lab.run(script, tmp_path / "other", "--steps 2 --seed 1")
    out = lab.run(script, tmp_path / "run")
    best = (out / "best.pt").read_bytes()
    lab.run(script, out, "--steps 2 --resume", other / "last.pt")
    assert (out / "earlier/1/best.pt").read_bytes() == best
    assert tiny.results(out) == pytest.approx(tiny.results(other))


def test_out_and_steps_alone_resume(script, lab, tmp_path):
    out = lab.run(script, tmp_path / "run", "--steps 3 --grad_accum 2")
    results = importlib.import_module(script).main(["--out", str(out), "--steps", "6", "--device", "cpu"])
    tiny.assert_same_weights(out, lab.run(script, tmp_path / "whole", "--grad_accum 2"))
    assert results == tiny.results(out)


def test_every_score_says_what_it_scored(script, lab, tmp_path, capsys):
    out = lab.run(script, tmp_path / "run")
    trained, step = tiny.results(out), tiny.checkpoint(out, "best.pt")["step"]
    other = tiny.write_data(tmp_path / "other", script, seed=1)
    capsys.readouterr()
    tiny.main(script, "--eval_only --device cpu --out", out, "--val_data", other)
    assert capsys.readouterr().err.startswith(f"weights: {out}/best.pt, step {step}\n")
    first, second = evaluations(out)
    assert first["results"] == trained != second["results"] == tiny.results(out)
    assert (second["step"], second["val_data"], second["command"][1]) == (step, str(other), "--eval_only")

    lab.run(script, tmp_path / "mistyped", "--eval_only")
    assert capsys.readouterr().err.startswith("weights: untrained")


def test_a_hold_out_is_not_drawn_again_from_changed_data(script, lab, tmp_path):
    train = next(tiny.write_data(tmp_path / "data", script, train=30).glob("train.*"))
    out = lab.run(script, tmp_path / "run", "--steps 1 --data", train)
    trained = tiny.results(out)["val_loss"]
    tiny.main(script, "--eval_only --device cpu --seed 7 --out", out)
    assert tiny.results(out)["val_loss"] == pytest.approx(trained)
    train.write_text(train.read_text() * 2)
    with pytest.raises(SystemExit, match="has changed since training.*--val_data"):
        tiny.main(script, "--eval_only --device cpu --out", out)


def test_scoring_needs_neither_the_training_data_nor_a_folder_to_write_to(script, lab, tmp_path, monkeypatch, capsys):
    data = tiny.write_data(tmp_path / "data", script)
    out = lab.run(script, tmp_path / "run", "--steps 1 --data", data)
    valid = shutil.copy(next(data.glob("valid.*")), tmp_path)
    shutil.rmtree(data)
    before, replace = contents(out), os.replace

    def read_only(source, target):  # permissions don't bind root
        if Path(target).is_relative_to(out):
            raise PermissionError("Read-only file system")
        replace(source, target)

    monkeypatch.setattr(os, "replace", read_only)
    tiny.main(script, "--eval_only --device cpu --out", out, "--val_data", valid)
    assert json.loads(capsys.readouterr().err.split("not saved: ")[1]) == pytest.approx(tiny.results(out))
    assert contents(out) == before


def test_a_base_that_has_moved_or_changed(script, lab, tmp_path, capsys):
    from safetensors.torch import load_file, save_file

    base, load = own_model(lab, script, tmp_path), importlib.import_module(script).load
    out = lab.run(script, tmp_path / "run", "--steps 1 --model", base)
    expected = load(out)[0].state_dict()
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(common.UserError, match="has moved"):
        load(out)
    torch.testing.assert_close(load(out, model=moved)[0].state_dict(), expected)
    assert "weight files" not in capsys.readouterr().err

    weights = moved.rename(base) / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(weights).items()}, weights, dict(format="pt"))
    tiny.main(script, "--eval_only --device cpu --out", out)
    assert "warning: the weight files of --model" in capsys.readouterr().err


def test_main_runs_in_a_thread_and_its_log_gives_the_time_left(script, lab, tmp_path, capsys):
    thread = threading.Thread(target=lab.run, args=(script, tmp_path))
    thread.start()
    thread.join()
    assert tiny.checkpoint(tmp_path)["step"] == 6
    assert sum(line.startswith("step ") and line.endswith(" left") for line in capsys.readouterr().err.split("\n")) == 5


def close_the_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    sys.stdout = open(writer, "w")


def test_a_closed_pipe_is_quiet(script, lab, tmp_path):
    out = lab.run(script, tmp_path / "run", "--steps 1")
    (tmp_path / "in.txt").write_text("red dog\n")
    argv = ["--device cpu --out", out, "--generate", tmp_path / "in.txt"]
    assert processes.finish(processes.start(script, argv, tmp_path / "log", prepare=close_the_pipe)) == [141]
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_curves_of_several_runs(script, lab, tmp_path):
    runs = [lab.run(script, tmp_path / f"run{lr}", f"--steps 2 --lr {lr}") for lr in (0.5, 0.25)]
    command = [sys.executable, tiny.ROOT / "docs" / "plot.py", "curves", *runs]
    table = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "| --lr | 0.5 | 0.25 |" in table and "--seed" not in table
    assert f"| val_loss | {tiny.results(runs[0])['val_loss']:.4g} |" in table
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
