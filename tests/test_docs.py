"""The commands in the README, the docs and the scripts' docstrings."""

import argparse
import importlib
import re
import shlex
from pathlib import Path

import pytest
import tiny

import options

PAGES = [tiny.ROOT / "README.md", *tiny.ROOT.glob("docs/*.md"), *map(tiny.path_of, [*tiny.SCRIPTS, *tiny.EXAMPLES])]


def commands(page):
    lines = re.findall(r"^ *(?:exec )?torchrun .*?(\w+)\.py([^#>&'\n]*)", re.sub(r"\\+\n", " ", page.read_text()), re.M)
    return [(script, shlex.split(flags)) for script, flags in lines]


def test_every_command_has_real_flags_and_values(monkeypatch):
    class Parsed(Exception):
        pass

    def only_parse(parser, argv, *rest):
        argparse.ArgumentParser.parse_args(parser, argv)
        raise Parsed

    monkeypatch.setattr(options.Parser, "resolve", only_parse)
    found = [command for page in PAGES for command in commands(page)]
    assert len(found) > 30
    for script, flags in found:
        with pytest.raises(Parsed):
            importlib.import_module(script).parse_args(flags)


@pytest.mark.parametrize("script", [*tiny.SCRIPTS, "rmt_qa"])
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
    stand_in = dict(rmt_qa=["--tokenizer", base], seq2seq_pretrain=[]).get(script, ["--model", base])
    flags = next(flags for name, flags in commands(tiny.ROOT / "README.md") if name == script and "--data" in flags)
    tiny.main(script, *flags, *stand_in, "--steps 2")
    (out,) = Path("out").iterdir()
    assert tiny.results(out)["val_loss"] > 0 and out.name != script  # that folder is the demo's
