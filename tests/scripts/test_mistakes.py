"""A user's mistake, or a machine's fault, ends in one message and loses nothing."""

import importlib
import re
import resource
import shutil
import signal
from pathlib import Path

import processes
import pytest
import tiny
import torch

import common
from run_folder import Run

each_script = pytest.mark.parametrize("script", tiny.SCRIPTS)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--data nowhere", "nowhere: no such file"),
        ("--data empty.txt", "empty.txt (is empty|has 0 tokens)"),
        ("--val_data nowhere", "nowhere: no such file"),
        ("--model ./nowhere", "can't load .*nowhere"),
        ("--model bare", "bare"),
        ("--out empty.txt/run", "can't write to --out"),
        ("--resume nowhere.pt", "nowhere.pt: no such file"),
        ("--init_from bare", "no checkpoint at"),
        ("--generate nowhere", "nowhere: no such file"),
        ("--data a --data b", "--data is given more than once"),
        ("--lr nan", "--lr"),
        ("--step 3", "--step"),
    ],
)
def test_wrong_paths_and_values(flags, message, lab, tmp_path, monkeypatch, script="moe_sft"):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("")
    (tmp_path / "bare").mkdir()
    shutil.copy(lab.command(script, tmp_path)[1] + "/config.json", "bare")
    with pytest.raises(SystemExit, match=message):
        lab.run(script, tmp_path / "run", flags)


def test_scoring_needs_a_run_or_a_model(tmp_path, script="rmt_lm"):
    with pytest.raises(SystemExit, match="no checkpoint in"):
        tiny.main(script, "--eval_only --out", tmp_path / "run")


@pytest.mark.parametrize(
    "script, flags, message",
    [
        ("rmt_lm", "--num_mem_tokens 6", "no room for text"),
        ("rmt_lm", "--input_size 600 --eval_only", "beyond the model's 512 positions"),
        ("rmt_lm", "--max_n_segments 500", "needs 4001"),
        ("rmt_lm", "--input_seq_len 80", "--input_seq_len"),
        ("rmt_lm", "--curriculum 2 x", "--curriculum"),
        ("rmt_lm", "--paper --memory gated", "needs --num_mem_tokens"),
        ("rmt_lm", "--num_mem_tokens 0 --freeze_model_weights", "nothing to train"),
        ("seq2seq_pretrain", "--max_tokens 2", "100% of the training pairs are too long"),
        ("seq2seq_pretrain", "--suffixes de en", "no field 'de'; found: source, target"),
        ("seq2seq_pretrain", "--suffixes src ref0 ref1", '"references": ['),
        ("rmt_qa", "--hurry 2", "--hurry is for questions"),
        ("rmt_qa", "--story_warmup 0.5", "--story_warmup is for questions"),
        ("rmt_qa", "--key_width 4", "--key_width is a size of --memory associative"),
        ("moe_sft", "--topk 5", "--topk 5 is above --num_experts 4"),
        ("moe_sft", "--max_length 4", "--max_length"),
        ("moe_sft", "--max_length 600", "beyond the model's 512 positions"),
        ("prompt_t5_ddp", "--enc_prompt_tokens 0", "nothing to train"),
        ("prompt_t5_ddp", "--datasets rtf", "no task rtf"),
        ("prompt_t5_ddp", "--label_field stars", "no field 'stars'; found: text, label"),
    ],
)
def test_bad_values_are_refused_by_name(script, flags, message, lab, tmp_path):
    with pytest.raises(SystemExit, match=re.escape(message)):
        lab.run(script, tmp_path, flags)


@pytest.mark.parametrize("script", [*tiny.SCRIPTS, *tiny.EXAMPLES])
def test_help_is_short_and_gives_the_default_that_a_run_takes(script, capsys):
    texts = []
    for flag in ("--help", "--help_all"):
        with pytest.raises(SystemExit):
            tiny.main(script, flag)
        texts.append(capsys.readouterr().out)
    short, full = texts
    assert len(short.splitlines()) < 90 and "--help_all" in short.splitlines()[-1] and "None" not in short
    module = importlib.import_module(script)
    theirs = module.build_parser().spellings["--out"][0]
    assert theirs in full and theirs not in short
    if script != "seq2seq_pretrain":  # whose learning rate is a formula
        assert str(module.parse_args(["--data", "x"]).lr) in re.search("--lr .*", short)[0]


