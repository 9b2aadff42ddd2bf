"""Runs, exports and hold-outs are known by what they are, and survive a kill at a bad time."""

import contextlib
import importlib
import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch

from nanokit import folder

each_script = pytest.mark.parametrize("script", tiny.SCRIPTS)
ONE = "seq2seq_pretrain"  # for what nanokit does alike for all four


def export(script, out, target):
    tiny.main(script, "--out", out, "--export", target)
    return Path(target)


def stopping_at(script, tmp_path, step):
    return tiny.hack(script, tmp_path, ("stop = interrupted()", f"stop = step == {step}"))


def test_another_run_in_the_same_folder_doesnt_replace_an_export(lab, tmp_path):
    target = export(ONE, lab.run(ONE, tmp_path / "run", "--steps 1"), tmp_path / "v1")
    export(ONE, (tmp_path / "run").rename(tmp_path / "moved"), target)  # it is still the same run
    with pytest.raises(SystemExit, match="this run didn't write"):
        export(ONE, lab.run(ONE, tmp_path / "run", "--steps 1"), target)


def test_of_two_runs_that_export_at_once_one_is_refused(lab, tmp_path, monkeypatch):
    first, second = (lab.run(ONE, tmp_path / f"run{steps}", f"--steps {steps}") for steps in (1, 2))
    own = folder.Folder.export

    @contextlib.contextmanager
    def overtaken(self):
        monkeypatch.undo()
        with own(self) as partial:
            yield partial
            shutil.copytree(theirs, tmp_path / "export")

    theirs = export(ONE, second, tmp_path / "theirs")
    monkeypatch.setattr(folder.Folder, "export", overtaken)
    with pytest.raises(SystemExit, match="this run didn't write"):
        export(ONE, first, tmp_path / "export")
    assert json.loads((tmp_path / "export/run.json").read_text())["step"] == 2


@each_script
def test_a_hold_out_is_known_by_its_data(script, lab, tmp_path):
    data = tiny.write_data(tmp_path / "data", script, train=30)
    next(data.glob("valid.*")).unlink()
    out = lab.run(script, tmp_path / "run", "--steps 1 --data", data)
    trained, data = tiny.results(out)["val_loss"], data.rename(tmp_path / "renamed")
    tiny.main(script, "--eval_only --out", out, "--data", data)
    assert tiny.results(out)["val_loss"] == pytest.approx(trained)
    (train,) = data.iterdir()
    train.write_text(train.read_text() * 2)
    with pytest.raises(SystemExit, match="has changed since training"):
        tiny.main(script, "--eval_only --out", out, "--data", data)


def test_a_readme_never_has_an_earlier_runs_scores(lab, tmp_path):
    out = lab.run(ONE, tmp_path / "run", "--steps 2")
    (out / "last.pt").unlink()
    stopping_at(ONE, tmp_path, 2).main(lab.command(ONE, out, "--seed 1"))
    assert "were not evaluated" in (export(ONE, out, tmp_path / "export") / "README.md").read_text()


@each_script
def test_out_alone_never_starts_the_demo_in_a_killed_run(script, lab, tmp_path):
    (lab.run(script, tmp_path, "--steps 1") / "last.pt").unlink()
    with pytest.raises(SystemExit, match=f"no last.pt to go on from: run `{script}.py --model"):
        tiny.main(script, "--out", tmp_path)


def test_nor_in_one_that_was_killed_while_it_read_its_data(lab, tmp_path, monkeypatch):
    def killed(*args):
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(f"{ONE}.load_data", killed)
        lab.run(ONE, tmp_path / "run")
    with pytest.raises(SystemExit, match="no last.pt to go on from"):
        tiny.main(ONE, "--out", tmp_path / "killed")


def test_a_branch_doesnt_replace_its_parents_export(lab, tmp_path):
    parent = lab.run(ONE, tmp_path / "parent", "--steps 1")
    target = export(ONE, parent, tmp_path / "v1")
    with pytest.raises(SystemExit, match="this run didn't write"):
        export(ONE, lab.run(ONE, tmp_path / "branch", "--steps 2 --resume", parent / "last.pt"), target)


