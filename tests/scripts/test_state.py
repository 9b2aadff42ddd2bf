"""A run's state is recorded, and the way out that a refusal names works."""

import json
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import datasets
import processes
import pytest
import tiny
from test_sequences import Killed, stopping

import readers
import rmt_lm

SCRIPT = "rmt_lm"


def test_a_requeued_restart_goes_on_though_it_was_scored_meanwhile(lab, tmp_path, capsys):
    with tiny.stopping_at(3):
        lab.run(SCRIPT, tmp_path, "--restart")
    tiny.main(SCRIPT, "--eval_only --out", tmp_path)
    lab.run(SCRIPT, tmp_path, "--restart")
    assert "resuming after step 3" in capsys.readouterr().err


def test_a_requeued_restart_goes_on_with_the_authors_name_for_its_data(lab, tmp_path, capsys, monkeypatch):
    texts = {split: Path(lab.data(SCRIPT), f"{split}.txt").read_text() for split in ("train", "valid")}
    hub = {split: datasets.Dataset.from_dict(dict(text=[text])) for split, text in texts.items()}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub)
    with tiny.stopping_at(3):
        lab.run(SCRIPT, tmp_path, "--restart --data wikitext-2-raw-v1")
    lab.run(SCRIPT, tmp_path, "--restart --data wikitext-2-raw-v1")
    assert "resuming after step 3" in capsys.readouterr().err


def test_a_restart_that_has_ended_starts_anew_though_the_run_was_trained_further(lab, tmp_path):
    lab.run(SCRIPT, tmp_path, "--restart --steps 2")
    with tiny.stopping_at(1):
        tiny.main(SCRIPT, "--steps 9 --out", tmp_path)
    assert tiny.checkpoint(lab.run(SCRIPT, tmp_path, "--restart --steps 2"))["step"] == 2


def test_the_best_weights_of_a_finished_run_outlast_its_further_training(lab, tmp_path):
    best = (lab.run(SCRIPT, tmp_path, "--steps 2") / "best.pt").read_bytes()
    assert (lab.run(SCRIPT, tmp_path) / "best_00000002.pt").read_bytes() == best != (tmp_path / "best.pt").read_bytes()


def test_a_run_cant_start_from_what_it_would_set_aside(lab, tmp_path):
    out = lab.run(SCRIPT, tmp_path / "run", "--steps 1")
    with pytest.raises(SystemExit, match="which it starts from: choose another --out"):
        lab.run(SCRIPT, out, "--restart --init_from", out)
    lab.run(SCRIPT, tmp_path / "next", "--restart --steps 1 --init_from", out)


def test_a_run_that_was_killed_before_its_first_update_names_its_command(lab, tmp_path):
    with mock.patch.object(readers, "cached", side_effect=KeyboardInterrupt), pytest.raises(SystemExit):
        lab.run(SCRIPT, tmp_path)
    with pytest.raises(SystemExit, match="repeat `rmt_lm.py") as refusal:
        tiny.main(SCRIPT, "--steps 1 --out", tmp_path)
    rmt_lm.main(shlex.split(str(refusal.value).split("`")[1])[1:])
    assert tiny.checkpoint(tmp_path)["step"] == 6


def test_a_refused_command_leaves_the_folder_to_the_demo(lab, tmp_path):
    with pytest.raises(SystemExit, match="no such file"):
        lab.run(SCRIPT, tmp_path, "--data nowhere")
    assert rmt_lm.parse_args(["--out", tmp_path]).data is None


@pytest.mark.parametrize("name", ["export/mine.txt", "config.json"])
def test_scoring_makes_no_runs_folder_of_a_users(name, lab, tmp_path):
    mine = tiny.write_jsonl(tmp_path / name, [1])
    lab.run(SCRIPT, tmp_path, "--eval_only")
    with pytest.raises(SystemExit, match="would replace .*move it"):
        lab.run(SCRIPT, tmp_path)
    shutil.move(tmp_path / name.split("/")[0], tmp_path / "moved")
    assert not mine.exists() and tiny.checkpoint(lab.run(SCRIPT, tmp_path, "--steps 1"))["step"] == 1


