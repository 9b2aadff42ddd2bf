"""What a release promises: it installs, and what earlier releases wrote still opens.

format1/ holds a run of each script, stopped after 2 of 4 updates, with its base model and data. expected.json has its
flags, its validation loss, and the losses that an unbroken run went on to. Never write these files anew.
releases/ holds each release's four demos, finished on those base models, and their exports, less the saved source.
Of a972e50 it holds the commands of commands.json: each finished, stopped after 3 of 6 updates, and exported.
"""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import processes
import pytest
import tiny
import torch

import rmt_lm

FORMAT1 = tiny.ROOT / "tests" / "format1"
LATEST = tiny.ROOT / "tests" / "releases" / "a972e50"
COMMANDS = json.loads((LATEST / "commands.json").read_text())


@pytest.fixture
def format1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT1, tmp_path / "format1"))
    shutil.copytree(LATEST, ".", dirs_exist_ok=True)
    monkeypatch.setattr("common.place", str)  # these runs name their models by relative paths
    return json.loads((FORMAT1 / "expected.json").read_text())


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_format_1_loads_and_resumes(script, format1, monkeypatch):
    monkeypatch.setattr("rmt_lm.start_tokens", lambda _: [])  # the first release's texts had none
    expected, saved = format1[script], tiny.checkpoint(script)
    loaded = importlib.import_module(script).load(script)[0]
    assert saved["format"] == 1
    assert all(any(torch.equal(t, w) for w in loaded.parameters()) for t in saved["model"].values())
    tiny.main(script, "--eval_only --device cpu --out", script)
    assert tiny.results(script)["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-3)
    tiny.main(script, expected["flags"])
    tolerance = 5e-3 if script == "moe_sft" else 1e-3  # NF4's kernels round otherwise on another CPU
    assert tiny.column(script, "loss") == pytest.approx(expected["losses"], rel=tolerance)


def test_a_format_1_export_loads(format1):
    exported, trained = (importlib.import_module("moe_sft").load(path)[0] for path in ("moe_sft/export", "moe_sft"))
    torch.testing.assert_close(*(model(torch.arange(9)[None]).logits for model in (exported, trained)))


@pytest.mark.parametrize("release", ["174f21b", "dee39e3"])
@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_a_finished_demo_is_scored_continued_and_exported(release, script, format1, tmp_path, monkeypatch):
    if release == "174f21b":  # its --eval_examples took the first rows
        monkeypatch.setattr("prompt_t5_ddp.mixed_sample", lambda _, examples, most: examples[:most])
    out = shutil.copytree(tiny.ROOT / "tests" / "releases" / release / script, tmp_path / "demo")
    module, results = importlib.import_module(script), tiny.results(out)
    scored = module.main(["--eval_only", "--device", "cpu", "--out", str(out)])
    assert {name: scored[name] for name in results} == pytest.approx(results, rel=1e-3)
    tiny.main(script, "--steps 3 --device cpu --out", out)
    assert tiny.checkpoint(out)["step"] == 3
    tiny.main(script, "--out", out, "--export", tmp_path / "export")
    assert "`val_loss`" in (tmp_path / "export" / "README.md").read_text()


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_an_earlier_export_opens_with_its_trained_weights(script, format1):
    run, load = tiny.ROOT / "tests" / "releases" / "dee39e3" / script, importlib.import_module(script).load
    exported, trained = load(f"{run}-export")[0], load(run)[0]
    if script == "moe_sft":
        torch.testing.assert_close(*(model(torch.arange(9)[None]).logits for model in (exported, trained)))
    else:
        torch.testing.assert_close(exported.state_dict(), trained.state_dict())


@pytest.mark.parametrize("name", COMMANDS)
def test_the_latest_releases_runs_resume_score_generate_and_export(name, format1, capsys, monkeypatch):
    cost = rmt_lm.Association.cost_of_writing  # that release's noise only pushed up, and wasn't in the cost
    monkeypatch.setattr(rmt_lm.Association, "PUSH", 1.0)
    monkeypatch.setattr(rmt_lm.Association, "cost_of_writing", lambda self, m, noise: cost(self, m, 0.0))
    script, flags = COMMANDS[name].values()
    results = tiny.results(name)
    tiny.main(script, flags, "--out", f"{name}-stopped")
    assert "chosen anew" not in capsys.readouterr().err
    tolerance = 5e-3 if name == "swiglu" else 1e-3
    assert tiny.column(f"{name}-stopped", "loss") == pytest.approx(tiny.column(name, "loss"), rel=tolerance)
    scored = tiny.main(script, "--eval_only --device cpu --out", name)
    assert scored.keys() >= results.keys() and scored["val_loss"] == pytest.approx(results["val_loss"], rel=tolerance)

    Path("in.txt").write_text("red dog\n")
    tiny.main(script, "--out", name, "--export again")
    outputs = set()
    for run in (name, f"{name}-export", "again"):
        tiny.main(script, "--device cpu --generate in.txt --out", run)
        outputs.add(capsys.readouterr().out)
    assert len(outputs) == 1 and outputs != {""}
    if script == "moe_sft":
        models = [importlib.import_module(script).load(path)[0] for path in (name, f"{name}/export")]
        torch.testing.assert_close(*(model(torch.arange(9)[None]).logits for model in models))


def test_an_earlier_releases_run_refuses_other_data(format1, tmp_path):
    other = tiny.write_data(tmp_path / "other", "seq2seq_pretrain", seed=1)
    with pytest.raises(SystemExit, match="is not what .* was trained on"):
        tiny.main("seq2seq_pretrain", "--out seq2seq_pretrain --steps 9 --data", other)


def test_a_run_whose_examples_have_changed_trains_on_but_not_with_its_hold_out(format1, lab):
    chats = Path("records/chats.jsonl")
    chats.write_text(chats.read_text().split("\n", 1)[1])
    with pytest.raises(SystemExit, match="name the data to score with --val_data"):
        tiny.main("moe_sft", "--out adapter-stopped")
    tiny.main("moe_sft", "--out adapter-stopped --val_data", lab.data("moe_sft"))
    assert tiny.checkpoint("adapter-stopped")["step"] == 6


def test_the_wheel_installs_and_runs_elsewhere(lab, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(tiny.ROOT, source, ignore=shutil.ignore_patterns(".*", "out", "build", "tests", "*env"))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    assert sorted(path.stem for path in site.glob("*.py")) == sorted(["common", "readers", *tiny.SCRIPTS])
    job = processes.torchrun("-m", "rmt_lm", *lab.command("rmt_lm", tmp_path / "run"), ranks=1, cwd=site)
    log = job.communicate(timeout=200)[1]
    assert job.returncode == 0 and tiny.checkpoint(tmp_path / "run")["step"] == 6, log
