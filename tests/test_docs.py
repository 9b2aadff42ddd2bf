"""The commands and worked changes in the README, the docs and the scripts' docstrings."""

import argparse
import importlib
import re
import shlex
from pathlib import Path

import pytest
import tiny
import torch

import common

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

    monkeypatch.setattr(common.Parser, "resolve", only_parse)
    found = [command for page in PAGES for command in commands(page)]
    assert len(found) > 30
    for script, flags in found:
        with pytest.raises(Parsed):
            importlib.import_module(script).parse_args(flags)


@pytest.mark.parametrize("script", tiny.SCRIPTS)
def test_the_readmes_commands_run_on_small_stand_ins(script, lab):
    stories = "".join(f'{{"input": "red {word}.", "question": "dog?", "target": "sun"}}\n' for word in tiny.WORDS)
    files = {"babi/qa1/train.jsonl": stories, "war_and_peace.txt": "Red dog sun. " * 900}
    files |= {f"multi30k/train.{suffix}": "\n".join(tiny.WORDS) for suffix in ("de", "en")}
    files |= {f"gsm8k_{split}.jsonl": f'{{"question": "{split}", "answer": "dog"}}\n' for split in ("train", "test")}
    files |= {
        "ag_news/train.csv": "text,label\ngood,world\nbad,sports\n",
        "ag_news/valid.csv": "text,label\nred,world\n",
    }
    for name, content in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(content)
    base = lab.command(script, "unused")[1]
    stand_in = dict(rmt_lm=["--tokenizer", base], seq2seq_pretrain=[]).get(script, ["--model", base])
    flags = next(flags for name, flags in commands(tiny.ROOT / "README.md") if name == script and "--data" in flags)
    tiny.main(script, *flags, *stand_in, "--steps 2")
    (out,) = Path("out").iterdir()
    assert tiny.results(out)["val_loss"] > 0 and out.name != script  # that folder is the demo's


@pytest.mark.parametrize("script, diff", HACKS, ids=[script for script, _ in HACKS])
def test_the_worked_changes_train_resume_and_load(script, diff, lab, tmp_path):
    hunks = [hunk.splitlines(True) for hunk in diff.split("@@\n")]
    changes = [["".join(line[1:] for line in hunk if line[0] == sign) for sign in "-+"] for hunk in hunks]
    hacked, flags = tiny.hack(script, tmp_path, *changes), ["--prompt_scale 2"] * ("prompt_scale" in diff)
    if "ag_news" in diff:
        data = tiny.write_jsonl(tmp_path / "news.jsonl", [dict(text=f"red {i}", label=i % 4) for i in range(20)])
        flags = ["--datasets news --data", data]
    for name, steps in [("whole", 6), ("parts", 3), ("parts", 6)]:
        results = hacked.main(lab.command(script, tmp_path / name, *flags, f"--steps {steps}"))
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    if "memory_norm" in diff:
        norm = common.read_checkpoint(tmp_path / "whole" / "last.pt")["model"]["memory"].norm().item()
        assert tiny.column(tmp_path / "whole", "memory_norm")[-1] == pytest.approx(norm)
    else:
        assert tiny.column(tmp_path / "whole", "loss") != tiny.column(lab.run(script, tmp_path / "plain"), "loss")
    if "mixer" in diff:
        groups = common.read_checkpoint(tmp_path / "whole" / "last.pt")["optimizer"]["param_groups"]
        assert (groups[0]["scale"], len(groups[0]["params"])) == (100, 2)  # the memory tokens and the gate alone
    assert "ag_news" not in diff or "train_f1" in results
    loaded = hacked.load(tmp_path / "whole")[0]
    saved = common.read_checkpoint(tmp_path / "whole")["model"]
    assert all(any(torch.equal(t, own) for own in loaded.state_dict().values()) for t in saved.values())