def test_a_run_that_comes_back_from_earlier_has_its_own_config_and_best_weights(lab, tmp_path):
    worse_later = tiny.hack(SCRIPT, tmp_path, ('run.save_if_best(-metrics["val_loss"])', "run.save_if_best(-step)"))
    out = tmp_path / "run"
    first = worse_later.main(lab.command(SCRIPT, out, "--eval_every 2"))
    worse_later.main(lab.command(SCRIPT, out, "--restart --lr 0.5"))
    assert worse_later.main(["--out", out, "--resume", out / "earlier/1/last.pt"]) == first
    assert json.loads((out / "config.json").read_text())["args"]["lr"] == 0.01


@pytest.mark.parametrize("script", ["seq2seq_pretrain", "moe_sft"])
def test_recomputation_is_chosen_again_on_each_machine(script, lab, tmp_path):
    assert tiny.checkpoint(lab.run(script, tmp_path, "--steps 1"))["args"]["recompute"] is None


def test_an_edited_comment_changes_nothing(lab, tmp_path, capsys):
    out = lab.run(SCRIPT, tmp_path / "run", "--steps 2")
    capsys.readouterr()
    edits = ("# DDP averages over the ranks", "# my note\n"), ('"""For generation."""', '"""Mine."""')
    tiny.hack(SCRIPT, tmp_path, *edits).main(lab.command(SCRIPT, out))
    assert "tokenising" not in capsys.readouterr().err and tiny.checkpoint(out)["step"] == 6


def test_the_time_left_goes_by_the_schedule(lab, tmp_path, monkeypatch):
    seen = []
    hacked = tiny.hack(SCRIPT, tmp_path, ("        ddp.train()\n", "        ddp.train()\n        run.ahead += 2\n"))
    monkeypatch.setattr("common.progress", lambda items, name: (seen.append((name, x)) or x for x in items))
    hacked.main(lab.command(SCRIPT, tmp_path / "run"))
    assert [place for name, place in seen if name == "training"] == [1, 2, 3, 4, 5, 6]
    assert tiny.checkpoint(tmp_path / "run")["step"] == 2


# ---- Each of these follows a refusal's advice


def test_a_run_that_patience_has_ended(lab, tmp_path, capsys):
    for _ in range(2):
        lab.run(SCRIPT, tmp_path, "--lr 0 --eval_every 1 --patience 2")
    assert "To train more, raise --patience, or" in capsys.readouterr().err
    tiny.main(SCRIPT, "--patience 9 --out", tmp_path)
    assert tiny.checkpoint(tmp_path)["step"] == 6


def test_a_scaled_rate_resumes_on_more_ranks(lab, tmp_path, script="prompt_t5_ddp"):
    out = lab.run(script, tmp_path / "run", "--scale_lr --grad_accum 2 --steps 3")
    processes.run(script, lab.command(script, out, "--scale_lr --grad_accum 1"), tmp_path / "log", ranks=2)
    assert tiny.column(out, "lr")[-1] == 0.01


@pytest.mark.parametrize(
    "first, then, advice, way_out",
    [
        ("--steps 2", "--lr 0.5", "with --restart", "--restart"),
        ("--steps 2", "--grad_accum 2", "restore the product", "--batch_size 1"),
        ("--steps 2", "--steps 1", "raise --steps", "--steps 3"),
        ("--steps 2", "--resume run/best.pt", "--resume a snapshot", "--resume run/last.pt"),
        ("--steps 2", "--restart --init_from run", "choose another --out", "--out next"),
        (None, "--steps 0", "pass --eval_only", "--steps 1 --eval_only"),
        (None, "--paper --memory gated", "needs --num_mem_tokens", "--num_mem_tokens 2"),
    ],
)
def test_advice_about_a_run(first, then, advice, way_out, lab):
    if first:
        lab.run(SCRIPT, "run", first)
    with pytest.raises(SystemExit, match=advice):
        lab.run(SCRIPT, "run", then)
    assert tiny.main(SCRIPT, *lab.command(SCRIPT, "run", then, way_out))


