"""An example builds on its script as a user's own file would, and the script sends its users there."""

import importlib
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import tiny

import options

each_example = pytest.mark.parametrize("example, script", tiny.EXAMPLES.items())
EDITS = dict(rmt_lm=("0.1 * scale", "0.2 * scale"), moe_sft=("F.gelu(inner)", "F.relu(inner)"))


def command(example, lab, out, *flags):
    return lab.command(example, out, "--steps 2", *["--num_experts 1 --lora_r 0"] * (example == "moe_skills"), *flags)


@each_example
def test_an_edit_of_the_script_counts_for_its_example(example, script, lab, tmp_path, capsys, monkeypatch):
    out = tmp_path / "run"
    tiny.main(example, *command(example, lab, out))
    tiny.main(example, "--out", out, "--export", tmp_path / "export")
    for folder in (out, tmp_path / "export"):
        assert {path.name for path in folder.glob("*.py")} == {f"{example}.py", f"{script}.py", *options.SHARED_FILES}

    monkeypatch.setitem(sys.modules, script, tiny.hack(script, tmp_path, EDITS[script]))
    copy = tiny.hack(example, tmp_path)
    with pytest.raises(SystemExit, match="the source was edited"):
        copy.main(command(example, lab, out, "--steps 3"))
    capsys.readouterr()
    copy.main(command(example, lab, out, "--restart"))
    assert "tokenising" in capsys.readouterr().err and EDITS[script][1] in (out / f"{script}.py").read_text()


@each_example
def test_an_example_trains_on_from_its_scripts_run(example, script, lab, tmp_path, capsys):
    whole, parts = lab.run(script, tmp_path / "whole"), lab.run(script, tmp_path / "parts", "--steps 3")
    tiny.main(example, "--out", parts, "--export", tmp_path / "export")
    assert "`val_loss`" in (tmp_path / "export/README.md").read_text()
    tiny.main(example, "--device cpu --steps 6 --out", parts)
    tiny.assert_same_weights(whole, parts)
    assert "warning: the source" not in capsys.readouterr().err
    with pytest.raises(SystemExit, match=f"examples/{example}.py --eval_only"):
        tiny.main(script, "--eval_only --out", parts)


@pytest.mark.parametrize(
    "flags",
    [
        "--memory=associative",
        "--key_width 4 --memory associative",
        "--data asked.jsonl",
        "--generate asked.jsonl",
        "--init_from first",
    ],
)
def test_the_script_stops_with_a_command_that_works(flags, lab):
    tiny.write_jsonl(Path("asked.jsonl"), [dict(input=f"{word}.", question="red?", target="a") for word in tiny.WORDS])
    if "first" in flags:
        lab.run("rmt_qa", "first", "--steps 1 --memory associative")
    with pytest.raises(SystemExit, match="run `torchrun") as refusal:
        lab.run("rmt_lm", "run", "--steps 1 --max_new_tokens 2", flags)
    _, path, *words = shlex.split(str(refusal.value).split("`")[1])
    assert Path(path).samefile(tiny.path_of("rmt_qa"))
    assert importlib.import_module("rmt_qa").main(words) or "--generate" in words


def test_with_no_model_the_question_example_is_the_tiny_recipe():
    parse_args = importlib.import_module("rmt_qa").parse_args
    released = "--model_cfg tiny --tokenizer openai-community/gpt2 --memory associative --data qa1"
    assert parse_args(["--data", "qa1"]) == parse_args(released.split())
    assert parse_args("--data qa1 --model gpt2".split()).memory == "gated"


def test_the_script_still_trains_a_skill_that_joins(lab, tmp_path):
    flags = ["--model", lab.model("llama"), "--data", lab.data("moe_sft"), "--device cpu --steps 2 --max_new_tokens 2"]
    tiny.main("moe_skills", *flags, "--out a")
    tiny.main("moe_sft", *flags, "--expert swiglu --num_experts 1 --lora_r 0 --out b")
    tiny.assert_same_weights("a", "b")
    assert "rows" in tiny.checkpoint("a")["extra"] and "rows" not in tiny.checkpoint("b")["extra"]

    shutil.rmtree("b")
    tiny.main("moe_sft", *flags, "--expert swiglu --num_experts 1 --lora_r 0 --seed 1 --out b")
    join = [*flags[2:], "--experts_from a/export b --out all"]
    with pytest.raises(SystemExit, match="examples/moe_skills.py"):
        tiny.main("moe_sft", *join)
    with pytest.raises(SystemExit, match="--requests"):
        tiny.main("moe_skills", *join)
    for name in "ab":
        Path(f"{name}.txt").write_text("".join(f"{name} {word}\n" for word in tiny.WORDS[:8]))
    assert "val_b_loss" in tiny.main("moe_skills", *join, "--requests a.txt b.txt")