def test_a_kill_while_an_export_is_replaced_or_a_score_is_written(lab, tmp_path, monkeypatch):
    out = lab.run(ONE, tmp_path / "run", "--steps 1")
    target, remove = export(ONE, out, tmp_path / "export"), shutil.rmtree

    def dies_halfway(path, **options):
        if Path(path, "run.json").exists():
            Path(path, "run.json").unlink()
            raise KeyboardInterrupt
        remove(path, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(shutil, "rmtree", dies_halfway)
        export(ONE, out, target)
    assert (export(ONE, out, target) / "run.json").exists()

    with open(out / "evaluations.jsonl", "a") as file:
        file.write('{"comma')
    tiny.main(ONE, "--eval_only --out", out)
    assert json.loads((out / "evaluations.jsonl").read_text().splitlines()[-1])["results"] == tiny.results(out)


def test_our_own_files_are_never_in_the_way(lab, tmp_path):
    out = lab.run("rmt_lm", tmp_path, "--steps 1")
    tiny.main("rmt_lm", "--eval_only --out", export("rmt_lm", out, out / "export"), "--data", lab.data("rmt_lm"))
    assert tiny.checkpoint(lab.run("rmt_lm", out, "--steps 2"))["step"] == 2
    assert json.loads((export("rmt_lm", out, out / "export") / "run.json").read_text())["step"] == 2


def test_a_snapshot_is_exported_and_loaded_as_its_average(lab, tmp_path):
    out = tmp_path / "run"
    stopping_at(ONE, tmp_path, 4).main(lab.command(ONE, out, "--average 1"))
    saved, load = tiny.checkpoint(out), importlib.import_module(ONE).load
    assert not torch.equal(saved["also"]["mean 0"], next(iter(saved["model"].values())))
    for path in (out, export(ONE, out, tmp_path / "export")):
        torch.testing.assert_close(list(load(path)[0].parameters()), list(saved["also"].values()))


def test_a_frozen_parameter_of_ones_own_is_saved(lab, tmp_path):
    line = "        P = args.dec_prompt_tokens\n"
    hacked = tiny.hack("prompt_t5_ddp", tmp_path, (line, "        self.factors[1].requires_grad_(False)\n" + line))
    hacked.main(lab.command("prompt_t5_ddp", tmp_path / "run", "--steps 1"))
    assert torch.equal(*(hacked.load(tmp_path / "run")[0].encoder_prompt() for _ in range(2)))


def test_an_export_has_the_script_that_trained_and_another_gets_a_warning(lab, tmp_path, capsys):
    hacked = tiny.hack("rmt_lm", tmp_path, ("self.gate * normalised", "self.gate * normalised / 2"))
    hacked.main(lab.command("rmt_lm", tmp_path / "run", "--steps 1"))
    target = export("rmt_lm", tmp_path / "run", tmp_path / "export")
    assert "normalised / 2" in (target / "rmt_lm.py").read_text()
    for module, warned in ((hacked, False), (importlib.import_module("rmt_lm"), True)):
        capsys.readouterr()
        module.load(target)
        assert ("which differs from" in capsys.readouterr().err) == warned


def test_starting_from_a_merged_moe_says_how_its_base_is_loaded(lab, tmp_path, capsys):
    target = export("moe_sft", lab.run("moe_sft", tmp_path / "run", "--steps 1 --bits 4"), tmp_path / "export")
    tiny.main("moe_sft", "--steps 1 --init_from", target, "--data", lab.data("moe_sft"), "--out", tmp_path / "next")
    assert "is loaded with --bits 0" in capsys.readouterr().err


def test_data_given_twice_is_named(lab, tmp_path, capsys):
    lab.run(ONE, tmp_path, "--steps 1 --data", lab.data(ONE))
    assert "--data is given more than once" in capsys.readouterr().err


def test_backticks_in_a_prefix_dont_break_the_readme(lab, tmp_path):
    importlib.import_module(ONE).main([*lab.command(ONE, tmp_path, "--steps 1"), "--source_prefix", "a `b`\n```\n"])
    readme = (tmp_path / "export" / "README.md").read_text()
    assert readme.count("```") == 2
    assert eval(re.search(r"after the prefix `(.*?)`\.", readme)[1]) == "a `b`\n```\n"


@each_script
def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(script, lab, tmp_path):
    family = "t5" if "t5" in lab.command(script, "unused")[1][-2:] else "llama"
    with pytest.raises(SystemExit, match="more than the model's 270"):
        lab.run(script, tmp_path, "--model", lab.model(family, vocab_size=270))


@each_script
def test_a_peft_adapter_as_the_model_is_named(script, lab, tmp_path):
    adapter = tiny.write_jsonl(tmp_path / "adapter" / "adapter_config.json", [dict(peft_type="LORA")]).parent
    with pytest.raises(SystemExit, match="it is a peft adapter"):
        lab.run(script, tmp_path / "run", "--model", adapter)
