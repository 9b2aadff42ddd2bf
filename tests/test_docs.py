"""The commands and worked changes in the README, the docs and the scripts' docstrings."""

import argparse
import importlib
import re
import shlex
from unittest import mock

import pytest
import tiny

from nanokit.flags import Parser
from nanokit.prepare.tasks import TASKS

PAGES = [tiny.ROOT / "README.md", *tiny.ROOT.glob("docs/*.md"), *(tiny.ROOT / f"{name}.py" for name in tiny.SCRIPTS)]
HACKS = re.findall(r"```diff (\w+)\.py\n(.*?)```", (tiny.ROOT / "docs" / "hacking.md").read_text(), re.S)


def commands(page):
    lines = re.findall(r"^ *(?:srun )?torchrun .*?(\w+)\.py([^#>&\n]*)", page.read_text().replace("\\\n", " "), re.M)
    return [(script, shlex.split(flags)) for script, flags in lines]


def test_every_command_has_real_flags_and_values(monkeypatch):
    class Parsed(Exception):
        pass

    def only_parse(parser, argv, *rest):
        argparse.ArgumentParser.parse_args(parser, argv)
        raise Parsed

    monkeypatch.setattr(Parser, "resolve", only_parse)
    found = [command for page in PAGES for command in commands(page)]
    assert len(found) > 30
    for script, flags in found:
        with pytest.raises(Parsed):
            importlib.import_module(script).parse_args(flags)


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_the_readmes_commands_run_on_small_stand_ins(script, lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {f"wikitext-2/wiki.{split}.raw": "red dog sun\n" * 200 for split in ("train", "valid")}
    files |= {f"multi30k/train.{suffix}": "red dog\n" * 9 for suffix in ("de", "en")}
    files |= {f"gsm8k_{split}.jsonl": '{"question": "red", "answer": "dog"}\n' for split in ("train", "test")}
    files |= {f"glue/SST-2/{split}.tsv": "sentence\tlabel\ngood\t1\nbad\t0\n" for split in ("train", "dev")}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    model = lab.command(script, "unused")[:2] if script != "seq2seq_pretrain" else []
    tiny.main(script, *dict(commands(tiny.ROOT / "README.md"))[script], *model, "--steps 2")
    (out,) = (tmp_path / "out").iterdir()
    assert tiny.results(out)["val_loss"] > 0 and out.name != script  # that folder is the demo's


@mock.patch.dict(TASKS)
@pytest.mark.parametrize("script, diff", HACKS, ids=[script for script, _ in HACKS])
def test_the_worked_changes_train_resume_and_load(script, diff, lab, tmp_path):
    hunks = [hunk.splitlines(True) for hunk in diff.split("@@\n")]
    changes = [["".join(line[1:] for line in hunk if line[0] == sign) for sign in "-+"] for hunk in hunks]
    hacked, flags = tiny.hack(script, tmp_path, *changes), ["--prompt_scale 2"] * ("prompt_scale" in diff)
    if "ag_news" in diff:
        data = tiny.write_jsonl(tmp_path / "news.jsonl", [dict(text="red", label=i % 4) for i in range(20)])
        flags = ["--datasets news --data", data]
    for name, steps in [("whole", 6), ("parts", 3), ("parts", 6)]:
        results = hacked.main(lab.command(script, tmp_path / name, *flags, f"--steps {steps}"))
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert tiny.column(tmp_path / "whole", "loss") != tiny.column(lab.run(script, tmp_path / "plain"), "loss")
    assert "ag_news" not in diff or "val_f1" in results
    assert not hacked.load(tmp_path / "whole")[0].training