LONG = "red dog " * 40
ADVICE = [
    ("seq2seq_pretrain", dict(de="{}", en="a"), "", "--suffixes", "de en"),
    ("seq2seq_pretrain", dict(source=["{}", "a"], target="a"), "", "--source_list parts", ""),
    ("seq2seq_pretrain", dict(source="{}", target=["a", "b"]), "", "--target_list references", ""),
    ("seq2seq_pretrain", dict(source="{} " + LONG, target="a"), "", "--truncate_sources", ""),
    ("seq2seq_pretrain", dict(source="{}", target="a"), "--steps -1", "give the number of steps", "--steps 1"),
    ("moe_sft", dict(prompt="{}", completion=LONG * 9), "", "--max_length 512", ""),
    ("prompt_t5_ddp", dict(a="{}", b="{}"), "", "--label_field", "b --text_fields a"),
    ("prompt_t5_ddp", dict(text="{}", site="a", label="{}"), "", "--text_fields text", ""),
    ("rmt_qa", dict(input="{}.", question="?", target="a"), "--eval_lengths 2", "--filler", "book.txt"),
    ("rmt_lm", dict(text="{} " + LONG), "--model_cfg CONFIG --model None", "--tokenizer", "TOKENIZER"),
]


@pytest.mark.parametrize("script, record, flags, advice, rest", ADVICE)
def test_advice_about_data(script, record, flags, advice, rest, lab):
    Path("book.txt").write_text("Red dog. " * 50)
    Path("rows.jsonl").write_text("".join(json.dumps(record).replace("{}", word) + "\n" for word in tiny.WORDS))
    flags = flags.replace("CONFIG", lab.model("llama"))
    command = lab.command(script, "run", "--data rows.jsonl --steps 1", *[flags] * bool(flags))
    with pytest.raises(SystemExit, match=re.escape(advice)):
        tiny.main(script, *command)
    way_out = f"{advice} {rest}" if advice.startswith("--") else rest
    assert tiny.main(script, *command, way_out.replace("TOKENIZER", lab.model("llama")))


def test_advice_after_an_edit(lab, tmp_path):
    out = lab.run(SCRIPT, tmp_path / "run", "--steps 1")
    edited = tiny.hack(SCRIPT, tmp_path, ("torch.tanh(relative)", "torch.tanh(2 * relative)"))
    with pytest.raises(SystemExit, match="run the copy in .*, or pass --resume") as refusal:
        edited.main(["--out", out, "--steps", 2])
    job = processes.torchrun(out / "rmt_lm.py", "--out", out, "--steps", 2, "--device", "cpu", ranks=1)
    log = job.communicate(timeout=200)[1]
    assert job.returncode == 0, log
    edited.main(["--out", out, "--steps", 3, *re.search(r"--resume \S+", str(refusal.value))[0].split()])
    assert tiny.checkpoint(out)["step"] == 3


def test_another_runs_checkpoint_in_the_folder_is_a_branch(lab, tmp_path):
    one, other = (lab.run(SCRIPT, tmp_path / lr, f"--steps 2 --lr {lr}") for lr in ("0.01", "0.02"))
    last = (one / "last.pt").read_bytes()
    tiny.main(SCRIPT, "--steps 3 --out", one, "--resume", shutil.copy(other / "last.pt", one / "theirs.pt"))
    assert (one / "earlier/1/last.pt").read_bytes() == last
    with pytest.raises(SystemExit, match="was trained with --init_from None"):  # and --out's weights aren't scored
        tiny.main(SCRIPT, "--eval_only --out", one, "--init_from", other)


def test_a_users_results_beside_a_copied_checkpoint_are_set_aside(lab, tmp_path):
    mine = tiny.write_jsonl(tmp_path / "mine/results.json", [1]).parent
    shutil.copy(lab.run(SCRIPT, tmp_path / "run", "--steps 1") / "last.pt", mine)
    tiny.main(SCRIPT, "--steps 2 --out", mine)
    assert (mine / "earlier/1/results.json").read_text() == "1\n"


@pytest.mark.parametrize("kill_at", range(1, 16, 2))
def test_a_restart_that_is_killed_while_it_moves_the_old_run_leaves_one_whole_folder(kill_at, lab):
    before = tiny.contents(lab.run(SCRIPT, "run", "--steps 1"))
    with stopping("kill", kill_at), pytest.raises(Killed):
        lab.run(SCRIPT, "run", "--steps 1 --restart --seed 1")
    lab.run(SCRIPT, "run", "--steps 1 --restart --seed 1")
    kept = tiny.contents("run/earlier/1")
    assert {"last.pt", "best.pt", "results.json", "config.json", "metrics.jsonl"} <= kept.keys()
    assert kept.items() <= before.items() and not Path("run/earlier/2").exists()
