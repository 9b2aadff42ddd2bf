"""What a release promises: it installs, and what earlier releases wrote still opens.

format1/ holds a run of each script, stopped after 2 of 4 updates, with its base model and data. expected.json has its
flags, its validation loss, and the losses that an unbroken run went on to. Never write these files anew.
releases/ holds each release's four demos, finished on those base models, and their exports, less the saved source.
From a972e50 on it holds the runs of commands.json: each finished, stopped after 3 of 6 updates, and exported.
Nothing is patched here: each test shows what a user gets.
"""

import ast
import importlib
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import processes
import pytest
import tiny
import torch

import common

FORMAT1 = tiny.ROOT / "tests" / "format1"
RELEASES = tiny.ROOT / "tests" / "releases"
COMMANDS = {
    name: json.loads((RELEASES / name / "commands.json").read_text()) for name in ("a972e50", "9a763f3", "4b16813")
}
OF_EXAMPLE = ["associative", "questions"]
JOIN = ["first", "second", "joined"]
STORED = [(release, name) for release in COMMANDS for name in COMMANDS[release] if name not in JOIN]


@pytest.fixture
def format1(tmp_path, monkeypatch):
    """Those runs name their models and data by relative paths."""
    monkeypatch.chdir(shutil.copytree(FORMAT1, tmp_path / "format1"))
    return json.loads((FORMAT1 / "expected.json").read_text())


