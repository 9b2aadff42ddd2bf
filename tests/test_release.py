"""What a release promises: it installs, its names stay, and what earlier releases wrote still opens.

released_names.txt has every top-level name and method of each release, with its parameters: `=` marks a default.

format1/ holds a run of each script, stopped after 2 of 4 updates, with its base model and data. expected.json has its
flags, its validation loss, and the losses that an unbroken run went on to. Never write these files anew.
releases/ holds each release's four demos, finished on those base models, and their exports, less the saved source.
"""

import importlib
import inspect
import json
import operator
import re
import shutil
import subprocess
import sys

import processes
import pytest
import tiny
import torch

FORMAT1 = tiny.ROOT / "tests" / "format1"


@pytest.fixture
def format1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT1, tmp_path / "format1"))
    for script in tiny.SCRIPTS:
        monkeypatch.setattr(f"{script}.place", str)  # these runs name their models by relative paths
    return json.loads((FORMAT1 / "expected.json").read_text())


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_format_1_loads_and_resumes(script, format1):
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
def test_a_finished_demo_is_scored_continued_and_exported(release, script, format1, tmp_path):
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


@pytest.mark.parametrize("file", ["common", *tiny.SCRIPTS])
def test_every_released_name_is_where_it_was_and_takes_what_it_took(file):
    listed = (tiny.ROOT / "tests" / "released_names.txt").read_text()
    lines = re.findall(rf"^{file}\.([\w.]+)(\(.*\))?$", listed, re.M)
    starred = {}
    exec(f"from {file} import *", starred)
    assert len(lines) > 50
    for name, parameters in lines:
        found = operator.attrgetter(name)(importlib.import_module(file))
        assert name.split(".")[0] in starred
        if parameters:
            old = [word for word in parameters[1:-1].split() if word[0] != "*"]
            signature = inspect.signature(found)
            named = [p.name for p in signature.parameters.values() if p.kind is not p.VAR_POSITIONAL]
            assert [word.rstrip("=") for word in old] == named[: len(old)], name
            signature.bind(*(word for word in old if word[-1] != "="))
            assert all(word in str(signature) for word in re.findall(r"\*+\w+", parameters)), name


def test_imports_go_one_way():
    for file in [tiny.ROOT / "common.py", *tiny.ROOT.glob("nanokit/**/*.py")]:
        assert not re.search(rf"^\s*(import|from) ({'|'.join(tiny.SCRIPTS)})\b", file.read_text(), re.M), file


def test_a_lone_script_says_what_is_missing(tmp_path):
    script = shutil.copy(tiny.ROOT / "rmt_lm.py", tmp_path)
    hide_ours = "import runpy, sys; sys.modules['nanokit'] = None; runpy.run_path(sys.argv[1])"
    job = subprocess.run([sys.executable, "-c", hide_ours, script], cwd=tmp_path, capture_output=True, text=True)
    assert job.returncode == 1 and job.stderr.startswith("error: common.py or nanokit/ is missing")


def test_the_wheel_installs_and_runs_elsewhere(lab, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(tiny.ROOT, source, ignore=shutil.ignore_patterns(".*", "out", "build", "tests", "*env"))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    assert sorted(path.stem for path in site.glob("*.py")) == sorted(["common", *tiny.SCRIPTS])
    job = processes.torchrun("-m", "rmt_lm", *lab.command("rmt_lm", tmp_path / "run"), ranks=1, cwd=site)
    log = job.communicate(timeout=200)[1]
    assert job.returncode == 0 and tiny.checkpoint(tmp_path / "run")["step"] == 6, log