def test_bad_checkpoints(lab, tmp_path, script="rmt_lm"):
    last = lab.run(script, tmp_path, "--steps 1") / "last.pt"
    good, content = tiny.checkpoint(tmp_path), last.read_bytes()
    cases = [
        (good | dict(format=2), "has format 2"),
        (good | dict(script="another"), "written by another.py"),
        (good | dict(model=dict(list(good["model"].items())[1:])), "is missing"),
        (good | dict(model=good["model"] | dict(stray=torch.zeros(1))), "stray doesn't fit"),
        (good | dict(args=common.Args()), "damaged or is no checkpoint"),  # would need unpickling
        (content[: len(content) // 2], "damaged or is no checkpoint"),
    ]
    for bad, message in cases:
        last.write_bytes(bad) if isinstance(bad, bytes) else torch.save(bad, last)
        before = last.read_bytes()
        with pytest.raises(SystemExit, match=message):
            lab.run(script, tmp_path)
        assert last.read_bytes() == before


def fill_the_disk():
    """From the first update on, no file may pass 2 kB."""
    count = Run.count

    def limited(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        count(*args)

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    Run.count = limited


def test_a_full_disk_keeps_the_checkpoint(lab, tmp_path, script="rmt_lm"):
    out = lab.run(script, tmp_path / "run", "--steps 1")
    before, argv = (out / "last.pt").read_bytes(), lab.command(script, out, "--save_every 1")
    assert processes.finish(processes.start(script, argv, tmp_path / "log", prepare=fill_the_disk)) == [1]
    log = (tmp_path / "log").read_text()
    assert "check the free space" in log and "Traceback" not in log
    assert (out / "last.pt").read_bytes() == before and not list(out.glob("*.partial"))
    tiny.assert_same_weights(lab.run(script, out), lab.run(script, tmp_path / "whole"))


@each_script
def test_torchrun_lets_every_flag_through(script):
    from torch.distributed.run import get_args_parser

    module = importlib.import_module(script)
    listed = re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", module.build_parser().format_help(), re.M)
    flags = [*listed, *module.build_parser().plumbing]
    assert {"--out", "--eval_only", "--steps"} <= {*flags}
    assert get_args_parser().parse_args([f"{script}.py", *flags]).training_script_args == flags


def test_the_demos_model_takes_no_text_that_its_tokenizer_lacks(lab, capsys):
    tiny.main("rmt_lm", "--steps 1 --eval_keys 2 --eval_lengths 2 --out demo")
    Path("story.txt").write_text("Mary went to the kitchen.")
    with pytest.raises(SystemExit, match="can't answer questions"):
        tiny.main("rmt_qa", "--out demo --generate story.txt --question Where?")
    for flags in ("--generate story.txt", "--eval_only --data story.txt"):
        with pytest.raises(SystemExit, match="tokenizer lacks 67% of"):
            tiny.main("rmt_lm", "--out demo", flags)
    for script in ("rmt_lm", "rmt_qa"):
        tiny.main(script, f"--out demo --export {script}")
        assert "--question" not in Path(script, "README.md").read_text()


def test_one_expert_for_each_token_gets_a_notice(lab, capsys):
    importlib.import_module("moe_sft").parse_args(lab.command("moe_sft", "run", "--topk 1"))
    assert "hacking.md#another-router" in capsys.readouterr().err


def test_a_tiny_model_trains_on_one_thread(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    threads = []
    monkeypatch.setattr(common, "interrupted", lambda: threads.append(torch.get_num_threads()) or True)
    torch.set_num_threads(2)
    try:
        tiny.main("rmt_lm", "--device cpu")
        assert (threads, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(1)