def moved_paths(run):
    """The flags that say where a run's base and data are now. Most were trained in /srv/project."""
    stored = json.loads(Path(run, "config.json").read_text())["args"]
    moved = {name: path for name, path in stored.items() if str(path).startswith("/srv/project/")}
    return [f"--{name} {path.removeprefix('/srv/project/')}" for name, path in moved.items()]


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_format_1_loads_and_resumes(script, format1):
    expected, saved = format1[script], tiny.checkpoint(script)
    loaded, tokenizer = importlib.import_module(script).load(script)
    assert saved["format"] == 1
    assert all(any(torch.equal(t, w) for w in loaded.parameters()) for t in saved["model"].values())

    as_then = []
    if script == "rmt_lm":  # today a text gets a start token, so the tokens that it scored are given ready
        tokens = tokenizer.encode(Path("data/rmt_lm/valid.txt").read_text(), add_special_tokens=False)
        as_then = ["--data", tiny.write_jsonl(Path("tokens.jsonl"), [dict(input_ids=tokens)])]
    scored = tiny.main(script, "--eval_only --device cpu --out", script, *as_then)
    assert scored["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-3)

    tiny.main(script, "--steps 4 --device cpu --out", script)
    tolerance = dict(moe_sft=5e-3, rmt_lm=0.05).get(script, 1e-3)  # NF4 rounds by the CPU, and RMT's windows have moved
    assert tiny.column(script, "loss") == pytest.approx(expected["losses"], rel=tolerance)


def test_a_format_1_export_loads(format1):
    exported, trained = (importlib.import_module("moe_sft").load(path)[0] for path in ("moe_sft/export", "moe_sft"))
    torch.testing.assert_close(*(model(torch.arange(9)[None]).logits for model in (exported, trained)))


@pytest.mark.parametrize("release", ["174f21b", "dee39e3"])
@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_a_finished_demo_is_scored_continued_and_exported(release, script, format1, tmp_path):
    out = shutil.copytree(RELEASES / release / script, tmp_path / "demo")
    module, results = importlib.import_module(script), tiny.results(out)
    as_then = []
    if (release, script) == ("174f21b", "prompt_t5_ddp"):  # its --eval_examples took the first rows
        as_then = ["--data", tiny.write_jsonl(tmp_path / "first.jsonl", module.demo_splits()["val"][:6])]
    scored = tiny.main(script, "--eval_only --device cpu --out", out, *as_then)
    assert {name: scored[name] for name in results} == pytest.approx(results, rel=1e-3)
    tiny.main(script, "--steps 3 --device cpu --out", out)
    assert tiny.checkpoint(out)["step"] == 3
    tiny.main(script, "--out", out, "--export", tmp_path / "export")
    assert "`val_loss`" in (tmp_path / "export" / "README.md").read_text()


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_an_earlier_export_opens_with_its_trained_weights(script, format1):
    run, load = RELEASES / "dee39e3" / script, importlib.import_module(script).load
    exported, trained = load(f"{run}-export")[0], load(run)[0]
    if script == "moe_sft":
        torch.testing.assert_close(*(model(torch.arange(9)[None]).logits for model in (exported, trained)))
    else:
        torch.testing.assert_close(exported.state_dict(), trained.state_dict())


@pytest.mark.parametrize("release, name", STORED)
def test_stored_runs_resume_score_generate_and_export(release, name, format1, capsys):
    shutil.copytree(RELEASES / "a972e50/records", "records")  # all releases read these
    shutil.copytree(RELEASES / release, ".", dirs_exist_ok=True)
    script = "rmt_qa" if name in OF_EXAMPLE else COMMANDS[release][name]["script"]
    moved = moved_paths(name)
    base = [flag for flag in moved if flag.startswith("--model")]
    results, losses = tiny.results(name), tiny.column(name, "loss")
    tolerance = 5e-3 if name == "swiglu" else 1e-3
    # --eval_only would score moved data whole. A finished run's own command trains nothing, and scores its hold-out.
    scored = tiny.main(script, "--device cpu --out", name, *(moved or ["--eval_only"]))
    assert scored.keys() >= results.keys() and scored["val_loss"] == pytest.approx(results["val_loss"], rel=tolerance)

    stopped_at = tiny.checkpoint(f"{name}-stopped")["step"]
    tiny.main(script, "--device cpu --out", f"{name}-stopped", *moved)
    warnings = capsys.readouterr().err
    assert "chosen anew" not in warnings
    assert ("doesn't have" in warnings) == (name == "questions")
    if name == "associative":  # it trains on with today's noise and cost of writing, as CHANGELOG.md says
        tolerance = 0.05 if release == "a972e50" else 5e-3
    resumed = tiny.column(f"{name}-stopped", "loss")
    same = stopped_at if name == "questions" else None  # it trains on without --focus and --spaced
    assert len(resumed) == len(losses) and resumed[:same] == pytest.approx(losses[:same], rel=tolerance)

    Path("in.txt").write_text("red dog\n")
    tiny.main(script, "--out", name, "--export again", *base)
    outputs = set()
    for run in (name, f"{name}-export", "again"):
        needs_base = run == name or script == "prompt_t5_ddp"
        tiny.main(script, "--device cpu --generate in.txt --out", run, *(base if needs_base else []))
        outputs.add(capsys.readouterr().out)
    assert len(outputs) == 1 and outputs != {""}
    if script == "moe_sft":
        paths = name, f"{name}/export"
        models = [importlib.import_module(script).load(path, model="llama")[0] for path in paths]
        torch.testing.assert_close(*(model(torch.arange(9)[None]).logits for model in models))


def test_a_stored_join_opens_and_stored_skills_join(format1, capsys):
    shutil.copytree(RELEASES / "9a763f3", ".", dirs_exist_ok=True)
    moved, results = [*moved_paths("joined"), "--device cpu"], tiny.results("joined")
    requests = "--requests records/first.jsonl records/second.jsonl"
    assert tiny.main("moe_skills", "--eval_only --out joined", *moved) and "with --requests" in capsys.readouterr().err
    assert tiny.main("moe_skills", "--out joined", *moved, requests)["val_loss"] == pytest.approx(
        results["val_other_loss"]
    )
    tiny.main("moe_skills", "--out joined --model llama --export again")
    load = importlib.import_module("moe_skills").load
    models = [load(path, model="llama")[0] for path in ("joined", "joined/export")]
    models += [load(path)[0] for path in ("joined-export", "again")]
    for model in models[1:]:
        torch.testing.assert_close(
            *(one(torch.arange(9)[None]).logits for one in (model, models[0])), atol=1e-4, rtol=0
        )

    anew = ["--experts_from first-export second --steps 2 --out anew", *moved]
    for command in (["--out joined-stopped", *moved], anew):
        with pytest.raises(SystemExit, match="name a file for each skill with --requests"):
            tiny.main("moe_skills", *command)
        assert "val_second_loss_later" in tiny.main("moe_skills", *command, requests)
    old, new = (tiny.checkpoint(run)["model"]["lm.experts.0.up"] for run in ("joined", "anew"))
    torch.testing.assert_close(new, old)


@pytest.mark.parametrize("name", ["plain", "questions", "joined"])
def test_an_example_opens_what_its_script_stored_and_the_script_names_the_command(name, format1):
    for release in ("a972e50", "9a763f3"):
        shutil.copytree(RELEASES / release / "records", "records", dirs_exist_ok=True)
    shutil.copytree(RELEASES / "4b16813", ".", dirs_exist_ok=True)
    script = COMMANDS["4b16813"][name]["script"]
    example = dict(rmt_lm="rmt_qa", moe_sft="moe_skills")[script]
    words = tiny.split(["--device cpu --out", f"{name}-stopped", *moved_paths(name)])
    if name == "plain":
        saved = common.read_checkpoint("plain-stopped/last.pt")
        assert not saved["also"] and not saved["args"].keys() & {"hurry", "filler", "question", "key_width"}
    else:
        with pytest.raises(SystemExit, match=f"run `torchrun .*examples/{example}.py") as refusal:
            tiny.main(script, *words)
        assert shlex.split(str(refusal.value).split("`")[1])[2:] == words
        with pytest.raises(common.UserError, match=f"{example}.load"):
            importlib.import_module(script).load(name, model="llama")
    stored, results = tiny.results(name), tiny.main(example, *words)
    tolerance = 1e-3 if name == "plain" else 0.1  # the others go on with today's recipes, as CHANGELOG.md says
    losses = {key: value for key, value in stored.items() if "loss" in key}
    assert results.keys() >= stored.keys() and {key: results[key] for key in losses} == pytest.approx(losses, tolerance)
    tiny.main(example, "--out", name, "--model llama --export again")
    assert "`val_loss`" in Path("again/README.md").read_text()
    importlib.import_module(example).load(f"{name}-export")


def test_stored_skills_join_with_the_requests_that_they_kept(format1):
    shutil.copytree(RELEASES / "9a763f3/records", "records")
    shutil.copytree(RELEASES / "4b16813", ".", dirs_exist_ok=True)
    results = tiny.main("moe_skills", COMMANDS["4b16813"]["joined"]["flags"], "--model llama --out anew")
    assert results["val_first_loss_alone"] == pytest.approx(tiny.results("joined")["val_first_loss_alone"], rel=1e-3)


def test_an_earlier_releases_run_refuses_other_data(format1, tmp_path):
    other = tiny.write_data(tmp_path / "other", "seq2seq_pretrain", seed=1)
    with pytest.raises(SystemExit, match="is not what .* was trained on"):
        tiny.main("seq2seq_pretrain", "--out seq2seq_pretrain --steps 9 --data", other)


def test_a_run_whose_examples_have_changed_trains_on_but_not_with_its_hold_out(format1, lab):
    shutil.copytree(RELEASES / "a972e50", ".", dirs_exist_ok=True)
    chats = Path("records/chats.jsonl")
    chats.write_text(chats.read_text().split("\n", 1)[1])
    with pytest.raises(SystemExit, match="name the data to evaluate with --val_data"):
        tiny.main("moe_sft", "--out adapter-stopped")
    tiny.main("moe_sft", "--out adapter-stopped --val_data", lab.data("moe_sft"))
    assert tiny.checkpoint("adapter-stopped")["step"] == 6


def test_the_wheel_installs_and_a_copied_script_trains_among_a_users_files(lab, tmp_path, monkeypatch):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    shutil.copytree(tiny.ROOT, source, ignore=shutil.ignore_patterns(".*", "out", "build", "tests", "*env"))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    assert sorted(path.name for path in site.glob("*.py")) == sorted(path.name for path in tiny.ROOT.glob("*.py"))

    for name in ("runs/a.py", "exports/a.py", "models.py", "flags.py"):
        tiny.write_jsonl(home / name, []).write_text("raise SystemExit(3)")
    shutil.copy(site / "rmt_lm.py", home / "mine.py")
    monkeypatch.setenv("PYTHONPATH", str(site))
    job = processes.torchrun("mine.py", *lab.command("rmt_lm", "runs/one"), ranks=1, cwd=home)
    log = job.communicate(timeout=200)[1]
    assert job.returncode == 0 and tiny.checkpoint(home / "runs/one")["step"] == 6, log

    job = processes.torchrun("-m", "nano_examples.rmt_qa", *lab.command("rmt_qa", "runs/two"), ranks=1, cwd=home)
    log = job.communicate(timeout=200)[1]
    assert job.returncode == 0 and {"rmt_qa.py", "rmt_lm.py"} <= {path.name for path in home.glob("runs/two/*")}, log


def test_imports_go_one_way():
    order = ["common", "stock_models", "options", "run_folder", "readers"]
    for path in [*tiny.ROOT.glob("*.py"), *tiny.ROOT.glob("examples/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
        allowed = order[: order.index(path.stem)] if path.stem in order else order
        assert imported & {*order, *tiny.SCRIPTS, *tiny.EXAMPLES} <= {*allowed, tiny.EXAMPLES.get(path.stem)}, path.name
